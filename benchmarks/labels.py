"""How often `/v1/classify` is right, and how well it knows. Each file has a JSON object a line: "text" and "label"."""

import argparse
import json
import shlex
import time
import urllib.request
from pathlib import Path

import numpy as np
import servers

BINS = 10


def read_rows(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8-sig").split("\n") if line.strip()]


def calibration_error(confidence: np.ndarray, is_right: np.ndarray) -> float:
    bins = np.minimum((confidence * BINS).astype(int), BINS - 1)
    return float(np.abs(np.bincount(bins, confidence - is_right)).sum() / len(bins))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path, metavar="ROWS", help="to classify")
    parser.add_argument("examples", type=Path, metavar="EXAMPLES", help="to learn from, in the second run")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--serve-flags", default="")
    args = parser.parse_args()
    rows, examples = read_rows(args.rows), read_rows(args.examples)
    labels = list(dict.fromkeys(row["label"] for row in examples + rows))
    with servers.bulkhead(args.model, shlex.split(args.serve_flags)) as server:
        for given in ([], examples):
            body = {"input": [row["text"] for row in rows], "labels": labels, "examples": given, "top_n": 1}
            begun = time.perf_counter()
            with urllib.request.urlopen(f"{server.url}/v1/classify", json.dumps(body).encode()) as reply:
                answers = json.load(reply)["data"]
            is_right = np.array([answer["label"] == row["label"] for answer, row in zip(answers, rows, strict=True)])
            error = calibration_error(np.array([answer["confidence"] for answer in answers]), is_right)
            seconds = time.perf_counter() - begun
            print(f"{len(given)} examples: {is_right.mean():.3f} right, ECE {error:.3f}, {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
