"""How exactly the masks enforce real schemas, on MaskBench (https://github.com/guidance-ai/jsonschemabench).

DATA has one JSON object a line, gzipped or not: {"name": ..., "schema": ..., "tests": [{"data": ..., "valid": ...}]}.
A schema is exact if every valid instance is allowed and a mask blocks every invalid one. Undeclared properties are
allowed, as the benchmark's instances expect. Exits with 1 if an invalid instance is allowed.
"""

import argparse
import gzip
import json
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np

from bulkhead.guides.compiler import Compiler
from bulkhead.guides.helper.check_command import verdict
from bulkhead.guides.vocabulary import load_vocabulary
from bulkhead_render.errors import GuideError
from bulkhead_render.guide import Guide


def judge_case(compiler: Compiler, case: dict, every_mask: bool) -> tuple[str, float, dict[str, str]]:
    """The engine, the seconds to compile, and an example of each kind of fault."""
    guide = Guide("json_schema", json.dumps(case["schema"]), disable_additional_properties=False)
    faults, started = {}, time.process_time()
    try:
        plan = compiler.prepare(guide)
        compiled = compiler.compile(plan)
        seconds = time.process_time() - started
        for test in case["tests"]:
            answer = json.dumps(test["data"], ensure_ascii=False)
            word, reason = verdict(compiler.tokens, compiled, answer, every_mask)
            if word != ("allowed" if test["valid"] else "blocked"):
                faults[f"{'valid' if test['valid'] else 'invalid'} {word}"] = reason or answer
    except GuideError as error:
        return "none", time.process_time() - started, {"refused": error.reason}
    return plan.engine, seconds, faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="only its tokenizer is loaded")
    parser.add_argument("--shard", default="1/1", metavar="K/N", help="every Nth schema, from the Kth")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="just these schemas")
    parser.add_argument("--every-mask", action="store_true", help="fill a mask for each token; same verdicts, slower")
    args = parser.parse_args()
    shard, shards = map(int, args.shard.split("/"))
    with (gzip.open if args.data.suffix == ".gz" else open)(args.data, "rt", encoding="utf-8-sig") as lines:
        cases = [json.loads(line) for line in lines if line.strip()][shard - 1 :: shards]
    cases = [case for case in cases if not args.only or case["name"] in args.only]
    if not cases:
        parser.error("no schema is selected")

    compiler = Compiler(load_vocabulary(args.model))
    outcomes, engines, times = Counter(), Counter(), []
    for case in cases:
        engine, seconds, faults = judge_case(compiler, case, args.every_mask)
        outcomes.update(list(faults) or ["exact"])
        engines[engine] += 1
        times.append(1000 * seconds)
        for fault, example in faults.items():
            print(f"{case['name']}: {fault}: {example[:300]}", file=sys.stderr, flush=True)
    percentiles = {f"p{rank}": round(float(np.percentile(times, rank)), 1) for rank in (50, 99, 100)}
    summary = {"schemas": len(cases), "exact_share": round(outcomes["exact"] / len(cases), 4), "invalid allowed": 0}
    print(json.dumps({**summary, **outcomes, "engines": engines, "compile_ms": percentiles}))
    return 1 if outcomes["invalid allowed"] else 0


if __name__ == "__main__":
    sys.exit(main())
