"""`bulkhead init`, and the repository that it writes on a real Triton."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from bulkhead.cli import main
from support import SMOL, eventually
from support.server import running, stub_of

COUNTING = "one, two, three, four,"


def models_in(folder):
    return {config.parent.name for config in folder.glob("*/config.pbtxt")}


def test_the_names_that_clients_already_call_are_the_default(tmp_path, monkeypatch):
    monkeypatch.setenv("BULKHEAD_SETTINGS", '{"max_num_seqs": 1}')
    assert main(["init", str(tmp_path / "new" / "models"), "--model", SMOL]) == 0
    names = {"llm", "llm_infer", "render", "chat", "ensemble", "vllm_model", "tensorrt_llm_bls"}
    assert models_in(tmp_path / "new" / "models") == names
    settings = json.loads((tmp_path / "new/models/llm/1/model.json").read_text())
    assert settings == {"model": SMOL, "served_model_name": [SMOL, "vllm_model", "tensorrt_llm_bls"]}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "give --model, --model-json or both"),
        (["--model", SMOL, "--vllm-name", "../up"], "'../up' cannot name a model"),
        (["--model", SMOL, "--vllm-name", "ensemble"], "'ensemble' is the name of another model"),
        (["--model", SMOL, "--vllm-name", "mine"], "mine exists already"),
        (["--model-json", "missing.json"], "cannot read missing.json"),
    ],
)
def test_a_refusal_writes_nothing(tmp_path, capsys, flags, message):
    (tmp_path / "mine").mkdir()
    assert main(["init", str(tmp_path), *flags]) == 1
    assert message in capsys.readouterr().err and [path.name for path in tmp_path.iterdir()] == ["mine"]


def test_a_front_model_loads_no_heavy_library(server):
    assert server.generate({"text_input": COUNTING, "max_tokens": 1}, "ensemble")[0] == 200
    for model, expected in (("ensemble", set()), ("llm", {"torch", "tokenizers", "pydantic_core"})):
        folders = {part for region in stub_of(server, model).memory_maps() for part in region.path.split("/")}
        assert folders & {"torch", "tokenizers", "pydantic_core"} == expected


@pytest.mark.slow
def test_a_migrated_repository_serves_old_clients_and_drains(tmp_path):
    old = tmp_path / "model.json"
    old.write_text(json.dumps({"model": SMOL, "disable_log_requests": True, "max_model_len": 512}))
    folder = tmp_path / "models"
    flags = ["--model-json", str(old), "--vllm-name", "opt", "--no-tensorrt-decoupled"]
    assert main(["init", str(folder), *flags]) == 0
    config = folder / "ensemble" / "config.pbtxt"
    config.write_text(config.read_text().replace('string_value: "false"', 'string_value: "true"'))

    with running(folder) as server, ThreadPoolExecutor() as threads:
        assert server.status()["max_model_len"] == 512
        request = {"text_input": COUNTING, "stream": True, "max_tokens": 4, "temperature": 0}
        events = server.post("/v2/models/opt/generate_stream", request)[1].split("data: ")[1:]
        assert "".join(json.loads(event)["text_output"] for event in events) == " five, six,"

        prompts = {"name": "text_input", "shape": [2, 1], "datatype": "BYTES", "data": [COUNTING, "a, b, c, d,"]}
        lengths = {"name": "max_tokens", "shape": [2, 1], "datatype": "INT32", "data": [2, 1]}
        body = {"inputs": [prompts, lengths], "outputs": [{"name": "text_output"}]}
        texts = {
            model: json.loads(server.post(f"/v2/models/{model}/infer", body)[1])["outputs"][0]["data"]
            for model in ("tensorrt_llm_bls", "ensemble")
        }
        assert texts == {"tensorrt_llm_bls": [COUNTING + " five,", "a, b, c, d, e"], "ensemble": [" five,", " e"]}

        request = {"text_input": COUNTING, "max_tokens": 100, "ignore_eos": True, "return_num_output_tokens": True}
        underway = threads.submit(server.generate, request | {"temperature": 5}, "opt")
        eventually(lambda: server.status()["running"])
        server.triton.process.terminate()
        assert underway.result()[1]["num_output_tokens"] == 100
        assert server.triton.process.wait(40) == 0
