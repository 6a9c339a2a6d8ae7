"""lm-evaluation-harness scores a generated multiple-choice task through the gateway, and with its own `hf` model.

Install `lm-eval[api,hf]` in an environment of its own, and name its command.
"""

import argparse
import json
import random
import subprocess
import tempfile
from pathlib import Path

import servers
import workloads


def write_task(folder: Path, count: int) -> None:
    rng, rows = random.Random(0), []
    for _ in range(count):
        people, things, places = (
            rng.sample(each, 4) for each in (workloads.PEOPLE, workloads.THINGS, workloads.PLACES)
        )
        facts = [f"{who} took the {what} to {where}." for who, what, where in zip(people, things, places, strict=True)]
        answer = rng.randrange(4)
        question = f"{' '.join(rng.sample(facts, 4))} So the {things[answer]} is now in"
        rows.append({"question": question, "choices": places, "answer": answer})
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    task = {
        "task": "journeys",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "rows.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    (folder / "journeys.yaml").write_text(json.dumps(task))


def evaluate(command: str, folder: Path, kind: str, settings: str) -> list[float]:
    """Prints the accuracy, and returns each choice's logprob."""
    flags = [f"--model={kind}", f"--model_args={settings}", "--device=cpu", "--batch_size=8", "--log_samples"]
    flags += ["--tasks=journeys", f"--include_path={folder}", f"--output_path={folder / kind}"]
    subprocess.run([command, *flags], check=True, stdout=subprocess.DEVNULL)
    results = json.loads(next((folder / kind).rglob("results_*.json")).read_text())["results"]["journeys"]
    print(f"{kind}: acc {results['acc,none']:.3f}, acc_norm {results['acc_norm,none']:.3f}", flush=True)
    samples = map(json.loads, next((folder / kind).rglob("samples_*.jsonl")).read_text().splitlines())
    return [float(logprob) for sample in samples for logprob, _ in sample["filtered_resps"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", metavar="LM_EVAL")
    parser.add_argument("--model", default=servers.MODEL)
    parser.add_argument("--count", type=int, default=50)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        write_task(folder := Path(name), args.count)
        with servers.bulkhead(args.model, ["--dtype=float32"]) as server:
            settings = f"model={args.model},base_url={server.url}/v1/completions"
            ours = evaluate(args.command, folder, "local-completions", settings)
        theirs = evaluate(args.command, folder, "hf", f"pretrained={args.model},dtype=float32")
    difference = max(abs(one - other) for one, other in zip(ours, theirs, strict=True))
    print(f"The logprobs of {len(ours)} choices differ by at most {difference:.1e}")


if __name__ == "__main__":
    main()
