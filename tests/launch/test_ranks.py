"""gloo ranks and draft heads behind the real Triton. benchmarks/modes.py runs the other combinations."""

import shutil
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from multiprocessing import AuthenticationError

import psutil
import pytest
import tritonclient.grpc as grpc

from bulkhead.config.settings import RANK_SECRET_VARIABLE, Settings
from bulkhead.errors import ConfigError
from bulkhead.launch.repository import REPOSITORY
from bulkhead.model.parallel.channel import Channel
from bulkhead.model.parallel.remote import accept_ranks, reach_leader
from support import eventually
from support.commands import alive
from support.modes import check_answers, check_loss, checked, prepare
from support.server import free_ports, running

SECRET = "the ranks' own secret"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "blow", "cause"),
    [("qwen3_moe", signal.SIGKILL, "died"), ("qwen3", signal.SIGSTOP, "has not answered")],
)
def test_two_ranks_and_one_that_is_lost(family, blow, cause, tmp_path):
    with checked(family, tmp_path, tensor_parallel_size=2) as (server, (rank,)):
        check_loss(server, lambda: rank.send_signal(blow), f"tensor-parallel rank 1 {cause}")
        eventually(lambda: not alive(rank))


@pytest.mark.slow
def test_two_stages_of_two_ranks_with_an_mtp_layer_and_a_rank_that_dies(tmp_path):
    with checked("glm4_moe", tmp_path, "mtp", tensor_parallel_size=2, pipeline_parallel_size=2) as (server, ranks):
        assert len(ranks) == 3
        check_loss(server, ranks[-1].kill, r"pipeline-parallel rank \d (died|failed)")
        eventually(lambda: not any(map(alive, ranks)))


@contextmanager
def torchrun(port):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=1", "--max-restarts=1"]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_ports(1)[0]}"]
    process = psutil.Popen([*command, "-m", "bulkhead", "rank", f"127.0.0.1:{port}"])
    try:
        yield process
    finally:
        process.terminate()
        process.wait(60)


@pytest.mark.slow
def test_a_stage_under_torchrun_with_an_eagle_head_through_a_reload_and_a_loss(tmp_path, monkeypatch):
    """Its ranks follow one instance at a time, so the reload waits for the old one to end, as it does on a GPU."""
    monkeypatch.setenv(RANK_SECRET_VARIABLE, SECRET)
    (model, settings), (port,) = prepare("llama", tmp_path, "eagle3"), free_ports(1)
    repository = shutil.copytree(REPOSITORY, tmp_path / "models")
    flags = ["--model-control-mode=explicit", "--load-model=llm"]
    settings |= {"pipeline_parallel_size": 2, "nnodes": 2, "master_port": port}
    with torchrun(port) as agent, running(repository, flags, **settings) as server:
        check_answers(server, model, has_head=True)
        before = server.status()["instance"]
        (repository / "llm" / "1" / "model.json").touch()
        with grpc.InferenceServerClient(server.grpc_address) as client:
            client.load_model("llm")
        assert "being reloaded" in server.generate({"probe": True})[1]["error"]
        check_answers(server, model, has_head=True)
        assert server.status()["instance"] != before
        (rank,) = agent.children()
        check_loss(server, rank.kill, "pipeline-parallel rank 1 died")


def test_only_a_rank_with_the_secret_and_the_right_count_is_admitted(monkeypatch):
    (port,) = free_ports(1)
    settings = Settings(model="any", pipeline_parallel_size=2, nnodes=2, master_port=port)
    with pytest.raises(ConfigError, match=f"need the same {RANK_SECRET_VARIABLE}"):
        accept_ranks(settings, 1)
    monkeypatch.setenv(RANK_SECRET_VARIABLE, SECRET)
    with ThreadPoolExecutor() as pool:
        admitted = pool.submit(accept_ranks, settings, 1)
        assert "torchrun started 2 ranks" in reach_leader("127.0.0.1", port, 0, 2).connection.recv()
        with socket.create_connection(("127.0.0.1", port)) as stranger:
            stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
        with pytest.raises(AuthenticationError):
            Channel(socket.create_connection(("127.0.0.1", port))).authenticate(b"another secret", is_leader=False)
        rank = reach_leader("127.0.0.1", port, 0, 1)
        (leader,) = admitted.result(30)
    leader.connection.send("welcome")
    assert rank.connection.recv() == "welcome"
