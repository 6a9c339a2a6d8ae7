"""Reads a LoRA adapter in peft's format, and refuses one that would not give the model that was trained."""

import hashlib
import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from bulkhead.errors import RequestError, first_line
from bulkhead.model.runner import AdapterHost, LowRank
from bulkhead.protocol.request import Adapter
from bulkhead_render.inputs import as_bool, as_float, as_object, shown

MAX_RANK = 512
_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_NOT_WEIGHTS = f"its {_WEIGHTS} is damaged, cut short, or only a pointer of Git LFS"
_TENSOR_NAME = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
_UNDERSTOOD = {
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "base_model_name_or_path"),
    # The tensors' names say which modules have an update, and their layout is the same for either `fan_in_fan_out`.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
    # These matter only to training.
    *("lora_dropout", "inference_mode", "auto_mapping", "peft_version", "revision", "runtime_config", "eva_config"),
    *("megatron_core", "qalora_group_size", "ensure_weight_tying"),
}
_ALLOWED: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "bias": ("none",),
    # The other initialisations also change the base model's weights.
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}


def load_adapter(name: str, folder: str, model_names: Sequence[str], host: AdapterHost) -> Adapter:
    """`model_names` are the base model's. Raises RequestError, whose message has no path."""
    try:
        config_file, weights_file = (_read(Path(folder, file)) for file in (_CONFIG, _WEIGHTS))
        config = as_object(config_file, _CONFIG)
        _check_config(config)
        _check_base_model(str(config.get("base_model_name_or_path") or ""), model_names)
        updates = _updates(safetensors.torch.load(weights_file), config, host.shapes)
    except RequestError as error:
        raise RequestError(f"the adapter {shown(name)} cannot be used: {error.reason}") from None
    except (safetensors.SafetensorError, re.error) as error:
        cause = f"a pattern of its {_CONFIG} is bad" if isinstance(error, re.error) else _NOT_WEIGHTS
        raise RequestError(f"the adapter {shown(name)} cannot be read: {cause} ({first_line(error)})") from None
    digest = hashlib.sha256(weights_file)
    digest.update(json.dumps(config, sort_keys=True).encode())
    return Adapter(name, digest.digest(), host.pack(updates))


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise RequestError(f"cannot read its {file.name}: {error.strerror}") from None


def _check_config(config: Mapping[str, Any]) -> None:
    """Each variant of LoRA has a key that is empty unless it is used, so one that is not known here is refused too."""
    for key, value in config.items():
        if value and key not in _UNDERSTOOD and value not in _ALLOWED.get(key, ()):
            raise RequestError(
                f"its {key} is {shown(value)}, which is not supported; merge it into the weights instead"
            )


def _check_base_model(base: str, model_names: Sequence[str]) -> None:
    """A model and its instruction-tuned version have the same shapes. A folder's name says too little to compare."""
    is_hub_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+", base) and not os.path.isabs(model_names[0])
    if is_hub_name and os.path.basename(base).lower() not in [os.path.basename(each).lower() for each in model_names]:
        raise RequestError(
            f"it was trained on {shown(base)}, not on {shown(model_names[0])}; "
            "if they are one model, add that name to served_model_name"
        )


def _updates(
    tensors: Mapping[str, torch.Tensor], config: Mapping[str, Any], shapes: Mapping[str, tuple[int, int]]
) -> dict[str, LowRank]:
    pairs: dict[str, dict[str, torch.Tensor]] = {}
    for key, tensor in tensors.items():
        if not (found := _TENSOR_NAME.fullmatch(key)) or found[1] not in shapes:
            raise RequestError(
                f"it has {shown(key)}, but only the linear layers of this model's decoder can be adapted"
            )
        if not tensor.is_floating_point() or not tensor.float().isfinite().all():
            raise RequestError(f"{key} does not hold finite numbers")
        pairs.setdefault(found[1], {})[found[2]] = tensor.float()
    if not pairs:
        raise RequestError("it has no weights")

    updates = {}
    for module, pair in pairs.items():
        rank, (columns, depth) = _of_module(config, "r", "rank_pattern", module), shapes[module]
        if not 1 <= rank <= MAX_RANK:
            raise RequestError(f"its rank is {rank:g}; the limit is {MAX_RANK}")
        for part, shape in (("A", [int(rank), depth]), ("B", [columns, int(rank)])):
            if part not in pair or list(pair[part].shape) != shape:
                stored = f"has the shape {list(pair[part].shape)}" if part in pair else "is missing"
                raise RequestError(f"{module}.lora_{part} {stored}, but this model and its rank need {shape}")
        divisor = math.sqrt(rank) if as_bool(config.get("use_rslora") or False, "use_rslora") else rank
        scale = _of_module(config, "lora_alpha", "alpha_pattern", module) / divisor
        updates[module] = LowRank(pair["A"], pair["B"] * scale)
    return updates


def _of_module(config: Mapping[str, Any], key: str, patterns: str, module: str) -> float:
    """As in peft, the first pattern counts that matches the end of the module's name."""
    own = as_object(config.get(patterns) or {}, patterns)
    matching = (value for pattern, value in own.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
    return as_float(next(matching, config.get(key)), key)
