"""Answers about receipts, beside transformers' `generate`; a text stream beside them; a picture seen before; bad files.

Both sides get the same pictures and question, with no guide, and decode greedily. transformers runs in each dtype and
batch size, and its best counts. The two take turns, and the median round counts. At full detail,
where a picture takes a dozen tiles or more, there is one round.
"""

import argparse
import base64
import io
import random
import shlex
import statistics
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise, product
from pathlib import Path

import torch
import transformers
from PIL import Image
from servers import bulkhead
from transformers.models.auto.image_processing_auto import AutoImageProcessor
from workloads import PLACES, THINGS, Job, letter, send

sys.path.append(str(Path(__file__).parents[1] / "client_examples"))
from receipt import data_url, draw_receipt

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What are the store, the date and the total on this receipt?"
MAX_TOKENS = 64
MAX_BATCH = 8

Receipt = tuple[Image.Image, str]
"""With its total."""


def new_receipt(rng: random.Random) -> Receipt:
    prices = {thing: rng.randrange(100, 9000) / 100 for thing in rng.sample(THINGS, 3)}
    date = f"2025-{rng.randrange(1, 13):02}-{rng.randrange(1, 29):02}"
    return draw_receipt(f"{rng.choice(PLACES)} Outfitters", date, prices), f"{sum(prices.values()):.2f}"


def job(url: str, detail: str, question: str = QUESTION, max_tokens: int = MAX_TOKENS) -> Job:
    content = [{"type": "image_url", "image_url": {"url": url, "detail": detail}}, {"type": "text", "text": question}]
    return Job({"messages": [{"role": "user", "content": content}], "temperature": 0, "max_tokens": max_tokens})


def ours(url: str, receipts: Sequence[Receipt], detail: str) -> list[str]:
    with ThreadPoolExecutor(len(receipts)) as pool:
        return list(pool.map(lambda receipt: send(url, job(data_url(receipt[0]), detail)).text, receipts))


class Peer:
    def __init__(self) -> None:
        pixels = AutoImageProcessor.from_pretrained(MODEL, backend="pil")
        self._processor = transformers.Idefics3Processor.from_pretrained(MODEL, image_processor=pixels)
        self._processor.tokenizer.padding_side = "left"
        load = transformers.AutoModelForImageTextToText.from_pretrained
        self._models = {dtype: load(MODEL, dtype=dtype) for dtype in (torch.float32, torch.bfloat16)}

    def best_settings(self, receipts: Sequence[Receipt], detail: str) -> tuple[torch.dtype, int]:
        def seconds_each(settings: tuple[torch.dtype, int]) -> float:
            begun = time.perf_counter()
            answers = self.answers(receipts[: settings[1]], detail, *settings)
            return (time.perf_counter() - begun) / len(answers)

        return min(product(self._models, (1, MAX_BATCH)), key=seconds_each)

    def answers(self, receipts: Sequence[Receipt], detail: str, dtype: torch.dtype, batch: int) -> list[str]:
        turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}
        text, answers = self._processor.apply_chat_template([turn], add_generation_prompt=True), []
        for start in range(0, len(receipts), batch):
            images = [[image] for image, _ in receipts[start : start + batch]]
            inputs = self._processor(
                text=[text] * len(images), images=images, do_image_splitting=detail != "low", return_tensors="pt"
            ).to(dtype)
            output = self._models[dtype].generate(**inputs, do_sample=False, max_new_tokens=MAX_TOKENS)
            answers += self._processor.batch_decode(output[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
        return answers


def compare(url: str, peer: Peer, settings: tuple, rng: random.Random, detail: str, count: int, rounds: int) -> None:
    sides = {"Bulkhead": lambda receipts: ours(url, receipts, detail)}
    sides[f"transformers, {settings[0]}, batch {settings[1]}"] = lambda each: peer.answers(each, detail, *settings)
    rates, right = {name: [] for name in sides}, dict.fromkeys(sides, 0)
    for _ in range(rounds):
        receipts = [new_receipt(rng) for _ in range(count)]
        for name, answer in sides.items():
            begun = time.perf_counter()
            answers = answer(receipts)
            rates[name].append(count / (time.perf_counter() - begun))
            right[name] += sum(total in text for (_, total), text in zip(receipts, answers, strict=True))
    medians = [statistics.median(each) for each in rates.values()]
    for name, rate in zip(sides, medians, strict=True):
        print(f"detail {detail}: {name}: {rate:.3f} answers/s, {right[name]} of {rounds * count} totals right")
    print(f"detail {detail}: ratio {medians[0] / medians[1]:.2f}", flush=True)


def text_beside_images(url: str, rng: random.Random) -> None:
    gaps = []
    with ThreadPoolExecutor() as pool:
        images = pool.submit(ours, url, [new_receipt(rng) for _ in range(2)], "auto")
        while not images.done():
            gaps += [later - earlier for earlier, later in pairwise(send(url, letter(rng)).times)]
    print(f"A text stream beside them: median gap {statistics.median(gaps):.2f} s, longest {max(gaps):.2f} s")


def seen_before(url: str, rng: random.Random, detail: str) -> None:
    picture = data_url(new_receipt(rng)[0])
    results = [send(url, job(picture, detail, question, 8)) for question in ("What is the total?", "What is the date?")]
    first, again = (each.times[-1] - each.times[0] for each in results)
    print(f"detail {detail}: {first:.2f} s for a new picture, {again:.2f} s for a new question ({first / again:.1f}x)")


def bad_files(url: str, rng: random.Random) -> None:
    whole, huge = io.BytesIO(), io.BytesIO()
    new_receipt(rng)[0].resize((4000, 3000)).save(whole, "JPEG")
    Image.new("1", (20_000, 20_000)).save(huge, "PNG")
    with ThreadPoolExecutor() as pool:
        neighbours = pool.submit(ours, url, [new_receipt(rng) for _ in range(8)], "low")
        time.sleep(1)
        for name, data in {"cut off": whole.getvalue()[:-9000], "no image": b"%PDF", "huge": huge.getvalue()}.items():
            result = send(url, job(base64.b64encode(data).decode(), "auto"))
            print(f"A file that is {name}: status {result.status} after {time.perf_counter() - result.times[0]:.2f} s")
    print(f"{sum(map(bool, neighbours.result()))} of 8 neighbours finished")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--serve-flags", default="", help="more flags for `bulkhead serve`")
    args, rng, peer = parser.parse_args(), random.Random(0), Peer()
    with bulkhead(MODEL, shlex.split(args.serve_flags)) as server:
        ours(server.url, [new_receipt(rng)], "low")
        settings = peer.best_settings([new_receipt(rng) for _ in range(4)], "low")
        for detail, count, repeats in (("low", 8, args.rounds), ("auto", 2, 1)):
            compare(server.url, peer, settings, rng, detail, count, repeats)
            seen_before(server.url, rng, detail)
        text_beside_images(server.url, rng)
        bad_files(server.url, rng)


if __name__ == "__main__":
    main()
