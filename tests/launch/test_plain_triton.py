"""A `tritonserver` that the launcher does not look after, with models that are loaded one by one. In order."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import tritonclient.grpc as grpc

from bulkhead.launch.repository import REPOSITORY
from support import eventually
from support.chats import chat
from support.server import running, stub_of

pytestmark = pytest.mark.slow

SHORT_TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}"
HELLO = chat("Hello there, how are you?", max_tokens=1)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """Triton serves version 2 of `llm`, which is neither the first nor the last."""
    folder = shutil.copytree(REPOSITORY, tmp_path_factory.mktemp("plain") / "models")
    for version, template in (("2", SHORT_TEMPLATE), ("3", "Unused. " + SHORT_TEMPLATE)):
        settings = shutil.copytree(folder / "llm" / "1", folder / "llm" / version) / "model.json"
        settings.write_text(json.dumps({"chat_template": template}))
    with (folder / "llm" / "config.pbtxt").open("a") as config:
        config.write("version_policy { specific { versions: [2] } }\n")
    # In a folder of its own, as Triton puts each model of a remote repository.
    shutil.copytree(folder / "render", folder.with_name("remote") / "remote_render")
    return folder


@pytest.fixture(scope="module")
def plain(repository):
    flags = [f"--model-repository={repository.with_name('remote')}", "--model-control-mode=explicit"]
    flags += ["--strict-readiness=false", *(f"--load-model={name}" for name in ("llm_infer", "render"))]
    with running(repository, flags) as server, grpc.InferenceServerClient(server.grpc_address) as server.client:
        yield server


def asks_models_whether_they_are_ready(server):
    return tuple(map(int, server.client.get_server_metadata().version.split(".")[:2])) >= (2, 67)  # release 26.03


def counted(server, model):
    return server.generate({"chat_request": json.dumps(HELLO)}, model)[1].get("num_input_tokens")


def test_without_an_engine_a_front_model_is_not_ready_and_render_counts_by_the_newest_file(plain):
    assert plain.client.is_model_ready("llm_infer") != asks_models_whether_they_are_ready(plain)
    assert "Engine stopped: the model 'llm' is not running" in plain.chat(HELLO, "llm_infer")[1]
    assert counted(plain, "render") == 10


def test_render_and_the_fronts_follow_the_version_that_triton_serves(plain):
    plain.client.load_model("llm")
    assert plain.client.is_model_ready("llm_infer")
    served = plain.chat(HELLO, "llm_infer")[1]["usage"]["prompt_tokens"]
    assert counted(plain, "render") == served == 7
    plain.client.load_model("remote_render")
    assert counted(plain, "remote_render") == served


def test_readiness_can_be_asked_again_and_again_beside_requests(plain):
    def ask(index):
        return plain.chat(HELLO, "llm_infer")[0] == 200 if index % 8 == 0 else plain.client.is_model_ready("llm_infer")

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(ask, range(48)))


@pytest.mark.parametrize("model", ["llm", "llm_infer"])
def test_a_short_pause_of_a_stub_loses_nothing(plain, model):
    stub = stub_of(plain, model)
    with ThreadPoolExecutor() as threads:
        stub.suspend()
        answer = threads.submit(plain.chat, HELLO, model)
        time.sleep(2.5)
        stub.resume()
        assert answer.result()[0] == 200


def test_once_the_engine_is_unloaded_its_fronts_say_so(plain):
    plain.client.unload_model("llm")
    eventually(lambda: "Engine stopped" in str(plain.chat(HELLO, "llm_infer")[1]))
    assert plain.client.is_model_ready("llm_infer") != asks_models_whether_they_are_ready(plain)
