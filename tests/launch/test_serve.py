"""One run of `bulkhead serve`, on a repository whose engine is not called llm. The last test ends it."""

import json
import os
import re
import shutil
import signal
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from bulkhead.launch.repository import REPOSITORY
from support import eventually
from support.commands import alive, chat, data_of, started
from support.server import running

pytestmark = pytest.mark.slow

CHAT = "/v1/chat/completions"
HANGS_ON_ONE_TOKEN = """
import threading
from bulkhead.model.batch import Batch
from bulkhead.server.llm import TritonPythonModel

build = Batch.from_columns
Batch.from_columns = lambda tokens, **rest: threading.Event().wait() if 48777 in tokens else build(tokens, **rest)
"""


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    repository = tmp_path_factory.mktemp("repository")
    shutil.copytree(REPOSITORY / "llm", repository / "vllm_model")
    (repository / "vllm_model" / "1" / "model.py").write_text(HANGS_ON_ONE_TOKEN)
    flags = [f"--model-repository={repository}", "--max-model-len=4000", "--set", "served-model-name=small"]
    with started("serve", *flags, "--set=step_timeout_seconds=5", key="open-sesame") as command:
        yield command.wait_until_ready()


def triton_of(command):
    return next((member for member in command.family() if alive(member) and member.name() == "tritonserver"), None)


def folder_of(triton):
    return Path(next(word for word in triton.cmdline() if word.startswith("--backend-directory")).partition("=")[2])


def assert_nothing_left(family, folder):
    eventually(lambda: not any(map(alive, family)), 5)
    assert not folder.exists()
    assert not list(Path("/dev/shm").glob(f"*{folder.name}*"))


def test_the_curl_line_works(serve):
    line = next(line for line in serve.log.splitlines() if line.startswith("  curl "))
    environment = os.environ | {"BULKHEAD_API_KEY": serve.key}
    answer = subprocess.run(line, shell=True, env=environment, capture_output=True, check=True)
    assert json.loads(answer.stdout)["choices"][0]["message"]["content"]
    assert serve.key not in serve.log


def test_flags_reach_the_engine(serve):
    cards = serve.call("/v1/models")[1]["data"]
    assert {card["id"] for card in cards} >= {"small", "vllm_model", "llm"}
    assert cards[0]["max_model_len"] == 4000
    assert serve.chat(chat())[1]["model"] == "small"
    assert serve.call("/health")[1]["workers"][0]["same_fingerprint"]


def test_a_short_pause_of_the_stub_loses_nothing(serve):
    triton = triton_of(serve)
    stream = serve.open(CHAT, chat(max_tokens=100, ignore_eos=True, stream=True))
    (stub,) = triton.children()
    stub.suspend()
    arrival = serve.send(CHAT, chat())
    time.sleep(2.5)
    stub.resume()
    assert arrival.getresponse().status == 200 and data_of(stream)[-1] == "[DONE]"
    assert triton_of(serve) == triton


def test_service_returns_after_the_stub_is_killed(serve):
    family, triton = serve.family(), triton_of(serve)
    folder, long = folder_of(triton), chat(max_tokens=3000, ignore_eos=True)
    stream = serve.open("/v1/messages", long | {"stream": True})
    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(serve.chat, long)
        eventually(lambda: serve.metric("worker_open_requests") == 2)
        triton.children()[0].kill()
        eventually(lambda: serve.call("/health")[0] == 503, 5)
        status, answer = waiting.result()
    assert (status, answer["error"]["code"]) == (503, "engine_stopped")
    assert data_of(stream)[-1]["error"]["type"] == "overloaded_error"
    with serve.open(CHAT, chat()) as response:
        assert (response.status, response.getheader("Retry-After")) == (503, "1")

    eventually(lambda: serve.call("/health")[0] == 200, 180)
    assert serve.chat(chat())[0] == 200
    assert_nothing_left(family, folder)


def test_service_returns_after_a_step_hangs(serve):
    family, folder = serve.family(), folder_of(triton_of(serve))
    stream = serve.open(CHAT, chat(max_tokens=3000, ignore_eos=True, stream=True))
    status, answer = serve.call("/v1/completions", {"prompt": [48777]})
    assert status == 503 and answer["error"]["message"].startswith("Engine stopped: a step has hung for 5 s")
    assert data_of(stream)[-1]["error"]["code"] == "engine_stopped"
    eventually(lambda: serve.call("/health")[0] == 503, 5)
    eventually(lambda: serve.call("/health")[0] == 200, 180)
    assert serve.chat(chat())[0] == 200
    assert_nothing_left(family, folder)


def test_sigterm_drains_and_leaves_nothing(serve):
    family, folder = serve.family(), folder_of(triton_of(serve))
    url = f"http://{re.search('Triton: HTTP ([^,]+)', serve.log)[1]}/v2/models/vllm_model/generate_stream"
    request = {"chat_request": json.dumps(chat(max_tokens=250, ignore_eos=True, stream=True))}
    direct = urllib.request.urlopen(urllib.request.Request(url, json.dumps(request).encode(), {"x-api-key": serve.key}))
    stream = serve.open(CHAT, chat(max_tokens=80, ignore_eos=True, stream=True))
    serve.process.terminate()
    *_, last, done = data_of(stream)
    assert (last["choices"][0]["finish_reason"], done) == ("length", "[DONE]")
    assert json.loads(data_of(direct)[-1]["chat_response"])["usage"]["completion_tokens"] == 250
    assert serve.process.wait(60) == 0
    assert_nothing_left(family, folder)
    assert "Traceback" not in serve.log


def test_ctrl_c_during_start_up_leaves_nothing():
    with started("serve") as serve:
        triton = eventually(lambda: triton_of(serve), 60)
        eventually(triton.children)
        family, folder = serve.family(), folder_of(triton)
        os.killpg(serve.process.pid, signal.SIGINT)
        assert serve.process.wait(20) == 0
        assert_nothing_left(family, folder)
        assert serve.log.splitlines()[1:] == []


def test_a_second_ctrl_c_ends_open_requests_with_an_error(server):
    with started("gateway", f"--worker={server.grpc_address}") as gateway:
        stream = gateway.wait_until_ready().open(CHAT, chat(max_tokens=8000, ignore_eos=True, stream=True))
        os.killpg(gateway.process.pid, signal.SIGINT)
        eventually(lambda: "Finishing 1 open request" in gateway.log)
        os.killpg(gateway.process.pid, signal.SIGINT)
        assert "shutting down" in data_of(stream)[-1]["error"]["message"]
        assert gateway.process.wait(20) == 0
        assert "Traceback" not in gateway.log
    eventually(server.is_idle)


def test_a_request_that_outlasts_the_drain_gets_its_error(monkeypatch):
    monkeypatch.setattr("bulkhead.launch.triton.DRAIN_SECONDS", 1)
    endless = {"text_input": "Hi", "max_tokens": 8000, "ignore_eos": True}
    with ThreadPoolExecutor() as threads, running() as server:
        answer = threads.submit(server.generate, endless)
        eventually(lambda: server.status()["running"])
    assert answer.result()[1]["error"] == "Engine stopped: the server is shutting down"
