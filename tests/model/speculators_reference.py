"""Has the `speculators` package make, save and run each EAGLE-3 head that a folder's `jobs.pt` asks for.

It runs with the packages of tests/speculators-packages.txt, and imports nothing of Bulkhead.
"""

import sys
from pathlib import Path
from unittest import mock

import torch
import transformers

sys.modules["speculators.train.data"] = mock.Mock()  # it only reads training sets, and needs several large packages

from speculators.config import SpeculatorsConfig, VerifierConfig  # noqa: E402
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig  # noqa: E402
from speculators.proposals.greedy import GreedyTokenProposalConfig  # noqa: E402


def make_head(layers, options):
    layers = transformers.AutoConfig.for_model(**layers)
    layers._attn_implementation = "eager"
    speculators = SpeculatorsConfig(
        algorithm="eagle3",
        proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=3)],
        default_proposal_method="greedy",
        verifier=VerifierConfig(name_or_path=None, architectures=[]),
    )
    head = Eagle3DraftModel(
        Eagle3SpeculatorConfig(transformer_layer_config=layers, speculators_config=speculators, **options)
    )
    for weight in head.parameters():
        weight.data.normal_(float(weight.ndim == 1), 0.15)
    if head.use_draft_vocab:
        kept = torch.randperm(layers.vocab_size)[: head.draft_vocab_size].sort().values
        head.load_vocab_mappings(torch.isin(torch.arange(layers.vocab_size), kept), kept - torch.arange(len(kept)))
    return head.eval()


def logits_of(head, features, tokens):
    """[3, positions, draft vocabulary]: at each position, of the first guess and of two that follow the true tokens."""
    logits = []
    with head.lm_head.register_forward_hook(lambda _, __, output: logits.append(output[0])), torch.no_grad():
        head(features[None], tokens[None], torch.zeros_like(tokens)[None], ttt_steps=3)
    return torch.stack(logits)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    torch.manual_seed(0)
    for name, (layers, options, features, tokens) in torch.load(folder / "jobs.pt").items():
        (head := make_head(layers, options)).save_pretrained(folder / name)
        torch.save(logits_of(head, features, tokens), folder / name / "logits.pt")
