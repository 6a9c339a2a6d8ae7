"""The real SmolVLM, on a real Triton and behind the gateway."""

import base64
import json
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anthropic
import numpy as np
import psutil
import pytest
from tritonclient.utils import InferenceServerException

import bulkhead
from support import SMOL_VLM
from support.commands import started
from support.documents import pdf
from support.pictures import asking, bad_files, file_of, image_part, in_base64, plain, serving
from support.server import running, stub_of

pytestmark = pytest.mark.slow

RED, BLUE = plain("red"), plain("blue")
QUESTION = "What color is this image? Answer with one word."
COLOURS = {"structured_outputs": {"choice": ["Green", "Red", "Blue"]}, "temperature": 0}
RECEIPT_EXAMPLE = Path(__file__).parents[2] / "client_examples" / "receipt.py"
ONE_TILE = {"do_image_splitting": False}


@pytest.fixture(scope="module")
def site():
    with serving(lambda path: (200, {}, [file_of(BLUE)])) as server:
        yield server


@pytest.fixture(scope="module")
def worker(site):
    with running(model=SMOL_VLM, allowed_media_domains=[site.host], mm_processor_kwargs=ONE_TILE) as server:
        yield server


@pytest.fixture(scope="module")
def gateway(worker):
    flags = [f"--worker={worker.grpc_address}", f"--set=mm_processor_kwargs={json.dumps(ONE_TILE)}"]
    with started("gateway", *flags, model=SMOL_VLM) as command:
        yield command.wait_until_ready()


def content_of(answer):
    status, completion = answer
    assert status == 200, completion
    return completion["choices"][0]["message"]["content"]


def test_the_receipt_example(gateway):
    command = [sys.executable, RECEIPT_EXAMPLE, gateway.url]
    output = subprocess.run(command, check=True, capture_output=True, text=True, timeout=120).stdout
    assert output == "Receipt(store='Corner Bakery', date='2025-03-14', total=12.45)\n"


def test_the_same_words_about_two_pictures(worker, gateway):
    answers = [gateway.chat(asking(picture, QUESTION) | COLOURS) for picture in (RED, BLUE)]
    assert list(map(content_of, answers)) == ["Red", "Blue"]
    encoded = worker.status()["encoded_images"]
    _, again = gateway.chat(asking(BLUE, "Is it dark?") | {"max_tokens": 1})
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] > 64
    assert worker.status()["encoded_images"] == encoded


def test_scans_go_to_the_model_in_a_request_and_in_extract(gateway, tmp_path):
    scan = base64.b64encode(pdf(BLUE)).decode()
    parts = [{"type": "file", "file": {"file_data": scan}}, {"type": "text", "text": QUESTION}]
    assert content_of(gateway.chat({"messages": [{"role": "user", "content": parts}]} | COLOURS)) == "Blue"
    example = runpy.run_path(RECEIPT_EXAMPLE)
    (tmp_path / "a.pdf").write_bytes(pdf(example["draw_receipt"]("Corner Bakery", "2025-03-14", {"Bread": 3.5})))
    example["draw_receipt"]("City Books", "2024-11-02", {"Atlas": 20, "Pen": 1.25}).save(tmp_path / "b.png")
    results = bulkhead.extract(tmp_path, example["Receipt"], tmp_path / "out.jsonl", url=gateway.url)
    found = [(each["record"]["date"], each["record"]["total"], each["fields"]["/total"]["page"]) for each in results]
    assert found == [("2025-03-14", 3.5, 1), ("2024-11-02", 21.25, 1)]


def test_a_url_of_a_listed_host(worker, site):
    assert content_of(worker.chat(asking(image_part(f"http://{site.host}/a.png"), QUESTION) | COLOURS)) == "Blue"
    assert site.paths == ["/a.png"]


def test_anthropics_blocks_are_served_and_counted_alike(gateway):
    def block(image):
        return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": in_base64(image)}}

    def conversation(image):
        result = {"type": "tool_result", "tool_use_id": "t1", "content": [block(image)]}
        return [
            {"role": "user", "content": "Take a screenshot."},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "t1", "name": "screenshot", "input": {}}]},
            {"role": "user", "content": [result, {"type": "text", "text": QUESTION}]},
        ]

    with anthropic.Anthropic(base_url=gateway.url, api_key="none", max_retries=0) as client:
        plain_turn = [{"role": "user", "content": [block(RED), {"type": "text", "text": QUESTION}]}]
        for messages, colour in ((plain_turn, "Red"), (conversation(RED), "Red"), (conversation(BLUE), "Blue")):
            message = client.messages.create(model="llm", max_tokens=9, messages=messages, extra_body=COLOURS)
            assert message.content[0].text == colour
            served = message.usage.input_tokens + (message.usage.cache_read_input_tokens or 0)
            assert client.messages.count_tokens(model="llm", messages=messages).input_tokens == served > 64
        with pytest.raises(anthropic.BadRequestError, match=r"messages\[2\].content\[0\].content\[0\] is not a PNG"):
            client.messages.create(model="llm", max_tokens=9, messages=conversation(b"text"))


def test_the_image_tensor(worker):
    def ask(*images):
        text = f"<|im_start|>User:<image>{QUESTION}<end_of_utterance>\nAssistant:"
        tensors = {"text_input": text, "exclude_input_in_output": True, "sampling_parameters": {"temperature": 0}}
        return worker.infer(tensors | {"image": np.array([in_base64(each).encode() for each in images], dtype=object)})

    assert "red" in ask(RED)[0]["text_output"][0].lower() and "blue" in ask(BLUE)[0]["text_output"][0].lower()
    with pytest.raises(InferenceServerException, match=r"Invalid request: image\[0\] is not a PNG"):
        ask(b"text")


def test_the_chat_ensemble(worker):
    assert content_of(worker.chat(asking(RED, QUESTION) | COLOURS, model="chat")) == "Red"


def test_bad_images_fail_alone_under_a_cap_on_memory(worker):
    stub = stub_of(worker, "llm")
    limits = stub.rlimit(psutil.RLIMIT_DATA)
    stub.rlimit(psutil.RLIMIT_DATA, (stub.memory_info().data + (400 << 20), limits[1]))
    try:
        with ThreadPoolExecutor() as pool:
            neighbour = pool.submit(worker.chat, asking(plain("green"), QUESTION) | COLOURS)
            for words, data in bad_files().items():
                status, message = worker.chat(asking("Look:", RED, data))
                assert status == 400 and f"Invalid request: messages[0].content[2] {words}" in message
            assert content_of(neighbour.result()) == "Green"
    finally:
        stub.rlimit(psutil.RLIMIT_DATA, limits)
