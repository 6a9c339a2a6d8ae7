"""The model types whose images are served. Each is tested against transformers; any other gets only text."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class VisionFamily:
    processor: str
    """The class in transformers."""
    tower_inputs: tuple[str, ...]
    """The processor's outputs that `get_image_features` takes."""
    low_detail: dict[str, Any] = field(default_factory=dict)
    """Processor options that keep a small picture from being enlarged."""
    bidirectional: bool = False
    """Whether the tokens of an image see each other."""


_IDEFICS = VisionFamily(
    "Idefics3Processor",  # SmolVLM2's own writes the same, and needs a package for the timestamps of videos
    ("pixel_values", "pixel_attention_mask"),
    low_detail={"do_resize": False, "do_image_splitting": False},
)
_QWEN_INPUTS = ("pixel_values", "image_grid_thw")

VISION_FAMILIES = {
    "idefics3": _IDEFICS,
    "smolvlm": _IDEFICS,
    "qwen2_vl": VisionFamily("Qwen2VLProcessor", _QWEN_INPUTS),
    "qwen2_5_vl": VisionFamily("Qwen2_5_VLProcessor", _QWEN_INPUTS),
    **dict.fromkeys(
        ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), VisionFamily("Qwen3VLProcessor", _QWEN_INPUTS)
    ),
    "gemma3": VisionFamily("Gemma3Processor", ("pixel_values",), bidirectional=True),
}
