"""`bulkhead extract` on generated payments amid real prose: each in a short document, and then all in a long one.

The prose is Python's own language reference.
"""

import argparse
import json
import random
import shlex
import tempfile
import time
import tracemalloc
from collections import Counter
from pathlib import Path
from pydoc_data.topics import topics

import servers

import bulkhead

FIRST_NAMES = ["Ada", "Boris", "Chloe", "Dmitri", "Elena", "Farid", "Greta", "Hugo", "Ines", "Jonas", "Karin", "Luis"]
LAST_NAMES = ["Moreau", "Nakamura", "Okafor", "Petrov", "Quinn", "Rossi", "Silva", "Tanaka", "Ueda", "Varga", "Weiss"]
WORDINGS = ["{} paid ${} in cash.", "We received a payment of ${1} from {0}.", "A cheque from {} for ${} has cleared."]
PAYMENT = {"payer": {"type": "string", "description": "The person who paid"}, "amount": {"type": "number"}}
PAYMENTS = {"type": "array", "items": {"type": "object", "properties": PAYMENT, "required": list(PAYMENT)}}
SCHEMA = {"type": "object", "properties": {"payments": PAYMENTS}, "required": ["payments"]}
CHARACTERS_A_TOKEN = 4.7
"""No fewer than this prose has."""


def payments(draw: random.Random, count: int) -> list[tuple[tuple[str, float], str]]:
    """Each with its sentence."""
    names = [f"{first} {last}" for first in FIRST_NAMES for last in LAST_NAMES]
    pairs = [(name, draw.randrange(1000, 500_000) / 100) for name in draw.sample(names, count)]
    return [(pair, draw.choice(WORDINGS).format(pair[0], f"{pair[1]:,.2f}")) for pair in pairs]


def document(draw: random.Random, sentences: list[str], characters: float) -> str:
    prose = sorted(
        {" ".join(each.split()) for topic in topics.values() for each in topic.split("\n\n") if 150 < len(each) < 600}
    )
    paragraphs = []
    for paragraph in draw.sample(prose, len(prose)):
        if sum(map(len, paragraphs)) < characters:
            paragraphs.append(paragraph)
    for sentence in sentences:
        paragraphs.insert(draw.randint(0, len(paragraphs)), sentence)
    return "\n\n".join(paragraphs)


def found_in(texts: list[str], url: str, **options: object) -> Counter[tuple[str, float]]:
    with tempfile.TemporaryDirectory() as name:
        for number, text in enumerate(texts):
            Path(name, f"{number}.txt").write_text(text)
        results = bulkhead.extract(name, SCHEMA, Path(name, "out.jsonl"), url=url, **options)
    for result in results:
        if result["error"]:
            print(json.dumps(result["error"]))
    return Counter(
        tuple(map(item.get, PAYMENT)) for each in results if each["record"] for item in each["record"]["payments"]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--serve-flags", default="--quantization int8")
    parser.add_argument("--context", type=int, default=2048)
    parser.add_argument("--lengths", type=int, nargs="+", default=[10, 20], help="in contexts, with 6 payments in each")
    parser.add_argument("--part-tokens", type=int)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    draw = random.Random(args.seed)
    with servers.bulkhead(args.model, [*shlex.split(args.serve_flags), f"--max-model-len={args.context}"]) as server:
        for length in args.lengths:
            truth = dict(payments(draw, 6 * length))
            if length == args.lengths[0]:
                short = found_in([document(draw, [sentence], 300) for sentence in truth.values()], server.url)
                print(f"Short: {len(short.keys() & truth)} of {len(truth)}, and {len(short.keys() - truth)} others")
            text = document(draw, list(truth.values()), length * args.context * CHARACTERS_A_TOKEN)
            tracemalloc.start()
            begun, found = time.perf_counter(), found_in([text], server.url, part_tokens=args.part_tokens)
            seconds, megabytes = time.perf_counter() - begun, tracemalloc.get_traced_memory()[1] / 1e6
            tracemalloc.stop()
            counts = f"{len(found.keys() & truth)} of {len(truth)}, and {len(found.keys() - truth)} others"
            twice = len(payers := [payer for payer, amount in found.elements() if payer in dict(truth.keys())])
            twice -= len(set(payers))
            print(f"{length} contexts: {counts}; {twice} twice; {seconds:.0f} s; {megabytes:.1f} MB", flush=True)


if __name__ == "__main__":
    main()
