"""Two stages against one, on the simulated devices of `overlap.py`. Run nothing else meanwhile.

One device takes 12 ms for a token of every stream. A pipeline's steps are smaller, so its gain depends on how much of
that time is fixed, as reading the weights is, and how much grows with the tokens, as arithmetic and attention do.
"""

import argparse

import numpy as np
from overlap import KINDS, STEP_SECONDS, Figures, StandInDevice, answer_text, measure
from servers import MODEL

from bulkhead.config.settings import Settings
from bulkhead.engine.engine import Engine
from bulkhead.system import tune_collector
from bulkhead_render import Renderer


def run(renderer: Renderer, stages: int, kind: str, fixed: float, streams: int) -> Figures:
    device = StandInDevice(renderer.tokenizer.get_vocab_size(), streams, overlap=True, stages=stages)
    device.step_seconds = lambda tokens: STEP_SECONDS * (fixed + (1 - fixed) * tokens / streams)
    device.answer = np.array(renderer.encode(answer_text(renderer, guided=kind == "guided")))
    engine = Engine(Settings(model=MODEL, proposers=()), device, renderer.tokenizer, renderer.eos_token_ids)
    tune_collector()
    try:
        return measure(engine, device, streams, KINDS[kind], seconds=4)
    finally:
        engine.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--streams", type=int, default=64)
    parser.add_argument("--stages", type=int, default=2)
    parser.add_argument("--fixed", type=float, nargs="+", default=[0, 0.5, 1], help="shares of a step's time")
    options = parser.parse_args()
    renderer = Renderer.from_pretrained(MODEL)
    for fixed in options.fixed:
        for kind in KINDS:
            one, several = (run(renderer, stages, kind, fixed, options.streams) for stages in (1, options.stages))
            print(f"{fixed:4.0%} fixed, {kind:<7}{several.rate / one.rate:.2f} times one stage; {several}", flush=True)


if __name__ == "__main__":
    main()
