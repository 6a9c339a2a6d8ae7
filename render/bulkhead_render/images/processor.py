"""transformers' own processor of a vision-language model, on Pillow and NumPy alone."""

from collections.abc import Hashable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from bulkhead_render.families.vision import VISION_FAMILIES

_SIZES_ONLY = {"do_rescale": False, "do_normalize": False, "do_pad": False, "resample": Image.Resampling.NEAREST}


class Layout(NamedTuple):
    """What an image of some size becomes in a prompt."""

    text: str
    tokens: int
    """How many of that text's tokens stand for the tower's output."""
    grid: tuple[int, ...]
    """Its patches in time, height and width, for a model whose positions follow them."""


class ImageProcessor:
    def __init__(self, folder: str, model_type: str, options: Mapping[str, Any]) -> None:
        import transformers
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        self._family = VISION_FAMILIES[model_type]

        class ImagesOnly(getattr(transformers, self._family.processor)):  # type: ignore[misc]
            """A processor of videos would need torchvision."""

            @classmethod
            def get_attributes(cls) -> list[str]:
                return ["image_processor", "tokenizer"]

        pixels = AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False, **options)
        if unknown := sorted(options.keys() - pixels.valid_kwargs.__annotations__.keys()):
            raise ValueError(f"mm_processor_kwargs has {unknown[0]!r}, which {type(pixels).__name__} does not take")
        self._processor = ImagesOnly.from_pretrained(folder, image_processor=pixels, trust_remote_code=False)
        self._row_token = getattr(self._processor.tokenizer, "image_token", self._processor.image_token)
        self.placeholder: str = self._processor.image_token
        """What the chat template writes for an image."""
        self.layout = lru_cache(256)(self._layout)

    def tower_inputs(self, image: Image.Image, low_detail: bool) -> dict[str, np.ndarray]:
        output = self._run(image, low_detail, return_tensors="np")
        return {name: np.asarray(output[name]) for name in self._family.tower_inputs if name in output}

    def _layout(self, size: tuple[int, int], low_detail: bool, scope: Hashable = None) -> Layout:
        """The processors tell what text a size gets only by running on an image. `scope` only divides the cache."""
        output = self._run(Image.new("RGB", size), low_detail, return_text_replacement_offsets=True, **_SIZES_ONLY)
        text = output["text_replacement_offsets"][0][0]["replacement"]
        return Layout(text, text.count(self._row_token), tuple(map(int, output.get("image_grid_thw", [()])[0])))

    def _run(self, image: Image.Image, low_detail: bool, **options: Any) -> Any:
        options |= self._family.low_detail if low_detail else {}
        return self._processor(images=[image], text=[self.placeholder], **options)
