"""`bulkhead extract` on real receipts, saved as text and as PDF files, and whether `evaluate`'s threshold holds.

Each file has one JSON object a line: a receipt's "text", and its "company", "date" (ISO), "address" and "total".
"""

import argparse
import json
import random
import shlex
import statistics
import sys
import tempfile
import time
from pathlib import Path

import servers
from receipts import FIELDS, SCHEMA, comparable, leniently

import bulkhead
from bulkhead.extraction.evaluation import Scored, choose_threshold

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.documents import pdf

LINES_A_PAGE = 70
ACCURACY, LEAST_ACCURACY = 0.9, 0.85
SPLITS = 200


def save(receipts: list[dict], folder: Path, suffix: str) -> None:
    folder.mkdir()
    for number, receipt in enumerate(receipts):
        lines = receipt["text"].split("\n")
        pages = ["\n".join(lines[at : at + LINES_A_PAGE]) for at in range(0, len(lines), LINES_A_PAGE)]
        (folder / f"{number}{suffix}").write_bytes(pdf(*pages) if suffix == ".pdf" else receipt["text"].encode())


def scores(receipt: dict, result: dict) -> list[Scored]:
    if result["error"]:
        return [Scored(0, is_right=False)] * len(FIELDS)
    return [
        Scored(result["fields"][f"/{key}"]["confidence"], comparable(result["record"][key]) == comparable(receipt[key]))
        for key in FIELDS
    ]


def report_spans(results: list[dict], scored: list[list[Scored]]) -> None:
    right, holding = [], []
    for result, marks in zip(results, scored, strict=True):
        for key, mark in zip(FIELDS, marks, strict=True):
            span = result["fields"].get(f"/{key}", {}).get("span")
            right += [bool(span)] if mark.is_right else []
            if span:
                text = result["text"][span["start"] : span["end"]]
                holding.append(comparable(leniently(key, text)) == comparable(result["record"][key]))
                if not holding[-1]:
                    print(f"  read day first, {text!r} is not {result['record'][key]!r}")
    print(
        f"  {sum(right) / len(right):.3f} of the right values have a span; {sum(holding)} of {len(holding)} spans hold"
    )


def report_thresholds(scored: list[list[Scored]]) -> None:
    """The first split is into the first and the second half, and the others are random."""
    draw, order, reached, reviewed = random.Random(0), scored.copy(), [], []
    for _ in range(SPLITS):
        first, second = (
            [value for receipt in half for value in receipt]
            for half in (order[: len(order) // 2], order[len(order) // 2 :])
        )
        if (threshold := choose_threshold(first, ACCURACY)) is not None:
            kept = [value.is_right for value in second if value.confidence >= threshold]
            reached.append(statistics.mean(kept))
            reviewed.append(1 - len(kept) / len(second))
        draw.shuffle(order)
    print(
        f"  a threshold for {ACCURACY} gives {reached[0]:.3f} on the other half. Over {len(reached)} splits: "
        f"{statistics.mean(reached):.3f} on average, at least {LEAST_ACCURACY} in "
        f"{sum(each >= LEAST_ACCURACY for each in reached)}, with {statistics.mean(reviewed):.0%} sent to review"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--examples", type=Path, help="other receipts, in the same format")
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--serve-flags", default="--quantization int8")
    parser.add_argument("--locale")
    parser.add_argument("--formats", nargs="+", default=[".txt", ".pdf"])
    args = parser.parse_args()
    receipts = [json.loads(line) for line in args.data.read_text(encoding="utf-8-sig").split("\n") if line.strip()]
    for suffix in args.formats:
        with (
            tempfile.TemporaryDirectory() as name,
            servers.bulkhead(args.model, shlex.split(args.serve_flags)) as server,
        ):
            save(receipts, folder := Path(name, "receipts"), suffix)
            begun, options = time.perf_counter(), {"url": server.url, "examples": args.examples, "locale": args.locale}
            results = bulkhead.extract(folder, SCHEMA, Path(name, "out.jsonl"), **options)
            seconds = time.perf_counter() - begun
        scored = [scores(*pair) for pair in zip(receipts, results, strict=True)]
        right = statistics.mean(value.is_right for receipt in scored for value in receipt)
        print(f"{suffix}: {right:.3f} right, {sum(bool(each['error']) for each in results)} failed, {seconds:.0f} s")
        report_spans(results, scored)
        report_thresholds(scored)


if __name__ == "__main__":
    main()
