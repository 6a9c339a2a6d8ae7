"""Finds the rules of a client's EBNF that can never finish. xgrammar compiles them, and then follows them for ever."""

import re
from collections.abc import Collection

from bulkhead_render.errors import GuideError
from bulkhead_render.inputs import shown

_TOKEN = re.compile(
    r"""\#.* | "(?:[^"\\]|\\.)*" | (?P<head>[\w.-]+)(?:\[[^\]]*\])?\s*::= | \[(?:[^\]\\]|\\.)*\]
    | \{[\d\s,-]*\} | \(= | [A-Z]\w*\( | [\w.-]+ | \S""",
    re.VERBOSE,
)
_OPTIONAL = re.compile(r"[*?]|\{\s*0+\s*[,}].*", re.DOTALL)


def check_base_cases(ebnf: str) -> None:
    """Whatever is malformed is left for xgrammar to name."""
    rules: dict[str, list[str]] = {}
    body: list[str] = []
    for match in _TOKEN.finditer(ebnf):
        if match["head"]:
            body = rules.setdefault(match["head"], [])
        elif match[0][0] != "#":
            body.append(match[0])

    reached = ["root"] if "root" in rules else []
    users: dict[str, list[str]] = {name: [] for name in reached}
    for name in reached:
        for used in dict.fromkeys(token for token in rules[name] if token in rules):
            if used not in users:
                reached.append(used)
            users.setdefault(used, []).append(name)

    endless, doubtful = set(reached), dict.fromkeys(reached)
    while doubtful:
        name, _ = doubtful.popitem()
        if name in endless and _can_finish(rules[name], endless):
            endless.remove(name)
            doubtful |= dict.fromkeys(users[name])
    if culprits := [name for name in reached if name in endless]:
        raise GuideError(f"invalid grammar: the rule {shown(culprits[-1])} has no base case, so it can never finish")


def _can_finish(body: list[str], endless: Collection[str]) -> bool:
    # For each open group: whether an earlier alternative can finish, and whether each item of this one can.
    groups: list[tuple[bool, list[bool]]] = [(False, [])]
    for token in body:
        earlier, items = groups[-1]
        if token[-1] == "(" or token == "(=":
            groups.append((token != "(", []))  # a lookahead or a macro is taken on trust
        elif token == ")" and len(groups) > 1:
            groups.pop()
            groups[-1][1].append(earlier or all(items))
        elif token == "|":
            groups[-1] = (earlier or all(items), [])
        elif _OPTIONAL.fullmatch(token):
            items[-1:] = []
        elif token != "+" and token[0] != "{":
            items.append(token not in endless)
    return groups[0][0] or all(groups[0][1])
