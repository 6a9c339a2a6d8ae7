"""What the host costs a GPU, measured without one. Run nothing else meanwhile.

The engine, its guide helpers and SmolLM2's vocabulary are real. The device is a stand-in on which every step takes 12 ms,
one after the other, and which picks a random token that the mask allows. Its own work is not counted as the host's.
Only steps in which all the streams are decoding count.
"""

import argparse
import gc
import json
import random
import threading
import time
from collections.abc import Callable

import numpy as np
from servers import MODEL

from bulkhead.config.settings import Settings
from bulkhead.engine.engine import Engine
from bulkhead.model.batch import Batch, Sampled, SampleRows
from bulkhead.model.runner import Capacity, StepFuture
from bulkhead.protocol.prompt import TokenPrompt
from bulkhead.protocol.request import Request, Update
from bulkhead.protocol.sampling_params import SamplingParams
from bulkhead_render import Guide, Renderer

STEP_SECONDS = 0.012
PROMPT_TOKENS = 512
RECORD = {"customer_name": {"type": "string"}, "is_active": {"type": "boolean"}, "delivery_note": {"type": "string"}}
ITEM = {"type": "object", "properties": RECORD, "required": list(RECORD), "additionalProperties": False}
GUIDE = Guide("json_schema", json.dumps({"type": "array", "items": ITEM}))


class StandInDevice:
    """Its answers never end. A string ends after five tokens on average."""

    def __init__(self, renderer: Renderer, streams: int, overlap: bool) -> None:
        tokenizer, blocks = renderer.tokenizer, streams * 512
        self.capacity = Capacity(tokenizer.get_vocab_size(), 8192, blocks, 2048, 256, 96, 13000, 60, True, overlap)
        self.tower = None
        self.steps = 0
        self.own_seconds = 0.0
        self._free_at = 0.0
        self._random = np.random.default_rng(0)
        self._words = np.array([token for word, token in tokenizer.get_vocab().items() if word.isalpha()], np.int32)
        endings = ('",', '"}', '"},', '"', ",", " ")
        self._endings = np.array([renderer.encode(text)[0] for text in endings], np.int32)

    def copy_block(self, source: int, target: int) -> None:
        pass

    def submit(self, batch: Batch) -> StepFuture:
        self.steps += 1
        self._free_at = done_at = max(self._free_at, time.perf_counter()) + STEP_SECONDS

        def queue(rows: SampleRows) -> Callable[[], Sampled]:
            sampled = self.choose(rows)
            return lambda: time.sleep(max(0, done_at - time.perf_counter())) or sampled

        return StepFuture.queued(queue)

    def choose(self, rows: SampleRows) -> Sampled:
        begun, count = time.thread_time(), len(rows.mask_rows)
        tokens = self._random.choice(self._words, count)
        if rows.mask_rows.max() >= 0:
            candidates = np.column_stack([tokens, np.tile(self._endings, (count, 1))])
            allowed = rows.masks[rows.mask_rows[:, None], candidates >> 5] >> (candidates & 31) & 1
            allowed[:, 0] &= self._random.random(count) > 0.2
            tokens = candidates[np.arange(count), allowed.argmax(1)]
            for row in np.flatnonzero(~allowed.any(1) & (rows.mask_rows >= 0)):
                mask = rows.masks[rows.mask_rows[row]]
                word = (mask != 0).argmax()
                tokens[row] = 32 * word + (int(mask[word]) & -int(mask[word])).bit_length() - 1
        sampled = Sampled(tokens.tolist(), (tokens == rows.drafts).tolist(), {})
        self.own_seconds += time.thread_time() - begun
        return sampled


def measure(engine: Engine, device: StandInDevice, streams: int, guide: Guide | None, seconds: float) -> str:
    counts, ended, draw = [0] * streams, threading.Semaphore(0), random.Random(0)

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
        return np.array([time.perf_counter(), time.process_time() - device.own_seconds, device.steps, sum(counts)])

    for each in (requests := [request(stream) for stream in range(streams)]):
        engine.submit(each)
    while min(counts) < 20:
        time.sleep(0.1)
    before = now()
    time.sleep(seconds)
    elapsed, host, steps, tokens = now() - before
    for each in requests:
        engine.cancel(each)
        ended.acquire()
    busy = steps * STEP_SECONDS / elapsed
    return f"device busy {busy:4.0%}, host {host / steps * 1e3:5.2f} ms a step, {tokens / elapsed:6.0f} tokens/s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, nargs="+", default=[64, 256])
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--no-overlap", action="store_true")
    parser.add_argument("--no-drafts", action="store_true")
    options = parser.parse_args()
    renderer = Renderer.from_pretrained(MODEL)
    device = StandInDevice(renderer, max(options.streams), not options.no_overlap)
    settings = Settings(model=MODEL, **({"proposers": ()} if options.no_drafts else {}))
    engine = Engine(settings, device, renderer.tokenizer, renderer.eos_token_ids)
    gc.collect()
    gc.freeze()  # as the server does
    for streams in options.streams:
        for name, guide in (("plain", None), ("guided", GUIDE)):
            print(f"{streams:>3} {name:<7}{measure(engine, device, streams, guide, options.seconds)}", flush=True)
    engine.close()


if __name__ == "__main__":
    main()
