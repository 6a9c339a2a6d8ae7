"""Checks a request's images, and finds their tokens in its prompt."""

import hashlib
import threading
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np
from cachetools import LRUCache

from bulkhead_render.checkpoint import Vision
from bulkhead_render.errors import ImageError
from bulkhead_render.images import decoding
from bulkhead_render.images.processor import ImageProcessor, Layout
from bulkhead_render.images.sources import read_files
from bulkhead_render.options import RenderOptions
from bulkhead_render.prompt import PromptImage
from bulkhead_render.request.images import ImageSource

MAX_IMAGES = 32
MAX_REQUEST_PIXELS = 1 << 28


class ImageReader:
    """Safe to call from several threads."""

    def __init__(self, vision: Vision, options: RenderOptions) -> None:
        self._vision = vision
        self._options = options
        self._lock = threading.Lock()
        self._processor: ImageProcessor | None = None
        self._layouts: LRUCache[tuple[Hashable, bytes], Layout] = LRUCache(1024)

    @property
    def processor(self) -> ImageProcessor:
        """Loaded when it is first needed, since transformers brings in torch where that is installed."""
        vision = self._vision
        with self._lock:
            if not self._processor:
                options = self._options.mm_processor_kwargs
                self._processor = ImageProcessor(vision.folder, vision.model_type, options)
            return self._processor

    def read(self, sources: Sequence[ImageSource], scope: Hashable = None) -> list[PromptImage]:
        """They have no places in a prompt yet."""
        return [self._image(*file, scope) for file in _files(sources, self._options.allowed_media_domains)]

    def placed(self, images: Sequence[PromptImage], token_ids: Sequence[int]) -> tuple[PromptImage, ...]:
        """`images` are in the order of the prompt."""
        rows = np.flatnonzero(np.array(token_ids) == self._vision.image_token_id).tolist()
        if len(rows) != (expected := sum(image.tokens for image in images)):
            raise ImageError(f"the prompt has {len(rows)} image tokens, but its images fill {expected}")
        placed = []
        for image in images:
            own, rows = rows[: image.tokens], rows[image.tokens :]
            groups = [list(group) for _, group in groupby(enumerate(own), key=lambda pair: pair[1] - pair[0])]
            placed.append(replace(image, runs=tuple(range(group[0][1], group[-1][1] + 1) for group in groups)))
        return tuple(placed)

    def tower_inputs(self, image: PromptImage) -> dict[str, np.ndarray]:
        """Decoded again: they are many times the file's size, so a request that waits holds only the file."""
        processor = self.processor
        with decoding.memory_slot(decoding.measure(image.data, image.position)):
            pixels = decoding.decode(image.data, image.position, image.low_detail)
            return processor.tower_inputs(pixels, image.low_detail)

    def _image(self, source: ImageSource, data: bytes, size: decoding.Measure, scope: Hashable) -> PromptImage:
        digest = hashlib.sha256(data + bytes([source.low_detail])).digest()
        with self._lock:
            layout = self._layouts.get((scope, digest))
        if not layout:
            with decoding.memory_slot(size):
                layout = self._layout(source, data, scope)
            with self._lock:
                self._layouts[scope, digest] = layout
        return PromptImage(source.position, data, source.low_detail, digest, layout.text, layout.tokens, layout.grid)

    def _layout(self, source: ImageSource, data: bytes, scope: Hashable) -> Layout:
        size = decoding.decode(data, source.position, source.low_detail).size
        processor = self.processor
        try:
            return processor.layout(size, source.low_detail, scope)
        except ValueError as error:
            shape = f"{size[0]} by {size[1]} pixels"
            raise ImageError(f"{source.position} has {shape}, which this model cannot take: {error}") from None


def are_large(sources: Sequence[ImageSource]) -> bool:
    """Whether decoding these images, none of which is a URL, is more work than a screenshot's."""
    try:
        return sum(size.work for _, _, size in _files(sources, ())) > decoding.LARGE_PIXELS
    except ImageError:
        return False  # reading them will be refused just as quickly


def _files(sources: Sequence[ImageSource], hosts: Collection[str]) -> list[tuple[ImageSource, bytes, decoding.Measure]]:
    if len(sources) > MAX_IMAGES:
        raise ImageError(f"the request has {len(sources)} images; the limit is {MAX_IMAGES}")
    files, pixels = [], 0
    for source, data in zip(sources, read_files(sources, hosts), strict=True):
        size = decoding.measure(data, source.position)
        if (pixels := pixels + size.pixels) > MAX_REQUEST_PIXELS:
            raise ImageError(f"{source.position} takes the request's images past {MAX_REQUEST_PIXELS:,} pixels")
        files.append((source, data, size))
    return files
