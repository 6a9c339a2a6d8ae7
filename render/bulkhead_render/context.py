"""How many tokens a model's config allows."""

from collections.abc import Mapping
from typing import Any

_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions")


def context_length(config: Mapping[str, Any]) -> int | None:
    """YaRN and dynamic RoPE raise it by their factor, as their model cards promise."""
    stated = next((config[key] for key in _LENGTH_KEYS if config.get(key)), None)
    if stated is None:
        return None
    scaled = [stated]
    for rope in rope_sets(config):
        kind = rope.get("rope_type", rope.get("type"))
        if kind == "yarn":
            scaled.append((rope.get("original_max_position_embeddings") or stated) * (rope.get("factor") or 1))
        elif kind == "dynamic":
            scaled.append(stated * (rope.get("factor") or 1))
    return int(max(scaled))


def rope_sets(config: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Some models have a set of RoPE parameters for each kind of layer."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    return [each for each in rope.values() if isinstance(each, Mapping)] or [rope]
