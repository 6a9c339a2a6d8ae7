"""`bulkhead evaluate`: how right an output of `extract` is."""

import argparse
import json
from pathlib import Path

from bulkhead.cli.extract import plain_errors


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("output", type=Path, metavar="OUTPUT", help="a file that extract wrote")
    add("--labels", required=True, type=Path, metavar="FILE", help="the true values of some of its documents")
    add("--accuracy", type=_share, default=0.9, metavar="SHARE", help="wanted of unreviewed values (default: 0.9)")
    add("--locale", metavar="TAG", help="how the labels write dates and numbers, such as en-GB or de")
    add("--json", action="store_true", help="print the figures and every wrong value as JSON")


def _share(text: str) -> float:
    """0.95, 95 and 95% are the same."""
    try:
        number = float(text.strip().removesuffix("%").replace(",", "."))
    except ValueError:
        number = 0
    if not 0 < (share := number / 100 if number > 1 or "%" in text else number) < 1:
        raise argparse.ArgumentTypeError(f"it must be above 0 and below 1, such as 0.95, not {text!r}")
    return share


def run(args: argparse.Namespace) -> int:
    with plain_errors():
        from bulkhead.extraction.evaluation import evaluate
        from bulkhead.extraction.labels import checked_locale
        from bulkhead.extraction.outputs import read_results
        from bulkhead.extraction.report import report_lines

        evaluation = evaluate(read_results(args.output), args.labels, args.accuracy, checked_locale(args.locale))
        print(json.dumps(evaluation) if args.json else "\n".join(report_lines(evaluation)))
    return 0
