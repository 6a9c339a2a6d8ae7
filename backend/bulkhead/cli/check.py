"""Show how a JSON Schema will be enforced, without loading weights."""

import argparse
import sys
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("schema", type=Path, metavar="SCHEMA.json", help="a file that holds the JSON Schema")
    parser.add_argument("instances", type=Path, nargs="*", metavar="INSTANCE.json", help="answers to try against it")
    parser.add_argument(
        "--model", help="whose tokenizer to use (default: a small one; the verdicts rarely depend on it)"
    )
    parser.add_argument(
        "--allow-additional-properties",
        action="store_true",
        help="as for a request with structured_outputs.disable_additional_properties: false",
    )


def run(args: argparse.Namespace) -> int:
    """0 if the schema is served and every instance is allowed, 1 if not, 2 if a file or the model cannot be read."""
    from bulkhead.errors import ConfigError, GuideError, RequestError
    from bulkhead.guides.checking import DEFAULT_MODEL, explain_schema
    from bulkhead_render.inputs import load_json

    try:
        schema, *instances = (load_json(path.read_bytes(), str(path)) for path in [args.schema, *args.instances])
        closed = not args.allow_additional_properties
        plan, verdicts = explain_schema(schema, instances, args.model or DEFAULT_MODEL, closed)
    except GuideError as error:
        print(error, file=sys.stderr)
        return 1
    except (OSError, RequestError, ConfigError) as error:
        print(f"bulkhead check: {error.reason if isinstance(error, RequestError) else error}", file=sys.stderr)
        return 2
    print(f"engine: {plan.engine}")
    print("checked only at the end:", *([f"\n  {keyword}" for keyword in plan.checked_at_end] or [" nothing"]), sep="")
    for path, (word, reason) in zip(args.instances, verdicts, strict=True):
        print(f"{path}: {word}" + (f" ({reason})" if reason else ""))
    return int(any(verdict.word != "allowed" for verdict in verdicts))
