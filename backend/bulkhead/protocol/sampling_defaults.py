"""The sampling settings of requests that do not give their own: a checkpoint's, and the operator's over those."""

import logging
from collections.abc import Mapping
from typing import Any

from bulkhead.config.settings import Settings
from bulkhead.errors import ConfigError, RequestError
from bulkhead.protocol.sampling_params import SamplingParams
from bulkhead_render.inputs import as_bool, shown

log = logging.getLogger(__name__)

_SAME_NAMES = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
_NAMES = {name: name for name in _SAME_NAMES} | {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens"}
_NEUTRAL = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(
        ("no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff", "penalty_alpha", "top_h", "min_length"), 0
    ),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias", "stop_strings")),
}
"""transformers' other ways to choose tokens, and the value with which each does nothing."""


def sampling_defaults(settings: Settings, checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """`checkpoint` is its generation_config.json. The keys of the result are those of `SamplingParams`."""
    known = (*_NAMES, "do_sample")
    if unknown := [key for key in settings.override_generation_config if key not in known]:
        raise ConfigError(f"override_generation_config has the key {shown(unknown[0])}; it takes {', '.join(known)}")
    defaults = {}
    if settings.generation_config == "auto":
        defaults = _read(checkpoint, f"the generation_config.json of {settings.model!r}")
        if unused := [key for key, neutral in _NEUTRAL.items() if checkpoint.get(key) not in (None, neutral, [])]:
            log.warning("Of generation_config.json, these are not supported and not applied: %s", ", ".join(unused))
    defaults |= _read(settings.override_generation_config, "override_generation_config")
    if defaults or settings.generation_config == "auto":
        log.info("Sampling defaults: %s", ", ".join(f"{key} {value}" for key, value in defaults.items()) or "none")
    return defaults


def _read(config: Mapping[str, Any], source: str) -> dict[str, Any]:
    values = {ours: config[theirs] for theirs, ours in _NAMES.items() if config.get(theirs) is not None}
    try:
        if config.get("do_sample") is not None and not as_bool(config["do_sample"], "do_sample"):
            values["temperature"] = 0
        params = SamplingParams.parse(values)
    except RequestError as error:
        raise ConfigError(f"{source}: {error.reason}") from None
    return {key: getattr(params, key) for key in values}
