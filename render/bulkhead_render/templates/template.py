"""Chat templates in Jinja's sandbox, with the settings and helpers that transformers gives them."""

import json
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import Any, ClassVar, NoReturn, Protocol

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace

from bulkhead_render.errors import TemplateError
from bulkhead_render.inputs import clean_text

CPU_SECONDS = 5.0
"""For one run. Some real templates take quadratic time: Gemma 4's needs a minute for 4,500 messages."""
_MAX_REASON_LENGTH = 500
_PROBE_ROLES = ("system", "user", "assistant", "tool")
_PROBE_WORD = "xylophone"
_PROBE_LIMIT = 1 << 20


class TemplateTimeoutError(TemplateError):
    """Another form of the conversation would do no better."""


@dataclass(frozen=True)
class TemplateFacts:
    """What a template expects of its input."""

    variables: list[str]
    part_roles: list[str]
    """The roles whose text parts it takes as a list."""
    tests_for_strings: bool
    knows_developer: bool


class Template(Protocol):
    @property
    def facts(self) -> TemplateFacts: ...

    def render(self, variables: dict[str, Any]) -> str: ...


class LocalTemplate:
    """A template that runs in this process. Whatever goes wrong in it is a TemplateError."""

    def __init__(self, source: str) -> None:
        _ENVIRONMENT.start_clock()  # Jinja computes constants as it compiles
        with _blaming_the_template():
            tree = _ENVIRONMENT.parse(source)
            iterates = _iterates_content(tree)
            tests_for_strings = any(test.name == "string" for test in tree.find_all(nodes.Test))
            knows_developer = any(constant.value == "developer" for constant in tree.find_all(nodes.Const))
            variables = sorted(meta.find_undeclared_variables(tree))
            self._compiled = _ENVIRONMENT.from_string(tree)
        part_roles = [role for role in _PROBE_ROLES if iterates and not self._garbles_parts(role)]
        if "system" in part_roles:
            part_roles.append("developer")
        self.facts = TemplateFacts(variables, part_roles, tests_for_strings, knows_developer)

    def render(self, variables: dict[str, Any], limit: int | None = None) -> str:
        pieces, length = [], 0
        _ENVIRONMENT.start_clock()
        with _blaming_the_template():
            for piece in self._compiled.generate(variables):
                pieces.append(piece)
                length += len(piece)
                if limit is not None and length > limit:
                    raise jinja2.TemplateError(f"the template passed its output limit of {limit} characters")
            return clean_text("".join(pieces))

    def _garbles_parts(self, role: str) -> bool:
        """Some templates loop over one role's content, but drop another's list or print it as Python does."""

        def writes(content: Any) -> bool:
            messages: list[dict[str, Any]] = [
                {"role": turn, "content": content if turn == role else "text"} for turn in _PROBE_ROLES
            ]
            messages[2]["tool_calls"] = [{"id": "123456789", "function": {"name": "tool", "arguments": {}}}]
            messages[3]["tool_call_id"] = "123456789"
            conversation = messages if role == "tool" else messages[: 3 if role == "assistant" else 2]
            try:
                text = self.render({"messages": conversation, "bos_token": "", "eos_token": ""}, _PROBE_LIMIT)
            except TemplateError:
                return False
            return _PROBE_WORD in text and f"{_PROBE_WORD}'}}" not in text

        return not writes([{"type": "text", "text": _PROBE_WORD}]) and writes(_PROBE_WORD)


@contextmanager
def _blaming_the_template() -> Iterator[None]:
    try:
        yield
    except TemplateTimeoutError:
        raise
    except Exception as error:
        if isinstance(error, jinja2.TemplateSyntaxError):
            reason = f"syntax error on line {error.lineno}: {error.message}"
        elif isinstance(error, MemoryError):
            reason = "the template passed its memory limit"
        else:
            reason = str(error) if isinstance(error, jinja2.TemplateError) else f"{type(error).__name__}: {error}"
        printable = (character if character.isprintable() else " " for character in reason[:_MAX_REASON_LENGTH])
        raise TemplateError("".join(printable)) from error


def _iterates_content(tree: nodes.Template) -> bool:
    """Whether a loop runs over a message's content, perhaps after assignments and macro calls have renamed it."""
    aliases: set[str] = set()

    def is_content(node: nodes.Node | None) -> bool:
        match node:
            case nodes.Name(name=name):
                return name in aliases
            case nodes.Getattr(attr="content") | nodes.Getitem(arg=nodes.Const(value="content")):
                return True
            case nodes.Call(node=nodes.Getattr(attr="get"), args=[nodes.Const(value="content"), *_]):
                return True
            case nodes.Filter(node=inner) | nodes.Getitem(node=inner, arg=nodes.Slice()):
                return is_content(inner)
            case nodes.CondExpr(expr1=first, expr2=second) | nodes.Or(left=first, right=second):
                return is_content(first) or is_content(second)
        return False

    bindings: list[tuple[str, nodes.Node]] = [
        (assign.target.name, assign.node)
        for assign in tree.find_all(nodes.Assign)
        if isinstance(assign.target, nodes.Name)
    ]
    parameters = {macro.name: [argument.name for argument in macro.args] for macro in tree.find_all(nodes.Macro)}
    for call in tree.find_all(nodes.Call):
        if isinstance(call.node, nodes.Name) and call.node.name in parameters:
            bindings += zip(parameters[call.node.name], call.args, strict=False)
            bindings += [(keyword.key, keyword.value) for keyword in call.kwargs]
    while found := {name for name, value in bindings if name not in aliases and is_content(value)}:
        aliases |= found
    return any(is_content(loop.iter) for loop in tree.find_all(nodes.For))


class _GenerationBlocks(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only has to render."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Namespace(Namespace):
    """Python looks up hooks such as `__html__` on a namespace, so a template must not be able to plant them."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace cannot hold {name!r}, which starts with an underscore")
        super().__setitem__(name, value)


class _Dict:
    """`dict` without the class's unbound methods, which would change values past the sandbox."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)

    def fromkeys(self, keys: Any, value: Any = None) -> dict[Any, Any]:
        return dict.fromkeys(keys, value)


class _Clock(threading.local):
    lookups = 0
    deadline = float("inf")


class _TimedEnvironment(ImmutableSandboxedEnvironment):
    """A loop over messages looks up their fields, so that is where the clock is read."""

    _clock = _Clock()

    def start_clock(self) -> None:
        self._clock.deadline = time.thread_time() + CPU_SECONDS

    def getitem(self, obj: Any, argument: Any) -> Any:
        self._check_clock()
        return super().getitem(obj, argument)

    def getattr(self, obj: Any, attribute: str) -> Any:
        self._check_clock()
        return super().getattr(obj, attribute)

    def _check_clock(self) -> None:
        self._clock.lookups += 1
        if not self._clock.lookups % 1024 and time.thread_time() > self._clock.deadline:
            raise TemplateTimeoutError(f"the template passed its time limit of {CPU_SECONDS:g} s; send fewer messages")


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which is not what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


_ENVIRONMENT = _TimedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlocks, loopcontrols])
_ENVIRONMENT.filters["tojson"] = _to_json
_ENVIRONMENT.globals.update(
    raise_exception=_raise_exception,
    strftime_now=lambda format: datetime.now().strftime(format),
    namespace=_Namespace,
    dict=_Dict(),
)
