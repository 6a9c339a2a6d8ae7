"""Which images are in the vision tower, and the cache of its output. Only the engine's thread calls it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from cachetools import LRUCache

from bulkhead.engine.encoding import Encoding
from bulkhead.engine.sequence import Sequence
from bulkhead.fairness.tenant import Tenant
from bulkhead.model.batch import ImageFeatures, ImageRows
from bulkhead.model.runner import Tower
from bulkhead_render import PromptImage

MAX_ENCODINGS = 8
"""Each holds a thread, the image's pixels and the tower's activations."""
_ENCODINGS_OF_A_KEY, _ENCODINGS_OF_A_USER = 6, 2

_Key = tuple[bytes, str, bytes]
"""The prompt's salt and user, and the image's digest."""


class _Underway(NamedTuple):
    encoding: Encoding
    tenant: Tenant
    tokens: int


class MissingImage(NamedTuple):
    start: int
    """The position of its first token."""
    awaits_tower: bool
    """Whether it has been decoded, so that the tower can work on it."""


@dataclass
class _SequenceImages:
    features: dict[bytes, ImageFeatures] = field(default_factory=dict)
    """By digest: those of its next images, which the cache may meanwhile drop."""
    encoding: Encoding | None = None
    """Of the image that it waits for."""


class ImageEncoder:
    def __init__(
        self, tower: Tower, prepare: Callable[[PromptImage], Any], cache_bytes: int, wake: Callable[[], None]
    ) -> None:
        """`prepare` makes the tower's inputs, and `wake` is called once it has. Both run on other threads."""
        self.tower = tower
        self.encoded = 0
        self._prepare = prepare
        self._wake = wake
        self._cache: LRUCache[_Key, ImageFeatures] = LRUCache(cache_bytes, getsizeof=lambda features: features.nbytes)
        self._underway: dict[_Key, _Underway] = {}
        self._running: dict[Sequence, _SequenceImages] = {}

    @property
    def cached_bytes(self) -> int:
        return int(self._cache.currsize)

    def first_missing(self, sequence: Sequence, position: int) -> MissingImage | None:
        """Hold the features of its images after `position`, up to the first that has none, and begin on that one."""
        held = self._running.setdefault(sequence, _SequenceImages())
        known, held.features = held.features, {}
        for image in sequence.prompt.images:
            if image.runs[-1].stop <= position:
                continue
            key = _key(sequence, image.digest)
            features = known.get(image.digest, self._cache.get(key))
            if features is None:
                if not held.encoding or held.encoding.digest != image.digest:
                    held.encoding = self._find_or_begin(key, image, sequence.tenant)
                if not held.encoding or (features := held.encoding.features) is None:
                    return MissingImage(image.runs[0].start, bool(held.encoding and held.encoding.is_prepared))
            held.features[image.digest] = known[image.digest] = features
        held.encoding = None
        return None

    def rows(self, sequence: Sequence, start: int, end: int, bidirectional: bool) -> list[ImageRows]:
        """The parts of its images that lie between two positions."""
        rows = []
        for image in sequence.prompt.images:
            before = 0
            for run in image.runs:
                if (first := max(run.start, start)) < (stop := min(run.stop, end)):
                    features = self._running[sequence].features[image.digest]
                    part = features[before + first - run.start : before + stop - run.start]
                    rows.append(ImageRows(first - start, part, bidirectional))
                before += len(run)
        return rows

    def advance(self, sequence: Sequence, tokens: int) -> BaseException | None:
        """Work on the image that it waits for. Returns what the tower raised."""
        if sequence not in self._running or not (encoding := self._running[sequence].encoding):
            return None
        encoding.advance(tokens)
        key = _key(sequence, encoding.digest)
        if encoding.has_ended and key in self._underway and self._underway[key].encoding is encoding:
            del self._underway[key]
            if encoding.features is not None:
                self.encoded += 1
                if encoding.features.nbytes <= self._cache.maxsize:
                    self._cache[key] = encoding.features
        return encoding.error

    def release(self, sequence: Sequence) -> None:
        self._running.pop(sequence, None)

    def abandon_unwanted(self) -> None:
        """An encoding that no running sequence waits for. One that is still decoding cannot be interrupted."""
        if not self._underway:
            return
        wanted = {held.encoding for held in self._running.values()}
        for key, (encoding, *_) in list(self._underway.items()):
            if encoding.is_prepared and encoding not in wanted:
                self._underway.pop(key).encoding.abandon()

    def _find_or_begin(self, key: _Key, image: PromptImage, tenant: Tenant) -> Encoding | None:
        if key not in self._underway:
            if not self._has_place(image, tenant):
                return None
            encoding = Encoding(image.digest, partial(self._prepare, image), self.tower, self._wake)
            self._underway[key] = _Underway(encoding, tenant, image.tokens)
        return self._underway[key].encoding

    def _has_place(self, image: PromptImage, tenant: Tenant) -> bool:
        """A key leaves as many places free as it takes, whatever users it names. Far larger images do not count."""
        of_key = [each for each in self._underway.values() if each.tenant.key == tenant.key]
        rivals = [each for each in of_key if each.tokens < 2 * image.tokens]
        if len(of_key) >= _ENCODINGS_OF_A_KEY or sum(each.tenant == tenant for each in rivals) >= _ENCODINGS_OF_A_USER:
            return False
        return len(rivals) < MAX_ENCODINGS - len(self._underway)


def to_end_of_image_run(sequence: Sequence, position: int) -> int:
    """`position`, or a later one, so that a span does not end among image tokens that attend to each other."""
    runs = (run for image in sequence.prompt.images for run in image.runs)
    return next((run.stop for run in runs if run.start < position < run.stop), position)


def _key(sequence: Sequence, digest: bytes) -> _Key:
    return sequence.prompt.salt, sequence.prompt.user, digest
