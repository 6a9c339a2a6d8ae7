"""Gives transformers' decoder the images of a flat batch: their features, and positions that follow their layout."""

from typing import Any

import numpy as np
import torch

from bulkhead.model.batch import Batch, ImageFeatures, Ints


class ImageInputs:
    def __init__(self, decoder: Any) -> None:
        self._rows: list[tuple[slice, ImageFeatures]] = []
        self.hook = decoder.register_forward_pre_hook(self._insert, with_kwargs=True)

    def begin(self, batch: Batch) -> None:
        self._rows = [(place, image.features) for place, image in batch.image_rows()]

    def _insert(self, _: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if not self._rows:
            return args, kwargs
        embeddings = kwargs["inputs_embeds"]
        is_image = torch.zeros_like(embeddings[..., 0], dtype=torch.bool)
        for place, features in self._rows:
            embeddings[0, place], is_image[0, place] = features[:, 0], True
        if deeper := torch.cat([features[:, 1:] for _, features in self._rows]).unbind(1):
            kwargs |= {"visual_pos_masks": is_image, "deepstack_visual_embeds": list(deeper)}
        return args, kwargs


def rope_positions(batch: Batch) -> Ints:
    """[axes, tokens], or only [tokens] where all axes agree, as they do outside images."""
    prompts = [batch.context(index).prompt_positions for index in range(len(batch.starts) - 1)]
    axes = next((len(prompt) for prompt in prompts if prompt is not None), 0)
    if not axes:
        return batch.positions
    spans = zip(batch.places(), prompts, strict=True)
    laid_out = np.concatenate([_positions(batch.positions[place], prompt, axes) for place, prompt in spans], axis=1)
    return laid_out[0] if (laid_out == laid_out[0]).all() else laid_out


def _positions(plain: Ints, prompt: Ints | None, axes: int) -> Ints:
    if prompt is None:
        return np.tile(plain, (axes, 1))
    known = prompt[:, plain[0] : plain[-1] + 1]
    later = plain[known.shape[1] :] + (prompt[0, -1] + 1 - prompt.shape[1])  # a prompt ends in text
    return np.concatenate([known, np.tile(later, (axes, 1))], axis=1)
