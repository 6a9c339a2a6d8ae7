import json
import subprocess

import psutil
import pytest

from support import SMOL, eventually
from support.commands import BULKHEAD, alive, chat, started


def batch_file(folder, bodies):
    lines = [
        json.dumps({"custom_id": name, "url": "/v1/chat/completions", "body": body}) for name, body in bodies.items()
    ]
    (folder / "in.jsonl").write_text("\n".join(lines) + "\n")
    return [*BULKHEAD, "batch", folder / "in.jsonl", folder / "out.jsonl"]


def rows(folder):
    return [json.loads(line) for line in (folder / "out.jsonl").read_text().splitlines()]


def echo(number):
    return chat(f"Say {number}.", max_tokens=20, structured_outputs={"choice": [f"number {number}"]})


def content(row):
    return row["response"]["body"]["choices"][0]["message"]["content"]


def check_that_a_rewritten_input_is_noticed(folder, flags):
    folder.mkdir()
    command = batch_file(folder, {str(number): echo(number) for number in range(12)})
    with subprocess.Popen([*command, *flags], stderr=subprocess.PIPE, text=True) as batch:
        eventually(lambda: (folder / "out.jsonl").exists() and (folder / "out.jsonl").read_text())
        batch_file(folder, {str(number): echo(number + 1) for number in range(12)})
        assert "was changed during the run" in batch.communicate()[1] and batch.returncode == 1


def test_killed_midway_and_run_again_it_leaves_each_id_once(server, tmp_path):
    command = batch_file(tmp_path, {"bad": chat(temperature=-1)} | {str(number): echo(number) for number in range(60)})
    output = tmp_path / "out.jsonl"
    (tmp_path / "in.jsonl").chmod(0o600)
    with started("gateway", f"--worker={server.grpc_address}", key="sesame") as gateway:
        command += [f"--url={gateway.wait_until_ready().url}/v1/", "--concurrency=2"]
        refused = subprocess.run(command, capture_output=True, text=True)
        assert (refused.returncode, output.read_text()) == (1, "") and "--api-key" in refused.stderr
        assert output.stat().st_mode & 0o777 == 0o600
        with subprocess.Popen(command := [*command, "--api-key=sesame"]) as first:
            eventually(lambda: output.read_text().count("\n") >= 5)
            first.kill()
        before = output.read_text().split("\n")[:-1]
        second = subprocess.run([*command, "--concurrency=64"], capture_output=True, text=True)
        check_that_a_rewritten_input_is_noticed(tmp_path / "rewritten", command[len(BULKHEAD) + 3 :])
    assert len(before) < 61 and output.read_text().splitlines()[: len(before)] == before
    assert second.returncode == 3 and "60 of 61" in second.stdout and "temperature" in second.stdout
    assert sorted(row["custom_id"] for row in rows(tmp_path)) == sorted(["bad", *map(str, range(60))])
    assert all(content(row) == f"number {row['custom_id']}" for row in rows(tmp_path) if not row["error"])


@pytest.mark.slow
def test_with_a_model_it_runs_its_own_server_and_retries_when_that_is_full(tmp_path):
    command = batch_file(tmp_path, {str(number): echo(number) for number in range(12)} | {"cut": chat(max_tokens=1)})
    command += [f"--model={SMOL}", "--set=max_num_seqs=4", "--set=max_queued_seqs=2", "--set=log_requests=true"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as batch:
        eventually(lambda: batch.poll() is not None or ((tmp_path / "out.jsonl").exists() and rows(tmp_path)), 180)
        family = psutil.Process(batch.pid).children(recursive=True)
        said = batch.communicate(timeout=120)[0]
    assert batch.returncode == 0, said
    assert "Trying again: Server busy" in said and "1 of the answers were cut" in said
    assert said.count("outcome=ok prompt_tokens=") == len(rows(tmp_path)) == 13
    assert family and not any(map(alive, family))
    with_other_settings = subprocess.run([*command, "--quantization=int8"], capture_output=True, text=True)
    assert with_other_settings.returncode == 1 and "two settings of one" in with_other_settings.stderr
    assert subprocess.run(command).returncode == 0
