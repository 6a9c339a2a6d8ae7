"""What the host costs a GPU, measured without one. Run nothing else meanwhile.

The engine, its guide helpers and SmolLM2's vocabulary are real. The device is a stand-in on which every step takes
12 ms, one after the other, and which writes a fixed answer: random words, or a list of records that hold such words.
Only steps in which all the streams are decoding count.
"""

import argparse
import json
import random
import re
import threading
import time
from collections import deque
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from servers import MODEL

from bulkhead.config.settings import Settings
from bulkhead.engine.engine import Engine
from bulkhead.model.batch import Batch, Sampled
from bulkhead.model.runner import Capacity, PendingTokens
from bulkhead.protocol.prompt import TokenPrompt
from bulkhead.protocol.request import Request, Update
from bulkhead.protocol.sampling_params import SamplingParams
from bulkhead.system import tune_collector
from bulkhead_render import Guide, Renderer

STEP_SECONDS = 0.012
HANDOVER_SECONDS = 0.0001
"""Between two stages."""
PROMPT_TOKENS = 512
RECORD = {"customer_name": {"type": "string"}, "is_active": {"type": "boolean"}, "delivery_note": {"type": "string"}}
ITEM = {"type": "object", "properties": RECORD, "required": list(RECORD), "additionalProperties": False}
KINDS = {"plain": None, "guided": Guide("json_schema", json.dumps({"type": "array", "items": ITEM}))}


class StandInDevice:
    """With several stages, as many devices that each take their share of a step."""

    def __init__(self, vocabulary: int, streams: int, overlap: bool, stages: int = 1) -> None:
        sizes = vocabulary, 8192, streams * 512, 2048, 256, 96, 13000, 60
        self.capacity = Capacity(*sizes, asynchronous=True, feeds_tokens=overlap and stages == 1, stages=stages)
        self.tower = None
        self.steps = 0
        self.busy_seconds = 0.0
        """Of each device."""
        self.step_seconds: Callable[[int], float] = lambda tokens: STEP_SECONDS
        """For all layers."""
        self.answer = np.zeros(0, np.int32)
        self._free_at = [0.0] * stages
        self._arrivals: deque[float] = deque()

    def copy_block(self, source: int, target: int) -> None:
        pass

    def send_ahead(self, copies: object, batch: Batch) -> None:
        ready_at = time.perf_counter()
        for stage in range(self.capacity.stages - 1):
            ready_at = self._run(stage, batch, ready_at) + HANDOVER_SECONDS
        self._arrivals.append(ready_at)

    def forward(self, batch: Batch) -> SimpleNamespace:
        self.steps += 1
        self.busy_seconds += self.step_seconds(len(batch.tokens)) / self.capacity.stages
        done_at = self._run(-1, batch, max(time.perf_counter(), self._arrivals.popleft() if self._arrivals else 0))
        tokens = self.answer[batch.positions[batch.sampled] + 1 - PROMPT_TOKENS]

        def wait() -> Sampled:
            time.sleep(max(0, done_at - time.perf_counter()))
            return Sampled(tokens.tolist(), {})

        return SimpleNamespace(sample=lambda rows: PendingTokens(wait))

    def _run(self, stage: int, batch: Batch, ready_at: float) -> float:
        seconds = self.step_seconds(len(batch.tokens)) / self.capacity.stages
        self._free_at[stage] = max(self._free_at[stage], ready_at) + seconds
        return self._free_at[stage]


class Figures(NamedTuple):
    busy: float
    host_seconds: float
    """For each step."""
    rate: float

    def __str__(self) -> str:
        return f"device busy {self.busy:4.0%}, host {self.host_seconds * 1e3:5.2f} ms a step, {self.rate:6.0f} tokens/s"


def answer_text(renderer: Renderer, guided: bool) -> str:
    """Longer than `max_tokens`."""
    draw = random.Random(0)
    words = sorted(word[1:] for word in renderer.tokenizer.get_vocab() if re.fullmatch("Ġ[a-z]{4,}", word))

    def phrase(least: int, most: int) -> str:
        return " ".join(draw.choices(words, k=draw.randint(least, most)))

    records = [dict(zip(RECORD, (phrase(2, 3), draw.random() < 0.5, phrase(4, 16)), strict=True)) for _ in range(400)]
    return json.dumps(records) if guided else phrase(8000, 8000)


def measure(engine: Engine, device: StandInDevice, streams: int, guide: Guide | None, seconds: float) -> Figures:
    counts, ended, draw = [0] * streams, threading.Semaphore(0), random.Random(device.steps)

    def request(stream: int) -> Request:
        def emit(update: Update) -> None:
            if update.outputs:
                counts[stream] += len(update.outputs[0].token_ids)
            if update.final:
                assert update.cancelled, update
                ended.release()

        prompt = TokenPrompt(draw.choices(range(100, 40000), k=PROMPT_TOKENS))
        return Request(prompt, SamplingParams(max_tokens=7000, seed=stream), emit, guide)

    def now() -> np.ndarray:
        return np.array([time.perf_counter(), time.process_time(), device.steps, device.busy_seconds, sum(counts)])

    for each in (requests := [request(stream) for stream in range(streams)]):
        engine.submit(each)
    while min(counts) < 20:
        time.sleep(0.1)
    before = now()
    time.sleep(seconds)
    elapsed, host, steps, busy, tokens = now() - before
    for each in requests:
        engine.cancel(each)
        ended.acquire()
    return Figures(busy / elapsed, host / steps, tokens / elapsed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, nargs="+", default=[64, 256])
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--no-overlap", action="store_true")
    parser.add_argument("--no-drafts", action="store_true")
    options = parser.parse_args()
    renderer = Renderer.from_pretrained(MODEL)
    device = StandInDevice(renderer.tokenizer.get_vocab_size(), max(options.streams), not options.no_overlap)
    settings = Settings(model=MODEL, **({"proposers": ()} if options.no_drafts else {}))
    engine = Engine(settings, device, renderer.tokenizer, renderer.eos_token_ids)
    tune_collector()
    for streams in options.streams:
        for kind in options.kinds:
            device.answer = np.array(renderer.encode(answer_text(renderer, guided=kind == "guided")))
            figures = measure(engine, device, streams, KINDS[kind], options.seconds)
            print(f"{streams:>3} {kind:<7}{figures}", flush=True)
    engine.close()


if __name__ == "__main__":
    main()
