"""Which images are in the vision tower, and the cache of its output. Only the engine's thread calls it."""

import contextlib
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from cachetools import LRUCache

from bulkhead.engine.encoding import Encoding
from bulkhead.engine.sequence import Sequence
from bulkhead.fairness.tenant import Tenant
from bulkhead.model.batch import ImageFeatures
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

    @property
    def cached_bytes(self) -> int:
        return int(self._cache.currsize)

    def supply(self, sequence: Sequence) -> None:
        """Give a running sequence the features that are there, and begin on the first image that lacks them."""
        needed = [image for image in sequence.prompt.images if image.runs[-1].stop > sequence.computed]
        held, sequence.features = sequence.features, {}
        for image in needed:
            key, encoding = _key(sequence, image.digest), sequence.encoding
            features = held.get(image.digest, self._cache.get(key))
            if features is None:
                if not encoding or encoding.digest != image.digest:
                    encoding = sequence.encoding = self._find_or_begin(key, image, sequence.tenant)
                if not encoding or (features := encoding.features) is None:
                    return
            sequence.features[image.digest] = held[image.digest] = features
        sequence.encoding = None

    def advance(self, sequence: Sequence, tokens: int) -> BaseException | None:
        """Work on the image that it waits for. Returns what the tower raised."""
        if not (encoding := sequence.encoding):
            return None
        encoding.advance(tokens)
        key = _key(sequence, encoding.digest)
        if encoding.has_ended and key in self._underway and self._underway[key].encoding is encoding:
            del self._underway[key]
            if encoding.features is not None:
                self.encoded += 1
                with contextlib.suppress(ValueError):  # larger than the whole cache
                    self._cache[key] = encoding.features
        return encoding.error

    def keep_for(self, running: Iterable[Sequence]) -> None:
        """Abandon the images that none of them waits for. One that is still being decoded keeps its place till then."""
        if not self._underway:
            return
        wanted = {sequence.encoding for sequence in running}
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


def _key(sequence: Sequence, digest: bytes) -> _Key:
    return sequence.prompt.salt, sequence.prompt.user, digest
