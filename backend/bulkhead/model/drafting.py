"""What the settings name to draft for a model: a smaller model, an EAGLE-3 head or the model's own MTP layer."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pydantic import ValidationError

from bulkhead.config.settings import Settings, read_json_object
from bulkhead.errors import ConfigError
from bulkhead.model import checkpoint
from bulkhead.model.architecture import FINAL_HIDDEN, Architecture
from bulkhead.model.heads import eagle, mtp
from bulkhead.model.inspection.support import load_architecture, reason_for, trace_architecture
from bulkhead.model.inspection.trace import UnsupportedError
from bulkhead.model.quantisation.formats import Slices
from bulkhead_render.hub import model_folder

_OVERHEAD_WEIGHTS = 40e6
"""The Python around a pass takes about as long as reading this many weights on a CPU."""
_MOST_GUESS_COST = 1 / 3
"""So that any drafter goes on after a guess of which it is sure."""


class DraftSource(NamedTuple):
    architecture: Architecture
    taps: tuple[int, ...] = ()
    """The model's hidden states that it reads."""


def find_draft_source(settings: Settings, target: Architecture) -> DraftSource | None:
    """It reads no weights."""
    name = settings.draft_model or settings.model
    try:
        if settings.draft_method == "mtp":
            source = _mtp(settings, target)
        elif not settings.draft_model:
            return None
        elif "speculators_model_type" in (config := _config_of(name)):
            source = _eagle(settings, config, target)
        elif settings.draft_method == "eagle3":
            raise UnsupportedError("it is not an EAGLE-3 head in the format of the speculators package")
        else:
            source = _smaller_model(name, target)
        if source.architecture.recurrent_modules:
            raise UnsupportedError("it has recurrent layers, which only the model itself may have")
    except ConfigError:
        raise
    except Exception as error:  # a head's trace runs transformers' code
        raise ConfigError(f"cannot draft with {name!r}: {reason_for(error)}") from error
    return source


def guess_cost(draft: Architecture, target: Architecture) -> float:
    ours, theirs = (each.active_weights + each.vocabulary * each.hidden_size for each in (draft, target))
    return min(_MOST_GUESS_COST, (ours + _OVERHEAD_WEIGHTS) / theirs)


def guessed_tokens(name: str, count: int, vocabulary: int) -> tuple[int, ...]:
    """For `Capacity.token_ids`, from the checkpoint of a head that can guess `count` tokens."""
    if count == vocabulary:
        return ()
    with ExitStack() as files:
        offsets = (checkpoint.open_tensors(model_folder(name, weights=True), files) or {}).get("d2t")
        if offsets is not None and offsets.get_shape() == [count]:
            tokens = (offsets[...].long() + torch.arange(count)).tolist()
            if 0 <= min(tokens) <= max(tokens) < vocabulary:
                return tuple(tokens)
    raise ConfigError(f"cannot draft with {name!r}: it needs a d2t that maps its {count} tokens to the model's")


def _config_of(name: str) -> dict[str, Any]:
    try:
        return read_json_object(Path(model_folder(name), "config.json"))
    except OSError as error:
        raise ConfigError(f"cannot load the draft model {name!r}: {error}") from error


def _smaller_model(name: str, target: Architecture) -> DraftSource:
    architecture = load_architecture(name)
    if architecture.vocabulary != target.vocabulary:
        raise UnsupportedError(
            f"it has {architecture.vocabulary} tokens, but the model has {target.vocabulary}; "
            "choose one with the same tokenizer"
        )
    return DraftSource(architecture)


def _eagle(settings: Settings, config: dict[str, Any], target: Architecture) -> DraftSource:
    if (kind := config["speculators_model_type"]) != "eagle3":
        raise UnsupportedError(f"it is a speculator of the type {kind!r}, and only eagle3 is supported")
    try:
        options = eagle.EagleConfig(**config)
    except ValidationError as error:
        problem = error.errors()[0]
        raise UnsupportedError(f"{problem['loc'][0]} in its config.json: {problem['msg']}") from None
    layers = options.layer_config()
    if (layers.hidden_size, layers.vocab_size) != (target.hidden_size, target.vocabulary):
        raise UnsupportedError(
            f"it was made for a model of width {layers.hidden_size} with {layers.vocab_size} tokens, "
            f"but {settings.model!r} has {target.hidden_size} and {target.vocabulary}"
        )
    taps = options.taps(len(target.layers))
    layers.max_position_embeddings = max(layers.max_position_embeddings, target.context)
    layers.dtype = target.config.dtype

    def tensors(own: Slices, files: ExitStack) -> Slices:
        stored = checkpoint.open_tensors(model_folder(settings.model, settings.revision, weights=True), files)
        shared = _vocabulary_tensors(checkpoint.decoder_names(stored or {}))
        if target.config.tie_word_embeddings and "model.embed_tokens.weight" in shared:
            shared.setdefault("lm_head.weight", shared["model.embed_tokens.weight"])
        return eagle.eagle_tensors(own, shared)

    own_tap = FINAL_HIDDEN if options.norm_output else layers.num_hidden_layers
    architecture = trace_architecture(eagle.eagle_class(options), layers, None)
    return DraftSource(replace(architecture, taps=(own_tap,), head_tensors=tensors), taps)


def _mtp(settings: Settings, target: Architecture) -> DraftSource:
    def tensors(stored: Slices, _: ExitStack) -> Slices:
        stored = checkpoint.decoder_names(stored)
        try:
            return mtp.mtp_tensors(stored, _vocabulary_tensors(stored), len(target.layers))
        except UnsupportedError as error:
            raise ConfigError(f"cannot draft with {settings.model!r}: {error}") from None

    config = mtp.mtp_config(target.config)
    architecture = trace_architecture(mtp.mtp_class(config), config, target.quantisation)
    architecture = replace(architecture, taps=(FINAL_HIDDEN,), head_tensors=tensors)
    return DraftSource(architecture, (FINAL_HIDDEN,))


def _vocabulary_tensors(stored: Slices) -> Slices:
    return {key: tensor for key, tensor in stored.items() if key.startswith(("model.embed_tokens.", "lm_head."))}
