"""Trains a LoRA adapter with peft, on a CPU or a GPU. docs/how-to/train-an-adapter.md shows its use.

Each line of ROWS is a JSON object: the `text` that a user sends, and the `answer` that the model should give.
"""

import argparse
import json
import random
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup, set_seed

from bulkhead_render import Renderer


def read_rows(path: Path) -> list[tuple[str, str]]:
    rows = []
    for number, line in enumerate(path.read_text(encoding="utf-8-sig").split("\n"), 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
            text, answer = row["text"], row["answer"]
        except (ValueError, KeyError, TypeError):
            raise SystemExit(f'line {number} of {path} is not a JSON object with "text" and "answer"') from None
        rows.append((text, answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False)))
    if not rows:
        raise SystemExit(f"{path} has no rows")
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path, metavar="ROWS")
    parser.add_argument("output", type=Path, metavar="FOLDER")
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--schema", type=Path, help="the JSON Schema that requests will give, if they give one")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--learning-rate", type=float, default=3e-4)
    args = parser.parse_args()
    set_seed(0)

    # The server's own renderer, so that the adapter learns from exactly the prompts that it will get.
    renderer, tokenizer = Renderer.from_pretrained(args.model), AutoTokenizer.from_pretrained(args.model)
    guide = {"structured_outputs": {"json": args.schema.read_text(encoding="utf-8-sig")}} if args.schema else {}
    examples = []
    for text, answer in read_rows(args.rows):
        prompt = renderer.render({"messages": [{"role": "user", "content": text}], **guide}).token_ids
        reply = tokenizer.encode(answer, add_special_tokens=False, split_special_tokens=True)
        examples.append((prompt, [*reply, tokenizer.eos_token_id]))

    device = "cuda" if torch.cuda.is_available() else "cpu"
    config = LoraConfig(task_type="CAUSAL_LM", r=args.rank, lora_alpha=2 * args.rank, target_modules="all-linear")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32), config).to(device)
    steps = [example for _ in range(args.epochs) for example in random.sample(examples, len(examples))]
    optimiser = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], args.learning_rate)
    schedule = get_linear_schedule_with_warmup(optimiser, len(steps) // 20, len(steps))
    for step, (prompt, reply) in enumerate(steps, 1):
        ids = torch.tensor([prompt + reply], device=device)
        logits = model(ids[:, :-1], logits_to_keep=len(reply), use_cache=False).logits[0]
        loss = torch.nn.functional.cross_entropy(logits, ids[0, len(prompt) :])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()
        print(f"step {step} of {len(steps)}: loss {loss.item():.3f}", flush=True)
    model.save_pretrained(args.output)
    print(f"Saved. Serve it with: bulkhead serve --model {args.model} --lora-modules NAME={args.output}")


if __name__ == "__main__":
    main()
