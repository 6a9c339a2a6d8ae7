"""Random LoRA adapters, made and saved by peft."""

import copy

import torch
from peft import LoraConfig, get_peft_model


def save_adapter(model, folder, seed, scale=0.1, **options):
    """Returns a copy of `model` with the adapter merged in."""
    torch.manual_seed(seed)
    config = LoraConfig(**{"task_type": "CAUSAL_LM", "r": 4, "target_modules": "all-linear", **options})
    adapted = get_peft_model(copy.deepcopy(model), config)
    for name, weight in adapted.named_parameters():
        if "lora_" in name:
            weight.data.normal_(0, scale)
    adapted.save_pretrained(folder)
    return adapted.merge_and_unload().eval()
