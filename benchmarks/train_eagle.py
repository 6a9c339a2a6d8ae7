"""Trains an EAGLE-3 head on the chats of `self_chats.py`, on the CPU, and saves it in the `speculators` format.

The head learns the model's own distribution. Each pass after the first reads the head's own hidden states, as a
draft's later guesses do.
"""

import argparse
import json
import random
import time
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from safetensors.torch import save_file
from servers import MODEL
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from bulkhead.model.heads.eagle import EagleConfig, eagle_class

CHATS_A_STEP = 6
PASS_WEIGHTS = (1, 0.7)
SHARPNESS = 2
"""The model's logits are multiplied by this, since a draft takes the likeliest token."""


class Chat(NamedTuple):
    """Each has a row for every position but the last."""

    next_tokens: torch.Tensor
    features: torch.Tensor
    next_hidden: torch.Tensor
    """The model's last hidden state at the next token, which gives the logits to learn."""
    in_answer: torch.Tensor


@torch.no_grad()
def read_chats(lines: list[dict[str, list[int]]], model: Any, taps: tuple[int, ...]) -> list[Chat]:
    chats = []
    lines = sorted(lines, key=lambda line: len(line["prompt"]) + len(line["answer"]))
    for first in range(0, len(lines), CHATS_A_STEP):
        group = lines[first : first + CHATS_A_STEP]
        tokens = pad_sequence([torch.tensor(line["prompt"] + line["answer"]) for line in group], batch_first=True)
        hidden = model.model(tokens, output_hidden_states=True, use_cache=False).hidden_states
        in_answer = [torch.tensor([False] * len(line["prompt"]) + [True] * len(line["answer"])) for line in group]
        features = torch.cat([hidden[tap] for tap in taps], dim=-1)
        learnt = pad_sequence(in_answer, batch_first=True)
        chats.append(Chat(tokens[:, 1:], features[:, :-1], hidden[-1][:, 1:], learnt[:, 1:]))
    return chats


def losses(head: Any, chat: Chat, teacher: torch.Tensor) -> tuple[torch.Tensor, float]:
    """The loss of all passes, and how often the first gives the model's likeliest token."""
    length, cache = chat.next_tokens.shape[1], transformers.DynamicCache()
    outputs: list[torch.Tensor] = []
    hidden, sees = head.project(chat.features), torch.ones(length, length, dtype=torch.bool).tril()
    wanted = (SHARPNESS * functional.linear(chat.next_hidden, teacher)).softmax(-1)
    loss, agreement = torch.zeros(()), 0.0
    with head.model.layers[-1].register_forward_hook(lambda _, __, output: outputs.append(output)):
        for depth, weight in enumerate(PASS_WEIGHTS):
            inputs = {"attention_mask": sees[None, None], "position_ids": depth + torch.arange(length)[None]}
            head(chat.next_tokens.roll(-depth, 1), hidden, cache=cache, logits_to_keep=1, **inputs)
            hidden, sees = outputs[-1], torch.cat([sees, torch.eye(length, dtype=torch.bool)], dim=1)
            learnt = chat.in_answer[:, depth:]
            logits, targets = (
                head.lm_head(head.model.norm(hidden[:, : length - depth][learnt])),
                wanted[:, depth:][learnt],
            )
            loss = loss + weight * functional.cross_entropy(logits, targets)
            if not depth:
                agreement = (logits.argmax(-1) == targets.argmax(-1)).float().mean().item()
    return loss, agreement


def train(head: Any, chats: list[Chat], teacher: torch.Tensor, epochs: int) -> None:
    matrices = [weight for weight in head.parameters() if weight.requires_grad]
    optimiser = torch.optim.AdamW(matrices, betas=(0.9, 0.95), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, 2e-3, epochs * len(chats), pct_start=0.03, anneal_strategy="linear", cycle_momentum=False
    )
    started, draw = time.monotonic(), random.Random(0)
    for epoch in range(epochs):
        agreements = []
        for chat in draw.sample(chats, len(chats)):
            with torch.autocast("cpu", torch.bfloat16):
                loss, agreement = losses(head, chat, teacher)
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
            agreements.append(agreement)
        mean = sum(agreements) / len(agreements)
        print(f"Epoch {epoch + 1}: {mean:.3f} of first guesses agree, {time.monotonic() - started:.0f} s", flush=True)


def save(head: Any, options: EagleConfig, kept: torch.Tensor, model: str, folder: Path) -> None:
    tensors = {key.removeprefix("model."): weight.bfloat16() for key, weight in head.state_dict().items()}
    tensors["d2t"] = kept - torch.arange(len(kept))
    tensors["t2d"] = torch.isin(torch.arange(head.config.vocab_size), kept)
    proposal = {"proposal_type": "greedy", "speculative_tokens": 3}
    speculators = {"algorithm": "eagle3", "proposal_methods": [proposal], "default_proposal_method": "greedy"}
    speculators["verifier"] = {"name_or_path": model, "architectures": ["LlamaForCausalLM"]}
    config = options.model_dump() | {"speculators_model_type": "eagle3", "speculators_config": speculators}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("chats", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default=MODEL, help="of the Llama family")
    parser.add_argument("--vocabulary", type=int, default=6144, help="how many of the commonest tokens it can guess")
    parser.add_argument("--epochs", type=int, default=4)
    args = parser.parse_args()
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
    layers, lines = model.config.num_hidden_layers, list(map(json.loads, args.chats.read_text().splitlines()))
    options = EagleConfig(
        transformer_layer_config=model.config.to_diff_dict() | {"num_hidden_layers": 1},
        draft_vocab_size=args.vocabulary,
        eagle_aux_hidden_state_layer_ids=[2, 2 * layers // 3, layers - 1],
        norm_before_residual=True,
        fc_norm=True,
    )
    counts = Counter(token for line in lines for token in line["answer"])
    kept = torch.tensor(sorted(token for token, _ in counts.most_common(args.vocabulary)))
    teacher, head = model.lm_head.weight.detach()[kept], eagle_class(options)(options.layer_config()).float()
    head.model.embed_tokens.requires_grad_(False).weight.copy_(model.get_input_embeddings().weight.detach())
    head.lm_head.requires_grad_(False).weight.copy_(teacher)
    train(head, read_chats(lines, model, options.taps(layers)), teacher, args.epochs)
    save(head, options, kept, args.model, args.folder)


if __name__ == "__main__":
    main()
