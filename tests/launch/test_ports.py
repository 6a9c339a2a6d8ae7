"""Triton's own ports under one `bulkhead serve` with keys, and what it leaves behind. The last test kills it."""

import json
import os
import shutil
import socket
import stat
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc as grpc
import tritonclient.http as http
from tritonclient.utils import InferenceServerException

from bulkhead.launch.repository import REPOSITORY
from bulkhead.launch.run_folder import RunFolder, remove_leftovers
from support import eventually
from support.commands import alive, chat, started
from support.pages import ROOT
from support.server import inputs_of

pytestmark = pytest.mark.slow

RED, BLUE = ({"authorization": f"Bearer {name}-key"} for name in ("red", "blue"))
ENDLESS = chat(max_tokens=8000, ignore_eos=True)
ADMIN_PATHS = ["/v2/systemsharedmemory/status", "/v2/logging", "/v2/trace/setting"]


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serve")
    repository = shutil.copytree(REPOSITORY, folder / "models")
    shutil.copytree(ROOT / "client_examples" / "postprocess", repository, dirs_exist_ok=True)
    (folder / "keys.json").write_text('{"red": "red-key", "blue": "blue-key"}')
    with started("serve", f"--model-repository={repository}", f"--api-keys={folder / 'keys.json'}") as command:
        yield command.wait_until_ready()


def call(port, path, body=None, headers=RED):
    data = None if body is None else json.dumps(body).encode()
    try:
        with urllib.request.urlopen(urllib.request.Request(f"http://127.0.0.1:{port}{path}", data, headers)) as answer:
            return answer.status, answer.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def generate(serve, body, headers=RED):
    status, text = call(serve.ports[1], "/v2/models/llm/generate", body, headers)
    return status, json.loads(text)


def running(serve):
    return json.loads(generate(serve, {"probe": True})[1]["status"])["running"]


def grpc_client(serve):
    return grpc.InferenceServerClient(f"127.0.0.1:{serve.ports[2]}")


@pytest.mark.parametrize(("port", "path"), [(0, "/metrics"), (1, "/v2/models/llm/config"), (3, "/metrics")])
def test_no_http_port_serves_without_a_key_or_a_foreign_page(serve, port, path):
    asked = [{}, {"authorization": "Bearer wrong"}, RED | {"origin": "https://example.com"}, RED]
    assert [call(serve.ports[port], path, headers=headers)[0] for headers in asked] == [401, 401, 403, 200]


def test_health_needs_no_key_and_then_tells_only_the_status(serve):
    assert call(serve.port, "/health", headers={}) == (200, '{"status":"ok"}')


def test_tritons_clients_work_with_a_key_and_keep_an_errors_code(serve):
    tensors = {"text_input": "one, two, three, four,", "sampling_parameters": {"max_tokens": 2, "temperature": 0}}
    with grpc_client(serve) as client:
        assert client.infer("llm_infer", inputs_of(tensors), headers=RED).as_numpy("text_output")[0].endswith(b"five,")
        for headers, code in (({}, "UNAUTHENTICATED"), (RED, "INVALID_ARGUMENT")):
            with pytest.raises(InferenceServerException) as raised:
                client.infer("llm_infer", inputs_of(tensors | {"stream": True}), headers=headers)
            assert raised.value.status() == f"StatusCode.{code}"
    with http.InferenceServerClient(f"127.0.0.1:{serve.ports[1]}") as client:
        text = http.InferInput("text_input", [1], "BYTES").set_data_from_numpy(
            np.array([tensors["text_input"]], object)
        )
        options = {"request_compression_algorithm": "gzip", "response_compression_algorithm": "gzip"}
        result = client.infer("llm_infer", [text], parameters={"temperature": 0}, headers=dict(RED), **options)
        assert b"four, five," in result.as_numpy("text_output")[0]


def test_the_key_is_the_tenant(serve):
    secret = {"text_input": "My PIN is 4711. " * 9, "max_tokens": 1, "return_num_cached_tokens": True}
    cached = [generate(serve, secret, headers)[1]["num_cached_tokens"] for headers in (RED, BLUE, RED)]
    assert cached[:2] == [0, 0] and cached[2] > 48
    status, answer = generate(serve, secret | {"tenant": "red"}, BLUE)
    assert status == 400 and "the API key is that of 'blue'" in answer["error"]
    forged = {"bulkhead-caller-0": '["", "red", false]'}
    assert generate(serve, secret | forged | {"cache_salt": "new"}, BLUE | forged)[0] == 400


def test_no_key_opens_the_calls_that_reach_other_tenants(serve):
    assert all(call(serve.ports[1], path)[0] in (400, 403) for path in ADMIN_PATHS)
    with grpc_client(serve) as client, pytest.raises(InferenceServerException, match="restricted"):
        client.get_log_settings(headers=RED)


@pytest.mark.parametrize("route", ["generate", "generate_stream"])
@pytest.mark.parametrize("model", ["llm", "chat", "chat_first_field"])
def test_leaving_an_http_call_ends_its_generation(serve, model, route):
    body = json.dumps({"chat_request": json.dumps(ENDLESS)})
    with socket.create_connection(("127.0.0.1", serve.ports[1])) as connection:
        head = f"POST /v2/models/{model}/{route} HTTP/1.1\r\nHost: x\r\nx-api-key: red-key\r\n"
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        eventually(lambda: running(serve))
    eventually(lambda: not running(serve))


def test_cancelling_a_grpc_stream_ends_the_step_of_ones_own_ensemble(serve):
    with grpc_client(serve) as client:
        client.start_stream(lambda result, error: None, headers=RED)
        client.async_stream_infer("chat_first_field", inputs_of({"chat_request": ENDLESS}))
        eventually(lambda: running(serve))
        client.stop_stream(cancel_requests=True)
    eventually(lambda: not running(serve))
    assert "Traceback" not in serve.log


def test_a_killed_run_leaves_no_prompt_and_the_next_start_removes_the_rest(serve):
    family = serve.family()
    (triton,) = (member for member in family if member.name() == "tritonserver")
    flags = dict(word.split("=", 1) for word in triton.cmdline() if "=" in word)
    folders = [Path(flags["--backend-directory"]), Path(flags["--http-address"].removeprefix("unix:")).parent]
    assert {stat.S_IMODE(folder.stat().st_mode) for folder in folders} == {0o700}
    remove_leftovers()
    assert all(folder.exists() for folder in folders)

    serve.process.kill()
    eventually(lambda: not any(map(alive, family)))
    assert not list(Path("/dev/shm").glob(f"*{folders[0].name}*"))
    (old := Path("/dev/shm", f"{folders[0].name}_of_an_earlier_release")).write_text("a prompt")
    starting = RunFolder()
    os.symlink("nowhere", starting.path / "http.sock")
    remove_leftovers()
    assert not any(path.exists() for path in (*folders, old)) and starting.path.exists()
    starting.close()
