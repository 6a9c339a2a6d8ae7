"""Bulkhead against any OpenAI-compatible peer, on the same seeded requests. Run nothing else meanwhile.

The two servers take turns, round by round, so that a change in the machine's speed falls on both.
"""

import argparse
import contextlib
import itertools
import random
import shlex
import statistics
from collections import defaultdict
from pathlib import Path

import numpy as np
import servers
import workloads

DEFAULT_RUNS = ["json:16", "new-schema:16", "json:1", "chat:16", "chat:1"]
COLUMNS = "Workload:clients|Server|Score|Ratio|First token, p50 / p99|Gap, p50 / p99|Fields right|Failed|Peak memory"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="*", default=DEFAULT_RUNS, metavar="WORKLOAD:CLIENTS")
    parser.add_argument("--model", default=servers.MODEL)
    parser.add_argument("--peer", metavar="URL", help="such as http://127.0.0.1:8080; without it, Bulkhead alone")
    parser.add_argument("--peer-command", help="starts the peer; without it, the peer must be running")
    parser.add_argument("--peer-pid", type=int, help="of a running peer, for its memory")
    parser.add_argument("--peer-name", default="peer")
    parser.add_argument("--peer-model", default="llm", help="the model's name at the peer")
    parser.add_argument("--serve-flags", default="", help="more flags for `bulkhead serve`")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the scores to this .svg or .png")
    return parser.parse_args()


def percentiles(seconds: list[float]) -> str:
    return "{:.0f} / {:.0f} ms".format(*np.percentile(seconds, [50, 99]) * 1000) if seconds else "-"


def details(results: list[workloads.Result], memory: list[float]) -> list[str]:
    firsts = [each.times[1] - each.times[0] for each in results if len(each.times) > 1]
    gaps = [later - earlier for each in results for earlier, later in itertools.pairwise(each.times[1:])]
    right = []
    for each in results:
        record = (each.job.schema and each.record) or {}
        right += [str(record.get(key)).lower() == str(value).lower() for key, value in each.job.truth.items()]
    return [
        percentiles(firsts),
        percentiles(gaps),
        f"{statistics.mean(right):.2f}" if right else "-",
        str(sum(each.status != 200 for each in results)),
        f"{max(memory) / 1000:.2f} GB" if memory else "-",
    ]


def draw(path: Path, scores: dict[str, dict[str, float]], model: str) -> None:
    from matplotlib import pyplot

    figure, panels = pyplot.subplots(1, len(scores), figsize=(2.1 * len(scores), 2.9), squeeze=False)
    for panel, (run, by_server) in zip(panels[0], scores.items(), strict=True):
        workload, clients = run.split(":")
        bars = panel.bar(list(by_server), list(by_server.values()), color=["#2f7d4f", "#9aa0a6"])
        panel.bar_label(bars, fmt="%.3g")
        panel.set_title(f"{workload}, {clients} client{'s' * (clients != '1')}", fontsize=10)
        panel.set_xlabel("tokens/s" if workload == "chat" else "valid answers/s")
        panel.set_yticks([])
        panel.margins(y=0.15)
        panel.spines[["top", "right", "left"]].set_visible(False)
    figure.suptitle(model, fontsize=10)
    figure.tight_layout()
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    args = parse_arguments()
    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(servers.bulkhead(args.model, shlex.split(args.serve_flags)))
        contenders = {"Bulkhead": (ours.url, "llm", ours.pid)}
        if args.peer_command:
            args.peer_pid = stack.enter_context(servers.started(shlex.split(args.peer_command), args.peer, quiet=True))
        if args.peer:
            contenders[args.peer_name] = (args.peer, args.peer_model, args.peer_pid)
        for url, model, _ in contenders.values():
            workloads.run(url, [workloads.loan(random.Random(f"warm-{index}")) for index in range(4)], 4, model)

        print(f"Bulkhead started in {ours.start_seconds:.0f} s.\n\n|{COLUMNS}|\n|{'---|' * len(COLUMNS.split('|'))}")
        medians = {}
        for run in args.runs:
            workload, clients = run.split(":")
            rng, make = random.Random(f"{run}-{args.seed}"), workloads.WORKLOADS[workload]
            scores, results, memory = defaultdict(list), defaultdict(list), defaultdict(list)
            for _ in range(args.rounds):
                jobs = [make(rng) for _ in range(max(5, int(clients) * (2 if workload == "chat" else 3)))]
                for name, (url, model, pid) in contenders.items():
                    with servers.memory_samples(pid) if pid else contextlib.nullcontext([]) as samples:
                        score, answers = workloads.run(url, jobs, int(clients), model)
                    scores[name].append(score)
                    results[name] += answers
                    memory[name] += samples
            medians[run] = {name: statistics.median(scores[name]) for name in contenders}
            for name, score in medians[run].items():
                peer_score = medians[run].get(args.peer_name)
                ratio = f"{score / peer_score:.1f}×" if peer_score and name != args.peer_name else ""
                cells = [run, name, f"{score:.3g}", ratio, *details(results[name], memory[name])]
                print(f"|{'|'.join(cells)}|", flush=True)
    if args.chart:
        draw(args.chart, medians, args.model)


if __name__ == "__main__":
    main()
