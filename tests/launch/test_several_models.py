"""One `bulkhead serve` with a language model, its adapters and an embedding model."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import anthropic
import numpy as np
import openai
import pytest
import torch
from transformers import AutoModelForCausalLM

from bulkhead.config.settings import Settings
from bulkhead.launch.endpoints import Endpoints
from bulkhead.protocol.identity import system_fingerprint
from support import MINI_LM, SMOL, eventually
from support.adapters import save_adapter
from support.chats import assert_valid, content, guided
from support.commands import chat, started
from support.engines import chat_ids, smol_renderer
from support.models import generate
from support.server import Server

pytestmark = pytest.mark.slow

ASK = "Write a long sentence about the sea, the wind, and a small boat that is far from its harbour."
TOPICS = {
    "sport": ["They won the final on penalties", "She ran the marathon in three hours", "A new tennis coach"],
    "cooking": ["Fry the onions in butter", "Bake it for an hour", "This soup needs more salt"],
    "money": ["Interest rates rose again", "My bank charged a fee", "The shares lost value"],
}
EXAMPLES = [
    {"text": text + ending, "label": label} for label in TOPICS for text in TOPICS[label] for ending in (".", " today")
]
INPUTS = [
    "The striker scored two goals in the match",
    "Chop the onions and boil the soup",
    "The bank charged me interest on the loan",
]


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    """Their folder, and what each model's merged weights answer."""
    folder = tmp_path_factory.mktemp("adapters")
    models = {"llm": AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)}
    models |= {
        name: save_adapter(models["llm"], folder / name, seed, 0.05) for seed, name in enumerate(("red", "blue"))
    }
    answers = {name: generate(model, chat_ids(ASK), 10) for name, model in models.items()}
    return folder, {name: smol_renderer().tokenizer.decode(tokens) for name, tokens in answers.items()}


@pytest.fixture(scope="module")
def serve(adapters):
    flags = ["--lora-modules", "red=red", "blue=blue", "lost=nowhere", f"--model={MINI_LM}", "--served-model-name=mini"]
    with started("serve", *flags, "--dtype=float32", folder=adapters[0]) as command:
        yield command.wait_until_ready()


@pytest.fixture
def triton(serve):
    return Server(None, Endpoints("127.0.0.1", *serve.ports[1:]))


def test_each_has_its_own_name(serve, triton):
    cards = {card["id"]: (card["task"], card["parent"]) for card in serve.call("/v1/models")[1]["data"]}
    assert cards == {
        **dict.fromkeys([SMOL, "llm"], ("generate", None)),
        **dict.fromkeys(["red", "blue", "lost"], ("generate", SMOL)),
        **dict.fromkeys(["mini", MINI_LM, "all-MiniLM-L6-v2"], ("embed", None)),
    }
    fingerprints = {card["id"]: card["system_fingerprints"] for card in serve.call("/v1/models")[1]["data"]}
    with serve.open("/v1/chat/completions", chat(model="red")) as reply:
        assert [reply.headers["x-system-fingerprint"]] == fingerprints["red"] != fingerprints["blue"]
    assert fingerprints["llm"] == [system_fingerprint(Settings(model=SMOL, dtype="float32"), smol_renderer())]
    assert triton.chat(chat(), "SmolLM2-135M-Instruct")[0] == 200
    status, answer = serve.chat(chat(model="mini"))
    assert status == 400 and "is an embedding model" in answer["error"]["message"]
    assert "use 'mini'" in serve.call("/v1/embeddings", {"model": "llm", "input": "a"})[1]["error"]["message"]
    assert (
        "this server has 'mini'" in serve.call("/v1/embeddings", {"model": "min", "input": "a"})[1]["error"]["message"]
    )
    assert "restricted" in triton.post("/v2/repository/models/llm/unload", {})[1]


def test_adapters_and_the_base_at_once(serve, triton, adapters):
    expected = adapters[1]
    names = [*expected, "lost", *expected]
    with ThreadPoolExecutor(len(names)) as threads:
        replies = list(
            threads.map(lambda name: serve.chat(chat(ASK, model=name, max_tokens=10, ignore_eos=True)), names)
        )
    status, lost = replies.pop(len(expected))
    assert status == 400 and "the adapter 'lost'" in str(lost) and "nowhere" not in str(lost)
    assert [content(reply) for _, reply in replies] == [*expected.values()] * 2 and len({*expected.values()}) == 3
    assert replies[1][1]["model"] == "red"
    eventually(lambda: triton.metric("bulkhead:loaded_adapters") == 2)
    assert_valid(serve.chat(guided(model="blue", structured_outputs={"on_max_tokens": "close"}, max_tokens=200))[1])


def test_every_way_to_name_an_adapter(serve, triton, adapters):
    expected, settings = adapters[1]["red"], {"max_tokens": 10, "temperature": 0, "ignore_eos": True}
    with anthropic.Anthropic(base_url=serve.url, api_key="none") as client:
        message = client.messages.create(
            model="red", max_tokens=10, messages=chat(ASK)["messages"], extra_body=settings
        )
    named = settings | {"lora_name": "red"}
    answers = [
        message.content[0].text,
        content(serve.chat(chat(ASK, **named))[1]),
        serve.call("/v1/completions", {"model": "red", "prompt": chat_ids(ASK), **settings})[1]["choices"][0]["text"],
        content(triton.chat(chat(ASK, model="red", **settings))[1]),
        triton.infer({"input_ids": chat_ids(ASK), "sampling_parameters": named})[0]["text_output"][0],
    ]
    assert answers == [expected] * 5
    assert serve.chat(chat(model="red", lora_name="blue"))[0] == serve.chat(chat(lora_name="./red"))[0] == 400
    assert "LoRA 'redd' is not supported" in triton.chat(chat(model="redd"))[1]


def test_embeddings(serve, triton):
    with openai.OpenAI(base_url=f"{serve.url}/v1", api_key="none") as client:
        reply = client.embeddings.create(model="mini", input=INPUTS)  # as base64
        floats = client.embeddings.create(model=MINI_LM, input=INPUTS, encoding_format="float")
        short = np.array(client.embeddings.create(model="mini", input=INPUTS[2], dimensions=8).data[0].embedding)
        with pytest.raises(openai.BadRequestError, match=r"input\[1\] has 302 tokens"):
            client.embeddings.create(model="mini", input=["a", "long " * 300])
    vectors = np.array([each.embedding for each in reply.data])
    assert vectors.shape == (3, 384) and reply.usage.prompt_tokens == 29
    np.testing.assert_allclose([each.embedding for each in floats.data], vectors, atol=1e-6)
    np.testing.assert_allclose(short, vectors[2, :8] / np.linalg.norm(vectors[2, :8]), atol=1e-5)

    body = {"input": INPUTS[2], "pooling_params": {"dimensions": [8]}}
    (answer,) = triton.infer({"embedding_request": body, "return_num_input_tokens": True}, "all-MiniLM-L6-v2")
    assert answer["num_input_tokens"] == [10] and json.loads(answer["text_output"][0]) == pytest.approx(short, abs=1e-6)
    assert serve.metric("requests_total", model="mini", status="200") == 3


@pytest.mark.parametrize("model", ["mini", "llm"])
def test_classify(serve, model):
    def classify(**fields):
        status, answer = serve.call("/v1/classify", {"model": model, "input": INPUTS, "labels": [*TOPICS], **fields})
        assert status == 200 and [each["label"] for each in answer["data"]] == [*TOPICS], answer
        return answer

    plain = classify()
    scores = [score["probability"] for score in plain["data"][0]["scores"]]
    assert scores == sorted(scores, reverse=True) and sum(scores) == pytest.approx(1, abs=1e-4)
    assert plain["data"][0]["confidence"] == scores[0] and not plain["calibrated"]
    first, again, other = (classify(examples=EXAMPLES, top_n=1, user=user) for user in "aab")
    assert first["calibrated"] and len(first["data"][0]["scores"]) == 1
    assert first["usage"] == other["usage"] and again["usage"]["prompt_tokens"] < first["usage"]["prompt_tokens"] / 3


@pytest.mark.parametrize("model", ["mini", "llm"])
def test_codes_stand_for_their_descriptions_and_a_blank_has_no_label(serve, model):
    body = {"model": model, "input": [*INPUTS, " "], "labels": dict(zip("201", TOPICS, strict=True))}
    assert [each["label"] for each in serve.call("/v1/classify", body)[1]["data"]] == ["2", "0", "1", None]


def test_an_embedding_model_says_what_it_cannot_do(serve):
    body = {"model": "mini", "input": "a", "labels": ["Fee", "fee", "sport"], "instructions": "Be fair"}
    warnings = serve.call("/v1/classify", body | {"examples": EXAMPLES[:2]})[1]["warnings"]
    assert (
        "instructions" in warnings[0] and len(warnings) == 3 and all("['Fee', 'fee']" in each for each in warnings[1:])
    )


def test_neither_a_labels_length_nor_its_capitals_win(serve):
    labels = ["Sport", "COOKING_AND_KITCHEN_RECIPES", "banking, loans and other money matters"]
    answer = serve.call("/v1/classify", {"model": "llm", "input": INPUTS, "labels": labels})[1]
    assert [each["label"] for each in answer["data"]] == labels


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"model": "mini", "examples": [{"text": "long " * 300, "label": "a"}]}, r"examples\[0\].text has 302 tokens"),
        ({"input": ["a", "long " * 9000]}, r"maximum context.*\(at input\[1\]\)"),
        ({"example": []}, "unknown field 'example'"),
        ({"top_n": 0}, "top_n"),
    ],
)
def test_classify_names_what_is_wrong(serve, fields, cause):
    status, answer = serve.call("/v1/classify", {"input": "a", "labels": ["a", "b"], **fields})
    assert status == 400 and re.search(cause, answer["error"]["message"])


def test_a_gateway_routes_by_model_whatever_their_order(serve, adapters):
    with started("gateway", f"--model={SMOL}", f"--worker=127.0.0.1:{serve.ports[2]}", model=MINI_LM) as gateway:
        assert gateway.wait_until_ready().call("/health")[1]["status"] == "ok"
        assert len(gateway.call("/v1/embeddings", {"model": "llm", "input": "a"})[1]["data"][0]["embedding"]) == 384
        assert content(gateway.chat(chat(ASK, model="blue", max_tokens=10, ignore_eos=True))[1]) == adapters[1]["blue"]


def test_one_that_dies_comes_back_and_leaves_the_other_alone(serve, triton):
    def embed():
        return serve.call("/v1/embeddings", {"input": "a"})[0]

    before = triton.status()["instance"]
    stub = next(each for each in serve.family() if "/all-MiniLM-L6-v2/1/model.py" in " ".join(each.cmdline()))
    stub.kill()
    assert embed() == 503
    eventually(lambda: serve.call("/health")[1]["status"] == "degraded")
    assert serve.chat(chat())[0] == 200
    eventually(lambda: embed() == 200, 120)
    assert triton.status()["instance"] == before and serve.call("/health")[1]["status"] == "ok"
