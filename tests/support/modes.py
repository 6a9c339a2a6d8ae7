"""Tiny models behind the real Triton, shared among ranks or with a draft head."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from support import eventually
from support.commands import alive
from support.heads import FAVOURED, add_mtp_layer, save_eagle_head, save_model
from support.models import generate
from support.parity import mixed_prompts
from support.server import inputs_of, running, stub_of

NEW_TOKENS = 16
GREEDY = {"temperature": 0, "max_tokens": NEW_TOKENS, "ignore_eos": True}


def prepare(family, folder, head=None):
    """The reference model, and the settings that serve it."""
    model = save_model(family, folder, FAVOURED if head else [], max_position_embeddings=8192)
    settings = {"model": str(folder), "dtype": "float32", "step_timeout_seconds": 16}
    if head == "mtp":
        add_mtp_layer(folder)
        settings |= {"speculative_config": {"method": "mtp"}, "proposers": []}
    elif head == "eagle3":
        config = {"method": "eagle3", "model": save_eagle_head(model.config, folder / "head")}
        settings |= {"speculative_config": config, "proposers": []}
    return model, settings


@contextmanager
def checked(family, folder, head=None, **options):
    """The server and its other ranks, once it has given transformers' greedy answers beside bad requests."""
    model, settings = prepare(family, folder, head)
    with running(**settings, **options) as server:
        check_answers(server, model, has_head=bool(head))
        ranks = [each for each in stub_of(server, "llm").children() if "parallel.follower" in str(each.cmdline())]
        yield server, ranks
    eventually(lambda: not any(map(alive, ranks)))


def check_answers(server, model, has_head=False):
    def guided(**guide):
        return server.generate({"text_input": "Hi", "sampling_parameters": json.dumps({"guided_decoding": guide})})

    with ThreadPoolExecutor(8) as pool:
        answers = pool.map(lambda prompt: answer_to(server, prompt, **GREEDY), mixed_prompts())
        assert server.generate({"input_ids": [10**6]})[0] == guided(regex="(ab")[0] == 400
        assert guided(choice=["red", "green"])[1]["text_output"] in ("Hired", "Higreen")
    assert list(answers) == [generate(model, prompt, NEW_TOKENS) for prompt in mixed_prompts()]
    status = server.status()
    assert not has_head or 0 < status["accepted_tokens"] < status["drafted_tokens"]
    eventually(server.is_idle)


def answer_to(server, prompt, **params):
    tensors = {"input_ids": prompt, "sampling_parameters": params | {"logprobs": 0}, "return_logprobs": True}
    return [int(next(iter(entry))) for entry in json.loads(server.infer(tensors)[-1]["logprobs"][0])]


def check_loss(server, strike, cause):
    """`strike` takes a rank away while requests are open."""
    with server.stream() as (client, answers):
        endless = {"text_input": "Hi", "sampling_parameters": {"max_tokens": 8000, "ignore_eos": True}}
        for _ in range(3):
            client.async_stream_infer("llm", inputs_of(endless))
        eventually(lambda: server.status()["running"] == 3)
        strike()
        for _, error in [answers.get(timeout=30) for _ in range(3)]:
            assert re.search(f"Engine stopped: (DeviceLostError: )?{cause}", str(error)), error
    status, answer = server.generate({"probe": True})
    assert status != 200 and re.search(cause, answer["error"])
