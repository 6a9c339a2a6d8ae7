"""Runs the schema of docs/how-to/extract-records.md on generated invoices, and prints `bulkhead evaluate`'s report."""

import argparse
import json
import random
import shlex
import sys
import tempfile
from pathlib import Path

import servers
from invoice_texts import invoice

import bulkhead
from bulkhead import cli

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.pages import ROOT, blocks_of


def save_labels(path: Path, cases: list[tuple[str, dict]]) -> Path:
    path.write_text("".join(json.dumps({"text": text, "answer": truth}, default=str) + "\n" for text, truth in cases))
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--serve-flags", default="--quantization int8")
    parser.add_argument("--count", type=int, default=30)
    parser.add_argument("--examples", type=int, nargs="+", default=[0, 10], help="how many, in each run")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    draw = random.Random(args.seed)
    cases = [invoice(draw, index) for index in range(args.count + max(args.examples))]
    with tempfile.TemporaryDirectory() as name, servers.bulkhead(args.model, shlex.split(args.serve_flags)) as server:
        Path(name, "invoice.py").write_text(blocks_of(ROOT / "docs/how-to/extract-records.md")[0].text)
        labels, output = save_labels(Path(name, "labels.jsonl"), cases[: args.count]), Path(name, "out.jsonl")
        for count in args.examples:
            examples = save_labels(Path(name, "examples.jsonl"), cases[args.count :][:count]) if count else None
            bulkhead.extract(
                labels, f"{name}/invoice.py:Invoice", output, url=server.url, examples=examples, column="text"
            )
            print(f"\nWith {count} examples:")
            cli.main(["evaluate", str(output), f"--labels={labels}"])


if __name__ == "__main__":
    main()
