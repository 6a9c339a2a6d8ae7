"""Follows docs/how-to/extract-records.md on generated invoices, and compares the records with the truth."""

import argparse
import json
import random
import re
import runpy
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from accuracy import leaves
from invoice_texts import invoice

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.pages import ROOT, Reader, blocks_of

DOUBTFUL = 0.5


def follow_page(texts: dict[str, str], model: str, flags: str, folder: Path) -> dict[str, dict]:
    """Each invoice's choice."""
    (folder / "invoices").mkdir()
    for name, text in texts.items():
        (folder / "invoices" / name).write_text(text)
    blocks = blocks_of(ROOT / "docs/how-to/extract-records.md")
    blocks = [
        block._replace(text=re.sub(r"(?<=serve --model )\S+", f"{model} {flags}", block.text)) for block in blocks
    ]
    with closing(Reader()) as reader:
        reader.follow(blocks, folder)
    rows = map(json.loads, (folder / "answers.jsonl").read_text().splitlines())
    return {row["custom_id"]: row["response"]["body"]["choices"][0] for row in rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--serve-flags", default="", help='such as "--quantization int8"')
    parser.add_argument("--count", type=int, default=30)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    draw = random.Random(args.seed)
    cases = {f"{index}.txt": invoice(draw, index) for index in range(args.count)}
    with tempfile.TemporaryDirectory() as folder:
        texts = {name: text for name, (text, _) in cases.items()}
        choices = follow_page(texts, args.model, args.serve_flags, Path(folder))
        record = runpy.run_path(f"{folder}/invoice.py")["Invoice"]

    right, optional, doubted, whole = [], {True: [], False: []}, {True: [], False: []}, 0
    for name, (_, truth) in cases.items():
        choice, expected = choices[name], dict(leaves(truth))
        found = dict(leaves(record.model_validate_json(choice["message"]["content"]).model_dump()))
        whole += found == expected
        for pointer in expected.keys() | found.keys():
            right.append(is_right := expected.get(pointer, ...) == found.get(pointer, ...))
            doubted[is_right].append(choice["confidence"].get(pointer, 1) < DOUBTFUL)
            if pointer in ("/due", "/purchase_order"):
                optional[expected[pointer] is None].append(is_right)
    closed = sum(choices[name]["finish_reason"] == "length" for name in cases)
    print(f"All {len(cases)} parse; {closed} were closed, and {whole} are wholly right")
    for what, among in {
        "values are right": right,
        "missing fields are null": optional[True],
        "optional fields that are present are right": optional[False],
        f"wrong values have a confidence under {DOUBTFUL}": doubted[False],
        f"right values have a confidence under {DOUBTFUL}": doubted[True],
    }.items():
        print(f"{sum(among)} of {len(among)} {what} ({sum(among) / max(1, len(among)):.0%})")


if __name__ == "__main__":
    main()
