"""Tokens a step and a second with an EAGLE-3 head, for one greedy stream. Run nothing else meanwhile.

The questions were written for this benchmark. The head has seen only those that the model made up in `self_chats.py`.
"""

import argparse
import time

from self_chats import chat_prompt, complete
from servers import MODEL

from bulkhead.config.settings import Settings
from bulkhead.engine.engine import Engine
from bulkhead.model.loading import load_draft_runner, load_runner, load_whole
from bulkhead.system import tune_collector

QUESTIONS = """\
My sourdough starter smells of nail polish. Has it gone bad?
Draft a polite note asking a neighbour to move their bins.
In simple words, why does the Moon have phases?
We have three days in Lisbon with two small children. Any ideas?
Turn this into a formal sentence: we messed up the order, sorry.
A train covers 180 km in two and a half hours. Work out its average speed.
Show me a Python function that counts the vowels in a string.
Tips for someone who has never run and wants to do a 5k?
Summarise the causes of the French Revolution.
Do cats really see in the dark?
Pros and cons of renting a flat, as against buying one.
Make up a short bedtime story about a lighthouse keeper.
Our team keeps missing deadlines. Where would you start?
Git says that I have a detached HEAD. What does that mean?
Name some houseplants that put up with a dark room.
Is there a difference between a virus and a bacterium?
Plan a vegetarian dinner for six on a small budget.
Teach me how compound interest works, with an example.
A job interview tomorrow has me nervous. Any advice?
Four lines of verse about autumn rain, please.
SQL question: how would I find duplicate email addresses in a table?
Where does the electricity from a solar panel come from?
Recommend a way to learn Spanish in twenty minutes a day.
The kitchen tap drips all night. Can I mend it myself?""".splitlines()


def measure(settings: Settings, tokens: int) -> tuple[list[list[int]], float, float]:
    """The answers, the tokens of each decoding step, and the tokens a second."""
    renderer, whole = settings.renderer(), load_whole(settings)
    runner = load_runner(settings, architecture=whole)
    head = load_draft_runner(settings, whole, runner.capacity)
    engine = Engine(settings, runner, renderer.tokenizer, renderer.eos_token_ids, head)
    tune_collector()
    prompts, started = [chat_prompt(renderer, question) for question in QUESTIONS], time.perf_counter()
    answers = [complete(engine, [prompt], 0, temperature=0, max_tokens=tokens)[0] for prompt in prompts]
    seconds, decoded = time.perf_counter() - started, sum(len(answer) - 1 for answer in answers)
    steps = decoded - engine.stats().accepted_tokens
    engine.close()
    return answers, decoded / steps, sum(map(len, answers)) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("head", help="a folder from train_eagle.py")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--quantization")
    parser.add_argument("--tokens", type=int, default=128)
    args = parser.parse_args()
    drafts = {
        "no drafts": {"proposers": ()},
        "lookups": {},
        "the head": {"proposers": (), "draft_model": args.head},
        "both": {"draft_model": args.head},
    }
    plain = None
    for name, options in drafts.items():
        settings = Settings(model=args.model, dtype=args.dtype, quantization=args.quantization, **options)
        answers, per_step, rate = measure(settings, args.tokens)
        plain = plain or (answers, rate)
        same = sum(ours == theirs for ours, theirs in zip(answers, plain[0], strict=True))
        figures = f"{per_step:.2f} tokens a step, {rate:.0f} tokens/s ({rate / plain[1]:.2f} times)"
        print(f"{name:<10} {figures}, {same} of {len(answers)} answers unchanged", flush=True)


if __name__ == "__main__":
    main()
