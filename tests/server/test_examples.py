import re
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "client_examples"


def run(name, address):
    command = ["bash" if name.endswith(".sh") else sys.executable, EXAMPLES / name, address]
    return subprocess.run(command, check=True, capture_output=True, text=True, timeout=120).stdout


def test_grpc_stream(server):
    assert re.fullmatch(r"They are [a-z]+, [a-z]+,? and [a-z]+\.\n", run("grpc_stream.py", server.grpc_address))


def test_http_curl(server):
    answer, *events, refusal = filter(None, run("http_curl.sh", server.url).splitlines())
    assert re.search(r'"text_output":"\{\\"city\\": \\"(Paris|Rome)\\"\}"', answer)
    assert events and all(event.startswith("data: ") and "text_output" in event for event in events)
    assert "Guided decoding error: " in refusal and refusal.endswith("HTTP 400")


def test_pydantic_schema(server):
    assert run("pydantic_schema.py", server.url).startswith("Booking(guest=")


def test_mixed_batch(server):
    lines = dict(line.split(maxsplit=1) for line in run("mixed_batch.py", server.grpc_address).splitlines())
    assert all(re.fullmatch(r'ok +\{"name": ".*", "age": \d+\}', lines[name]) for name in ("ada", "grace"))
    assert "Guided decoding error: " in lines["bad-schema"] and "Chat template error: " in lines["bad-template"]
