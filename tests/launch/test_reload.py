import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import tritonclient.grpc as grpc

from bulkhead.launch.repository import REPOSITORY
from support import eventually
from support.server import running

pytestmark = pytest.mark.slow


def test_reloading_under_traffic_loses_no_request_and_no_metric(tmp_path, monkeypatch):
    # Freed memory is overwritten, or a use of it would often go unnoticed.
    monkeypatch.setenv("GLIBC_TUNABLES", "glibc.malloc.perturb=165:glibc.malloc.tcache_count=0")
    repository = shutil.copytree(REPOSITORY, tmp_path / "models")
    flags = ["--model-control-mode=explicit", "--load-model=llm", "--load-model=llm_infer"]
    request = {"text_input": "one, two, three, four,", "sampling_parameters": {"max_tokens": 4, "temperature": 0}}
    done, answers = threading.Event(), []

    def keep_asking(model):
        while not done.wait(0.3):
            answers.append(server.infer(request, model)[0]["text_output"][0])

    with running(repository, flags) as server, ThreadPoolExecutor() as threads:
        before = server.status()
        clients = [threads.submit(keep_asking, model) for model in ("llm", "llm_infer")]
        try:
            (repository / "llm" / "1" / "model.json").touch()
            with grpc.InferenceServerClient(server.grpc_address) as client:
                client.load_model("llm")
            served = len(answers)
            eventually(lambda: len(answers) > served + 8 or any(each.done() for each in clients), 60)
        finally:
            done.set()
        assert [each.result() for each in clients] == [None, None]
        assert set(answers) == {"one, two, three, four, five, six,"}
        assert server.status()["instance"] != before["instance"]
        eventually(lambda: server.metric("vllm:e2e_request_latency_seconds_count") == len(answers))
        eventually(lambda: server.metric("bulkhead:kv_cache_blocks") == before["blocks"])
