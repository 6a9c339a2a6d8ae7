"""`bulkhead review`: a page on which a person checks an output of `extract`."""

import argparse
import random
from pathlib import Path

from bulkhead.cli.extract import plain_errors
from bulkhead.errors import ConfigError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("results", type=Path, metavar="OUTPUT", help="a file that extract wrote")
    add("--output", type=Path, metavar="FILE", help="the page (default: OUTPUT's name, with .review.html)")
    add("--sample", type=int, metavar="N", help="only N documents, chosen at random, to label for evaluate")


def run(args: argparse.Namespace) -> int:
    if args.sample is not None and args.sample < 1:
        raise ConfigError(f"--sample must be 1 or more, not {args.sample}")
    with plain_errors():
        from bulkhead.extraction.outputs import read_results
        from bulkhead.extraction.review.writer import write_page

        results = read_results(args.results)
        if args.sample:  # seeded, so that a larger sample holds a smaller one
            order = sorted(range(len(results)), key=lambda index: random.Random(results[index]["source"]).random())
            results = [results[index] for index in sorted(order[: args.sample])]
        page = args.output or args.results.with_suffix(".review.html")
        count = write_page(page, results, args.results)
    left_out = (
        f" They are the least certain of {len(results)}, since a page holds no more." if count < len(results) else ""
    )
    print(f"Documents on the page: {count}.{left_out} Open it in a browser: {page.resolve().as_uri()}")
    return 0
