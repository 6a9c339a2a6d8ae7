"""`bulkhead serve` on a model repository that was written for Triton's vLLM backend."""

import json

import pytest
from transformers import AutoModelForCausalLM

from bulkhead.cli import main
from bulkhead.errors import ConfigError
from bulkhead.launch.endpoints import Endpoints
from support import MINI_LM, SMOL, eventually
from support.adapters import save_adapter
from support.chats import assert_valid, guided
from support.commands import started
from support.server import Server, inputs_of, running

COUNTING = {"text_input": "one, two, three, four,", "temperature": 0, "max_tokens": 4}
BARE = '# Ours.\r\nbackend: "vllm"\r\ninstance_group [{ count: 1 kind: KIND_MODEL }]\r\n'
DECLARED = """backend: "vllm"
model_transaction_policy { decoupled: true }
input [{ name: "text_input" data_type: TYPE_STRING dims: [1] }]
output [{ name: "text_output" data_type: TYPE_STRING dims: [-1] }]
instance_group [{ kind: KIND_MODEL }]
parameters { key: "REPORT_CUSTOM_METRICS" value { string_value: "true" } }
"""


def add_model(repository, name, config, settings):
    (version := repository / name / "1").mkdir(parents=True)
    (version.parent / "config.pbtxt").write_text(config)
    (version / "model.json").write_text(json.dumps({"gpu_memory_utilization": 0.1, "enforce_eager": True} | settings))
    return version


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    repository, adapters = tmp_path_factory.mktemp("theirs"), tmp_path_factory.mktemp("adapters")
    add_model(repository, "vectors", DECLARED, {"model": MINI_LM})
    version = add_model(repository, "writer", BARE, {"model": SMOL, "enable_lora": "true", "max_lora_rank": 16})
    save_adapter(AutoModelForCausalLM.from_pretrained(SMOL), adapters / "sheep", seed=0)
    (version / "multi_lora.json").write_text(json.dumps({"sheep": "sheep"}))  # from the working directory
    before = files_in(repository)
    with started("serve", f"--model-repository={repository}", model=None, folder=adapters) as command:
        yield command.wait_until_ready()
    assert files_in(repository) == before


@pytest.fixture
def triton(serve):
    return Server(None, Endpoints("127.0.0.1", *serve.ports[1:]))


@pytest.mark.slow
def test_its_clients_get_text_adapters_and_embeddings(triton):
    assert triton.generate(COUNTING, "writer")[1]["text_output"] == "one, two, three, four, five, six,"
    status, adapted = triton.generate(COUNTING | {"lora_name": "sheep"}, "writer")
    assert status == 200 and not adapted["text_output"].endswith("six,")
    (response,) = triton.infer({"embedding_request": {"input": "Hello", "pooling_params": {}}}, "vectors")
    assert len(json.loads(response["text_output"][0])) == 384
    config = json.loads(triton.post("/v2/models/writer/config", None)[1])
    assert config["backend"] == "vllm" and config["model_transaction_policy"]["decoupled"]


@pytest.mark.slow
def test_the_gateway_serves_each_model_under_its_name_there(serve):
    status, answer = serve.chat(guided(model="writer"))
    assert status == 200
    assert_valid(answer)
    assert len(serve.call("/v1/embeddings", {"model": "vectors", "input": "Hello"})[1]["data"][0]["embedding"]) == 384


@pytest.mark.slow
@pytest.mark.parametrize("port", ["triton", "gateway"])
def test_the_gauges_of_the_inference_extension_follow_the_load(serve, triton, port):
    counts = []

    def gauges():
        samples = triton.samples() if port == "triton" else serve.samples()
        ours = [each for each in samples if each.labels.get("model", each.labels.get("model_name")) in ("writer", SMOL)]
        counts.append(sum(each.name == "vllm:lora_requests_info" for each in ours))
        return {each.name.removeprefix("vllm:"): each for each in sorted(ours, key=lambda each: each.value)}

    def adapters():
        return (info := gauges().get("lora_requests_info")) and info.labels["running_lora_adapters"]

    settings = {"max_tokens": 4000, "ignore_eos": True, "n": 2, "lora_name": "sheep"}
    with triton.stream(cancel=True) as (client, _):
        client.async_stream_infer("writer", inputs_of({"text_input": "Hi", "sampling_parameters": settings}))
        eventually(lambda: adapters() == "sheep" and gauges()["num_requests_running"].value == 2)
        busy = gauges()
    blocks = json.loads(triton.generate({"probe": True}, "writer")[1]["status"])["blocks"]
    assert busy["num_requests_waiting"].value == 0 and 0 < busy["kv_cache_usage_perc"].value < 0.5
    assert {"block_size": "16", "num_gpu_blocks": str(blocks)}.items() <= busy["cache_config_info"].labels.items()
    eventually(lambda: adapters() == "" and gauges()["kv_cache_usage_perc"].value == 0)
    assert gauges()["lora_requests_info"].value > busy["lora_requests_info"].value > 1e9
    eventually(lambda: gauges() and counts[-1] == 1)  # or each set of adapters would leave a series behind


@pytest.mark.slow
def test_a_triton_that_does_not_complete_configs_is_told_so(tmp_path):
    add_model(tmp_path, "writer", BARE, {"model": SMOL})
    with (
        pytest.raises(ConfigError, match="without --disable-auto"),
        running(tmp_path, ["--disable-auto-complete-config"]),
    ):
        pass


def test_init_writes_the_backend_but_never_over_the_real_one(tmp_path, capsys):
    for _ in range(2):
        assert main(["init", "--backend-directory", str(tmp_path)]) == 0
    file = tmp_path / "vllm" / "model.py"
    assert "bulkhead.server.vllm_backend" in file.read_text()
    file.write_text("import vllm")
    assert main(["init", "--backend-directory", str(tmp_path)]) == 1
    assert "holds another backend" in capsys.readouterr().err and file.read_text() == "import vllm"
