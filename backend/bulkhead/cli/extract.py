"""`bulkhead extract`: from documents to a table of records."""

import argparse
import contextlib
import io
import shlex
import sys
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING

from bulkhead.cli import options
from bulkhead.documents.content import INSTALL_ADVICE
from bulkhead.errors import ConfigError

if TYPE_CHECKING:
    from bulkhead.extraction.run import Summary

_SHOWN_ERRORS = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Run it again after an interruption or a change, and it does only what is new.\n"
        f"It exits with 0 if every document has a record, with {options.SOME_FAILED} if some have an error,\n"
        "and with 1 if it could not finish."
    )
    add = parser.add_argument
    add("paths", type=Path, nargs="+", metavar="PATH", help="files and folders: text, HTML, e-mail, DOCX, PDF, images")
    add("--schema", required=True, metavar="FILE", help="the record, as JSON Schema or as pydantic's module.py:Class")
    add("--output", required=True, type=Path, metavar="FILE", help="it ends in .jsonl, .csv or .xlsx")
    add("--instructions", metavar="TEXT", help="what the model should know beside the schema")
    add("--examples", type=Path, metavar="FILE", help="labelled documents; each document is shown the nearest few")
    add("--corrections", type=Path, metavar="FILE", help="labelled documents whose values replace the model's")
    add("--locale", metavar="TAG", help="how the documents write dates and numbers, such as en-GB or de")
    add("--column", metavar="NAME", help="each row of a CSV, Excel or JSONL file is a document, in this column")
    add("--id-column", metavar="NAME", help="names each row in the output (default: its number)")
    add("--rows", metavar="LIST", help="the table gets a row for each item of this list (default: for each document)")
    add("--part-tokens", type=int, metavar="N", help="longer documents are read in parts (default: by the schema)")
    options.add_client_arguments(parser, concurrency=32)
    options.add_engine_arguments(parser)


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """For the commands that read documents and results."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except ModuleNotFoundError as error:
        raise ConfigError(f"this command needs {error.name}: {INSTALL_ADVICE}") from None
    except BrokenPipeError:
        pass
    except OSError as error:
        raise ConfigError(f"{error.filename}: {error.strerror}" if error.filename else str(error)) from None


def run(args: argparse.Namespace) -> int:
    from bulkhead.launch import process

    process.prepare("warning")
    options.check_concurrency(args.concurrency)
    with plain_errors():
        from bulkhead.extraction.api import with_server
        from bulkhead.extraction.run import Options, Run

        with contextlib.closing(
            Run(Options(**{each.name: getattr(args, each.name) for each in fields(Options)}))
        ) as job:
            overrides = options.overrides(args)
            process.run(with_server(job, args.url, args.api_key, overrides, args.model_repository, args.worker_model))
    return _report(args, job.summary)


def _report(args: argparse.Namespace, summary: "Summary") -> int:
    from bulkhead.extraction.report import printable

    if not summary.is_finished:
        print("Interrupted. Run the same command again to go on")
        return options.INTERRUPTED
    errors = summary.errors
    done = f"{summary.documents - len(errors)} of {summary.documents} documents have a record"
    print(f"{args.output}: {done}. New answers of the model: {summary.requests}")
    for error in errors[:_SHOWN_ERRORS]:
        print(f"  {printable(error)}")
    if len(errors) > _SHOWN_ERRORS:
        print(f"  and {len(errors) - _SHOWN_ERRORS} more, each with its error in the output")
    for note in summary.notes:
        print(printable(note))
    if summary.warned:
        print(f"Documents with warnings in the output: {summary.warned}")
    if len(errors) < summary.documents:
        print(f"Some values may be wrong. To check the least certain: bulkhead review {shlex.quote(str(args.output))}")
    return options.SOME_FAILED if errors else 0
