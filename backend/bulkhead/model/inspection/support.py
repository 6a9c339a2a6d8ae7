"""From a model's name to its architecture, or to the reason why it cannot be served. No weights are read."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.cache_utils import get_layer_types_and_kwargs

from bulkhead.errors import ConfigError, first_line
from bulkhead.model.architecture import Architecture, Vision
from bulkhead.model.generic.experts import is_experts
from bulkhead.model.inspection import dry_run
from bulkhead.model.inspection.skeleton import MATRIX_MODULES, Skeleton
from bulkhead.model.inspection.trace import TOKENS, Trace, UnsupportedError
from bulkhead.model.quantisation.formats import OWN_FILES, UnknownScheme, stored_bits
from bulkhead.model.runner import RopeScaling
from bulkhead_render.checkpoint import OWN_CODE
from bulkhead_render.context import context_length, rope_sets
from bulkhead_render.families.vision import VISION_FAMILIES
from bulkhead_render.hub import model_folder

_LAYER_TYPES = {
    *("full_attention", "sliding_attention", "chunked_attention"),
    *("conv", "linear_attention", "hybrid", "hybrid_sliding", "dummy"),
}
_SCAN_CHUNK = 16
"""Mamba 2's scan gives the same result with any chunk size. It pads to a whole chunk, at the square of its cost."""
_UNSTATED_CONTEXT = 1 << 17
"""For a model without positions, such as Mamba."""
_DECODER_ALONE = ("mistral3", "gemma3n", "gemma4", "gemma4_unified")
"""Multimodal models that get only text, and whose decoder then computes the same without the rest."""
_BY_LINEAR_LAYER = ("gptq", "awq", "compressed-tensors")
_OWN_ATTENTION = "its attention does not go through transformers' attention interface"


def load_architecture(name: str, revision: str | None = None) -> Architecture:
    try:
        folder = model_folder(name, revision)
        if "speculators_model_type" in transformers.PreTrainedConfig.get_config_dict(folder)[0]:
            raise ValueError("it is a draft head; give it as draft_model, beside the model that it was made for")
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # each config class has its own checks, and their errors have no common type
        reason = OWN_CODE if "trust_remote_code" in str(error) else first_line(error)
        raise ConfigError(f"cannot load the model {name!r}: {reason}") from error
    architecture = inspect(name, config)
    unread = [file for file in OWN_FILES if Path(folder, file).exists()]
    if not architecture.quantisation and (unread or getattr(config, "quantization", None)):
        where = unread[0] if unread else "the key `quantization`, as MLX writes it"
        raise ConfigError(
            f"cannot serve {name!r}: its quantisation is described only by {where}, which is not read; "
            "docs/models.md lists the formats that are served"
        )
    return architecture


def inspect(name: str, config: Any) -> Architecture:
    try:
        return _inspect(config)
    except Exception as error:
        raise ConfigError(
            f"cannot serve {name!r} ({config.model_type}): {reason_for(error)}; "
            "docs/models.md lists the models that are served"
        ) from error


def reason_for(error: Exception) -> str:
    """Why a model cannot be served, from what its inspection raised."""
    if isinstance(error, UnsupportedError | UnknownScheme):
        return str(error)
    return f"its code fails on our cache ({type(error).__name__}: {first_line(error)})"


def _inspect(config: Any) -> Architecture:
    whole, text = config, config.get_text_config(decoder=True)
    model_class = _model_class(text if config.model_type in _DECODER_ALONE else config)
    for kind in get_layer_types_and_kwargs(text)[0]:
        if kind not in _LAYER_TYPES:
            raise UnsupportedError(f"layers of the type {kind!r} are not supported")
    quantisation = _take_quantisation(config)
    if not model_class._can_set_attn_implementation():
        raise UnsupportedError(_OWN_ATTENTION)
    if text is not whole and model_class.config_class is type(text):  # a decoder that is taken out of a larger model
        config = text
        text.dtype = text.dtype or whole.dtype
        if getattr(whole, "tie_word_embeddings", False):  # transformers still keeps a head that the checkpoint has
            text.tie_word_embeddings = True
    for key in ("chunk_size", "mamba_chunk_size"):
        if hasattr(text, key):
            setattr(text, key, _SCAN_CHUNK)
    return replace(trace_architecture(model_class, config, quantisation), has_other_parts=config is not whole)


def trace_architecture(model_class: Any, config: Any, quantisation: dict[str, Any] | None) -> Architecture:
    """Raises UnsupportedError, or whatever the model's code does."""
    text = config.get_text_config(decoder=True)
    context = context_length(text.to_dict()) or _UNSTATED_CONTEXT
    skeleton = Skeleton(model_class, copy.deepcopy(config))
    with torch.inference_mode(), skeleton:
        trace = Trace(skeleton, context)
        if not trace.attention and not trace.recurrent_modules:
            raise UnsupportedError(_OWN_ATTENTION)
        if quantisation and quantisation["quant_method"] in _BY_LINEAR_LAYER and _has_own_experts(skeleton.model):
            raise UnsupportedError("its quantisation stores each expert as a linear layer, which its code cannot read")
        vision = _vision(skeleton.model)
        packable = dict(_packable(skeleton, vision))
        packable_parameters = {each for module in packable.values() for each in module.parameters()}
        architecture = Architecture(
            config=config,
            model_class=model_class,
            vocabulary=trace.vocabulary,
            context=context,
            attention=tuple(trace.attention),
            recurrent_modules=tuple(trace.recurrent_modules),
            state_elements=trace.state_elements,
            stepwise=False,
            rope_scaling=_rope_scaling(text.to_dict()),
            packable_modules=frozenset(packable),
            weights=skeleton.model.num_parameters(),
            packable_weights=sum(map(torch.numel, packable_parameters)),
            active_weights=skeleton.products // TOKENS - trace.vocabulary * text.hidden_size,
            vision=vision,
            quantisation=quantisation,
        )
        if dry_run.agrees(skeleton, architecture):
            return architecture
        if trace.recurrent_modules and dry_run.agrees(skeleton, stepwise := replace(architecture, stepwise=True)):
            return stepwise
    raise UnsupportedError("its code mixes tokens, or counts their positions, outside its attention and its cache")


def _model_class(config: Any) -> Any:
    kinds = transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    for classes in kinds[1:] if config.model_type in VISION_FAMILIES else kinds:
        if type(config) in classes and not config.is_encoder_decoder:
            return classes[type(config)]
    raise UnsupportedError("it is not a causal decoder")


def _take_quantisation(config: Any) -> dict[str, Any] | None:
    found = [vars(each).pop("quantization_config", None) for each in (config, config.get_text_config(decoder=True))]
    if quantisation := next(filter(None, found), None):
        stored_bits(quantisation)
    return quantisation


def _has_own_experts(model: Any) -> bool:
    """Whether it stacks its experts' matrices outside transformers' experts interface, as Llama 4 does."""
    stacked = (name.rpartition(".")[0] for name, weight in model.named_parameters() if weight.ndim == 3)
    return any(name.endswith("experts") and not is_experts(model.get_submodule(name)) for name in stacked)


def _rope_scaling(config: Mapping[str, Any]) -> RopeScaling | None:
    found = set()
    for rope in rope_sets(config):
        if rope.get("rope_type") == "longrope":
            found.add(RopeScaling("longrope", rope["original_max_position_embeddings"]))
        elif "dynamic" in rope.get("rope_type", ""):
            found.add(RopeScaling("dynamic", config["max_position_embeddings"]))
    if len(found) > 1:
        raise UnsupportedError("its layers differ in how their RoPE follows the length, which is not supported")
    return next(iter(found), None)


def _vision(model: Any) -> Vision | None:
    if not (family := VISION_FAMILIES.get(model.config.model_type)):
        return None
    decoder = next(name for name, module in model.named_modules() if module is model.get_decoder())
    return Vision(decoder, model.config.mm_tokens_per_image if family.bidirectional else 0)


def _packable(skeleton: Skeleton, vision: Vision | None) -> Iterator[tuple[str, Any]]:
    for name, module in skeleton.model.named_modules():
        if vision and vision.in_tower(name):  # which the trace has not run
            if type(module) is torch.nn.Linear:
                yield name, module
        elif is_experts(module) or (isinstance(module, MATRIX_MODULES) and name not in skeleton.used_directly):
            yield name, module
