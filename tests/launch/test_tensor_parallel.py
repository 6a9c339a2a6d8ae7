"""Two gloo ranks behind the real Triton."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest
import transformers

from support import SMOL, eventually
from support.models import generate, tiny_model
from support.parity import mixed_prompts
from support.server import inputs_of, running, stub_of

pytestmark = pytest.mark.slow


@contextmanager
def two_ranks(family, folder):
    """The server, and the second rank, once it has given one rank's greedy answers."""
    (model := tiny_model(family, max_position_embeddings=8192)).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
    with running(model=str(folder), dtype="float32", tensor_parallel_size=2, step_timeout_seconds=16) as server:
        with ThreadPoolExecutor() as pool:
            answers = list(pool.map(lambda prompt: answer_to(server, prompt), mixed_prompts()))
        assert answers == [generate(model, prompt, 12) for prompt in mixed_prompts()]
        (rank,) = (each for each in stub_of(server, "llm").children() if "parallel.follower" in str(each.cmdline()))
        yield server, rank
    eventually(lambda: is_gone(rank))


def answer_to(server, prompt):
    params = {"logprobs": 0, "temperature": 0, "max_tokens": 12, "ignore_eos": True}
    tensors = {"input_ids": prompt, "sampling_parameters": params, "return_logprobs": True}
    return [int(next(iter(entry))) for entry in json.loads(server.infer(tensors)[-1]["logprobs"][0])]


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_mixture_of_experts_and_a_bad_request_beside_it(tmp_path):
    with two_ranks("qwen3_moe", tmp_path) as (server, _):
        assert server.generate({"input_ids": [10**6]})[0] != 200
        params = json.dumps({"guided_decoding": {"choice": ["red", "green"]}})
        status, answer = server.generate({"text_input": "Hi", "sampling_parameters": params})
        assert status == 200 and answer["text_output"] in ("Hired", "Higreen")


@pytest.mark.parametrize(
    ("family", "blow", "cause"), [("llama", signal.SIGKILL, "died"), ("qwen3", signal.SIGSTOP, "has not answered")]
)
def test_a_lost_rank_ends_every_request_and_every_rank(family, blow, cause, tmp_path):
    with two_ranks(family, tmp_path) as (server, rank), server.stream() as (client, answers):
        endless = {"text_input": "Hi", "sampling_parameters": {"max_tokens": 8000, "ignore_eos": True}}
        for _ in range(3):
            client.async_stream_infer("llm", inputs_of(endless))
        eventually(lambda: server.status()["running"] == 3)
        rank.send_signal(blow)
        for _, error in [answers.get(timeout=30) for _ in range(3)]:
            assert f"Engine stopped: tensor-parallel rank 1 {cause}" in str(error).replace("DeviceLostError: ", "")
        eventually(lambda: is_gone(rank))
        status, answer = server.generate({"probe": True})
        assert status != 200 and cause in answer["error"]
