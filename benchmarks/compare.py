"""Bulkhead against OpenAI-compatible peers, on the same seeded requests. Run nothing else meanwhile.

The servers take turns, round by round, so that a change in the machine's speed falls on all. The ratio is to the best
peer of each workload. Repeat --peer for more of them, and each other --peer flag as often.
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

DEFAULT_RUNS = ["json:16", "new-schema:16", "json:1", "document:4", "label:16", "chat:16", "chat:1"]
ROUND_SIZES = {"chat": 2, "document": 1, "label": 2}
"""Requests for each client in a round, where they are not 3."""
COLUMNS = "Workload:clients|Server|Score|Ratio|First token, p50 / p99|Gap, p50 / p99|Fields right|Failed|Peak memory"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="*", default=DEFAULT_RUNS, metavar="WORKLOAD:CLIENTS")
    parser.add_argument("--model", default=servers.MODEL)
    for flag, kind, meaning in (
        ("--peer", str, "its URL, such as http://127.0.0.1:8080; without one, Bulkhead alone"),
        ("--peer-command", str, "starts the peer; without it, the peer must be running"),
        ("--peer-pid", int, "of a running peer, for its memory"),
        ("--peer-name", str, "for the table and the chart"),
        ("--peer-model", str, "the model's name at the peer (default: llm)"),
    ):
        parser.add_argument(flag, type=kind, action="append", default=[], help=meaning)
    parser.add_argument("--serve-flags", default="", help="more flags for `bulkhead serve`")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the scores to this .svg or .png")
    return parser.parse_args()


def best_peer(scores: dict[str, float]) -> str | None:
    return max(scores.keys() - {"Bulkhead"}, key=scores.get, default=None)


def rounded(score: float) -> str:
    return f"{float(f'{score:.3g}'):g}"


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

    figure, panels = pyplot.subplots(1, len(scores), figsize=(1.7 * len(scores), 2.9), squeeze=False)
    for panel, (run, by_server) in zip(panels[0], scores.items(), strict=True):
        workload, clients = run.split(":")
        shown = ["Bulkhead", *filter(None, [best_peer(by_server)])]
        labels = [name.replace(" ", "\n", 1) for name in shown]
        bars = panel.bar(labels, [by_server[name] for name in shown], color=["#2f7d4f", "#9aa0a6"])
        panel.bar_label(bars, fmt=rounded)
        panel.set_title(f"{workload}\n{clients} client{'s' * (clients != '1')}", fontsize=10)
        panel.set_xlabel("tokens/s" if workload == "chat" else "valid answers/s")
        panel.tick_params(labelsize=8)
        panel.set_yticks([])
        panel.margins(y=0.15)
        panel.spines[["top", "right", "left"]].set_visible(False)
    figure.suptitle(f"{model}, beside the best peer of each workload", fontsize=10)
    figure.align_xlabels()
    figure.tight_layout()
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    args = parse_arguments()
    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(servers.bulkhead(args.model, shlex.split(args.serve_flags)))
        contenders = {"Bulkhead": (ours.url, "llm", ours.pid)}
        peers = itertools.zip_longest(args.peer, args.peer_command, args.peer_pid, args.peer_name, args.peer_model)
        for url, command, pid, name, model in peers:
            if command:
                pid = stack.enter_context(servers.started(shlex.split(command), url, quiet=True))
            contenders[name or url] = (url, model or "llm", pid)
        for url, model, _ in contenders.values():
            workloads.run(url, [workloads.loan(random.Random(f"warm-{index}")) for index in range(4)], 4, model)

        print(f"Bulkhead started in {ours.start_seconds:.0f} s.\n\n|{COLUMNS}|\n|{'---|' * len(COLUMNS.split('|'))}")
        medians = {}
        for run in args.runs:
            workload, clients = run.split(":")
            rng, make = random.Random(f"{run}-{args.seed}"), workloads.WORKLOADS[workload]
            scores, results, memory = defaultdict(list), defaultdict(list), defaultdict(list)
            for _ in range(args.rounds):
                jobs = [make(rng) for _ in range(max(4, int(clients) * ROUND_SIZES.get(workload, 3)))]
                for name, (url, model, pid) in contenders.items():
                    with servers.memory_samples(pid) if pid else contextlib.nullcontext([]) as samples:
                        score, answers = workloads.run(url, jobs, int(clients), model)
                    scores[name].append(score)
                    results[name] += answers
                    memory[name] += samples
            medians[run] = {name: statistics.median(scores[name]) for name in contenders}
            peer_score = medians[run].get(best_peer(medians[run]))
            for name, score in medians[run].items():
                ratio = f"{score / peer_score:.2f}×" if peer_score and name == "Bulkhead" else ""
                cells = [run, name, rounded(score), ratio, *details(results[name], memory[name])]
                print(f"|{'|'.join(cells)}|", flush=True)
    if args.chart:
        draw(args.chart, medians, args.model)


if __name__ == "__main__":
    main()
