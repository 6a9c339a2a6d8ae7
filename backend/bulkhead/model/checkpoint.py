"""A checkpoint's tensors under the names that the model's code expects, and which of them it may leave unused."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from bulkhead.model.architecture import Architecture
from bulkhead.model.quantisation.formats import Slices

_DECODER_PREFIX = re.compile(r"^(?:model\.language_model\.|language_model\.model\.|language_model\.(?=(lm_head)))")
_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")
_HARMLESS = re.compile(
    r"""
      (^|\.) (mtp\w* | nextn\w*) \.                      # layers that predict further tokens
    | (^|\.) (v_head | value_head) \.                    # left over from reinforcement learning
    | \. (inv_freq | cos_cached | sin_cached | position_ids | masked_bias | causal_mask)$  # computed anew
    | \. (attn | attention) \. bias$                     # GPT-2's name for its causal mask
    | \. _extra_state$
    """,
    re.VERBOSE,
)


def open_tensors(folder: str, files: ExitStack) -> Slices | None:
    """Each is read when it is needed: transformers would map the files, which doubles the resident memory.

    None for a checkpoint in an older format, which transformers reads whole.
    """
    if Path(folder, SAFE_WEIGHTS_NAME).exists():
        names = {SAFE_WEIGHTS_NAME}
    elif (index := Path(folder, SAFE_WEIGHTS_INDEX_NAME)).exists():
        names = set(json.loads(index.read_bytes())["weight_map"].values())
    else:
        return None
    opened = [files.enter_context(safe_open(Path(folder, name), "pt", backend="pread")) for name in sorted(names)]
    return {key: file.get_slice(key) for file in opened for key in file.keys()}  # noqa: SIM118


def decoder_names(tensors: Slices) -> Slices:
    """Rename a multimodal model's decoder as if it stood alone."""
    return {_DECODER_PREFIX.sub(lambda found: "" if found[1] else "model.", key): tensors[key] for key in tensors}


def with_shared(own: Slices, shared: Mapping[str, Any]) -> Slices:
    """Adds the tensors of those modules of which `own` has none."""
    modules = {key.rpartition(".")[0] for key in own}
    return {key: tensor for key, tensor in shared.items() if key.rpartition(".")[0] not in modules} | own


class _StackedExperts:
    """Stands in for a safetensors slice of [experts, rows, depth]. It is stacked when the loader indexes it."""

    def __init__(self, experts: list[list[Any]]) -> None:
        self._experts = experts

    def __getitem__(self, index: Any) -> torch.Tensor:
        return torch.stack([torch.cat([part[...] for part in parts]) for parts in self._experts])[index]


def stack_experts(tensors: Slices, architecture: Architecture) -> None:
    """Quantisers store each expert as a linear layer. transformers stacks those only for some of its models."""
    types = {architecture.config.model_type, architecture.config.get_text_config(decoder=True).model_type}
    conversions = (each for kind in types for each in get_checkpoint_conversion_mapping(kind) or ())
    if any(".*." in pattern for each in conversions for pattern in each.source_patterns):
        return
    if not any(name.endswith(".experts") for name in architecture.packable_modules):
        return
    layers: dict[str, dict[int, dict[str, Any]]] = defaultdict(lambda: defaultdict(dict))
    for key in list(tensors):
        if found := _ONE_EXPERT.fullmatch(key):
            layers[found[1]][int(found[2])][found[3]] = tensors.pop(key)
    for module, by_number in layers.items():
        experts = [by_number[number] for number in range(len(by_number))]
        tensors[f"{module}.gate_up_proj"] = _StackedExperts([[each["gate"], each["up"]] for each in experts])
        tensors[f"{module}.down_proj"] = _StackedExperts([[each["down"]] for each in experts])


def needed_tensors(unused: Iterable[str], model: Any, architecture: Architecture, biases: Slices) -> list[str]:
    """Of the tensors that the model's code has no place for, those that may matter to the text that it writes."""
    text = architecture.config.get_text_config(decoder=True)
    predicts_further = any(getattr(text, key, 0) for key in ("num_nextn_predict_layers", "num_mtp_layers"))
    own_modules = {_outer_module(key) for key in model.state_dict()}
    stored_biases = defaultdict(list)
    for key, bias in biases.items():
        stored_biases[_place(key)].append(bias)

    def is_harmless(key: str) -> bool:
        if _HARMLESS.search(key):
            return True
        if architecture.has_other_parts and _outer_module(key) not in own_modules:
            return True
        layer = re.search(r"\.layers\.(\d+)\.", key)
        if predicts_further and layer and int(layer[1]) >= text.num_hidden_layers:
            return True
        stored = stored_biases.get(_place(key))  # AutoGPTQ gives every linear layer a bias, of zeros if it had none
        return stored is not None and not any(bias[...].any() for bias in stored)

    return sorted(key for key in unused if not is_harmless(key))


def _outer_module(key: str) -> str:
    """Such as `layers`, `lm_head` or `vision_tower`."""
    return key.removeprefix("model.").partition(".")[0]


def _place(key: str) -> tuple[str, ...]:
    """What transformers' renaming leaves of a key: its numbers, and its last two names."""
    names = key.split(".")
    return (*filter(str.isdecimal, names), *names[-2:])
