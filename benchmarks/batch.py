"""`bulkhead batch` beside 16 clients that send the same kind of extraction requests to the same server.

The two take turns, and the median round counts. The batch's time includes starting its command.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from servers import MODEL, bulkhead
from workloads import Job, Result, loan, run


def batch_rate(url: str, jobs: Sequence[Job]) -> float:
    """Valid answers a second."""
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        lines = (json.dumps({"custom_id": str(index), "body": job.body}) for index, job in enumerate(jobs))
        source.write_text("\n".join(lines))
        begun = time.perf_counter()
        command = [sys.executable, "-m", "bulkhead", "batch", source, output, f"--url={url}"]
        subprocess.run(command, check=True, capture_output=True)
        seconds = time.perf_counter() - begun
        rows = map(json.loads, output.read_text().splitlines())
    texts = {int(row["custom_id"]): row["response"]["body"]["choices"][0]["message"]["content"] for row in rows}
    return sum(Result(job, text=texts[index]).record is not None for index, job in enumerate(jobs)) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--requests", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=3)
    args, rng = parser.parse_args(), random.Random(0)
    with bulkhead(args.model) as server:
        run(server.url, [loan(rng) for _ in range(16)], 16)
        clients, batches = [], []
        for _ in range(args.rounds):
            clients.append(run(server.url, [loan(rng) for _ in range(args.requests)], 16)[0])
            batches.append(batch_rate(server.url, [loan(rng) for _ in range(args.requests)]))
    by_clients, by_batch = statistics.median(clients), statistics.median(batches)
    print(f"16 clients: {by_clients:.2f} answers/s; batch: {by_batch:.2f} answers/s ({by_batch / by_clients:.0%})")


if __name__ == "__main__":
    main()
