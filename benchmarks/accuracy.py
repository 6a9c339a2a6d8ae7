"""How many extracted values equal the truth, and how well `confidence` tells them from the wrong ones.

The texts are generated from seeded records, so the truth is known. Decoding is greedy.
"""

import argparse
import contextlib
import datetime
import json
import random
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from typing import Any, Literal, NamedTuple

import numpy as np
import pydantic
import servers
from pydantic import BaseModel, Field
from workloads import PEOPLE, PLACES, THINGS, guided

SYSTEM = "Turn the text into one JSON record. Use the text's own words and numbers."


class Loan(BaseModel):
    borrower: str = Field(description="The full name of the person")
    item: str = Field(description="What was borrowed")
    branch: str = Field(description="The town of the branch")
    days: int = Field(description="The length of the loan")
    condition: Literal["new", "worn", "damaged"]


class Route(BaseModel):
    stops: list[str] = Field(description="Each town, in order")


class Line(BaseModel):
    item: str = Field(description="What was sold")
    quantity: int
    unit_price: Decimal = Field(description="The price of one")


class Invoice(BaseModel):
    number: int
    customer: str = Field(description="The full name of the person")
    issued: datetime.date
    lines: list[Line]
    total: Decimal


class Case(NamedTuple):
    text: str
    truth: BaseModel


def flat(rng: random.Random) -> Case:
    loan = Loan(
        borrower=rng.choice(PEOPLE),
        item=rng.choice(THINGS),
        branch=rng.choice(PLACES),
        days=rng.randrange(2, 90),
        condition=rng.choice(["new", "worn", "damaged"]),
    )
    line = "{borrower} took the {item}, which is {condition}, from our {branch} branch for {days} days."
    return Case(line.format(**dict(loan)), loan)


def listed(rng: random.Random) -> Case:
    stops = rng.sample(PLACES, rng.randrange(2, 6))
    return Case(f"The van stops at {', '.join(stops[:-1])} and {stops[-1]}.", Route(stops=stops))


def nested(rng: random.Random) -> Case:
    lines = [
        Line(item=item, quantity=rng.randrange(1, 9), unit_price=Decimal(rng.randrange(500, 60_000)).scaleb(-2))
        for item in rng.sample(THINGS, rng.randrange(1, 4))
    ]
    invoice = Invoice(
        number=rng.randrange(1000, 9999),
        customer=rng.choice(PEOPLE),
        issued=datetime.date(2025, 1, 1) + datetime.timedelta(rng.randrange(365)),
        lines=lines,
        total=sum(line.quantity * line.unit_price for line in lines),
    )
    rows = "\n".join(f"{line.quantity} x {line.item} at ${line.unit_price:,}" for line in lines)
    head = f"Invoice {invoice.number}, issued {invoice.issued}\nBill to: {invoice.customer}"
    return Case(f"{head}\n{rows}\nTotal due: ${invoice.total:,}", invoice)


WORKLOADS: dict[str, Callable[[random.Random], Case]] = {"flat": flat, "list": listed, "nested": nested}
VARIANTS: dict[str, dict[str, Any]] = {
    "default": {},
    "never": {"show_schema": "never"},
    "quoted": {},
}
"""Options of `structured_outputs`. In `quoted`, each plain string of the schema also has `x-quote`."""


def with_quotes(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    is_text = schema.get("type") == "string" and not schema.keys() & {"format", "enum"}
    return {key: with_quotes(value) for key, value in schema.items()} | ({"x-quote": True} if is_text else {})


def leaves(value: Any, pointer: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, f"{pointer}/{key}")
    else:
        yield pointer, value.lower() if isinstance(value, str) else value


def ask(url: str, case: Case, variant: str | None) -> dict:
    """The choice. Without a variant, the request has nothing that a peer would not know."""
    schema = case.truth.model_json_schema()
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": case.text}]
    body = {"messages": messages, "temperature": 0, "max_tokens": 300}
    body |= guided(with_quotes(schema) if variant == "quoted" else schema)
    body |= {"structured_outputs": VARIANTS[variant] | {"confidence": True}} if variant else {}
    request = urllib.request.Request(
        f"{url}/v1/chat/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with urllib.request.urlopen(request, timeout=900) as response:
        return json.load(response)["choices"][0]


def auroc(scored: list[tuple[float, bool]]) -> float:
    """The chance that a right value has a higher confidence than a wrong one."""
    right, wrong = (np.array([score for score, is_right in scored if is_right == wanted]) for wanted in (True, False))
    return float(np.mean(np.sign(right[:, None] - wrong) + 1) / 2) if len(right) and len(wrong) else float("nan")


def measure(url: str, cases: list[Case], variant: str | None, verbose: bool) -> tuple[str, list[tuple[float, bool]]]:
    with ThreadPoolExecutor(16) as pool:
        choices = list(pool.map(lambda case: ask(url, case, variant), cases))
    parsed = right = fields = 0
    scored = []
    for case, choice in zip(cases, choices, strict=True):
        truth, found = dict(leaves(case.truth.model_dump())), {}
        with contextlib.suppress(pydantic.ValidationError):
            found = dict(leaves(case.truth.model_validate_json(choice["message"]["content"]).model_dump()))
            parsed += 1
        fields += len(truth.keys() | found.keys())
        right += sum(truth.get(pointer) == value for pointer, value in found.items())
        if variant:
            scored += [(choice["confidence"][pointer], truth.get(pointer) == value) for pointer, value in found.items()]
        if verbose and found != truth:
            print(repr(case.text), choice["message"]["content"], choice.get("confidence", ""), sep="\n  ")
    return f"{parsed}/{len(cases)} parse, {right / fields:.2f} of the values right", scored


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=servers.MODEL)
    parser.add_argument("--url", help="a gateway that is already running")
    parser.add_argument("--peer", metavar="URL", help="an OpenAI-compatible server with the same weights")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--variants", nargs="*", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--count", type=int, default=32, help="texts for each workload")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--verbose", action="store_true", help="print each answer that has a wrong value")
    args = parser.parse_args()
    with contextlib.ExitStack() as stack:
        url = args.url or stack.enter_context(servers.bulkhead(args.model)).url
        for variant in [*args.variants, *[None] * bool(args.peer)]:
            all_scored = []
            for name in args.workloads:
                rng = random.Random(f"{name} {args.seed}")
                cases = [WORKLOADS[name](rng) for _ in range(args.count)]
                summary, scored = measure(url if variant else args.peer, cases, variant, args.verbose)
                all_scored += scored
                print(f"{variant or 'peer'}, {name}: {summary}" + (f", AUROC {auroc(scored):.2f}" if variant else ""))
            if variant:
                wrong = sum(not is_right for _, is_right in all_scored)
                print(f"{variant}: AUROC {auroc(all_scored):.2f} over {len(all_scored)} values, {wrong} of them wrong")


if __name__ == "__main__":
    main()
