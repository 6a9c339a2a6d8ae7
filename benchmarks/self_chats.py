"""Has a chat model write both sides of many one-turn chats, as training text for a draft head.

Given only the start of a user's turn, the model makes up a question (Magpie, arXiv 2406.08464). It then answers it.
"""

import argparse
import json
import queue
import time
from pathlib import Path

from servers import MODEL

from bulkhead.config.settings import Settings
from bulkhead.engine.engine import Engine
from bulkhead.model.loading import load_runner
from bulkhead.protocol.prompt import TokenPrompt
from bulkhead.protocol.request import Request, Update
from bulkhead.protocol.sampling_params import SamplingParams
from bulkhead_render import Renderer

OPENINGS = """What|How|Why|Can you|Write a|Explain|Give me|I need|I am|Describe|List|Tell me|Which|My|Is it|Who|Please
|Suggest|Compare|Create a|When|Could you|What is the|How do I|What are some|I want to|Should I|Help me"""
AT_ONCE = 256


def complete(engine: Engine, prompts: list[list[int]], seed: int, **options: float) -> list[list[int]]:
    written: list[list[int]] = [[] for _ in prompts]
    ended: queue.SimpleQueue[Update] = queue.SimpleQueue()
    for index, prompt in enumerate(prompts):

        def emit(update: Update, tokens: list[int] = written[index]) -> None:
            tokens += [token for output in update.outputs for token in output.token_ids]
            if update.final:
                ended.put(update)

        engine.submit(Request(TokenPrompt(prompt), SamplingParams.parse({"seed": seed + index, **options}), emit))
    for _ in prompts:
        if error := ended.get().error:
            raise error
    return written


def chat_prompt(renderer: Renderer, question: str) -> list[int]:
    return list(renderer.render({"messages": [{"role": "user", "content": question}]}).token_ids)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path, help="gets a JSON line of token ids for each chat")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--chats", type=int, default=4096)
    options = parser.parse_args()
    settings = Settings(model=options.model, quantization="int8", proposers=())
    renderer = settings.renderer()
    engine = Engine(settings, load_runner(settings), renderer.tokenizer, renderer.eos_token_ids)
    before_question = renderer.tokenizer.decode(chat_prompt(renderer, "@"), skip_special_tokens=False).split("@")[0]
    openings, started = [each.strip() for each in OPENINGS.split("|")], time.monotonic()
    with options.output.open("w") as file:
        for first in range(0, options.chats, AT_ONCE):
            begun = [openings[index % len(openings)] for index in range(first, first + AT_ONCE)]
            prompts = [renderer.encode(before_question + each) for each in begun]
            rests = complete(engine, prompts, first, temperature=1, top_p=0.95, max_tokens=32)
            questions = [each + renderer.tokenizer.decode(rest) for each, rest in zip(begun, rests, strict=True)]
            prompts = [chat_prompt(renderer, question.splitlines()[0]) for question in questions]
            answers = complete(engine, prompts, first, temperature=0.4, max_tokens=160)
            for prompt, answer in zip(prompts, answers, strict=True):
                print(json.dumps({"prompt": prompt, "answer": answer}), file=file, flush=True)
            print(f"{first + AT_ONCE} chats in {time.monotonic() - started:.0f} s", flush=True)
    engine.close()


if __name__ == "__main__":
    main()
