"""The classifiers that have been fitted, so that a task's examples are computed once."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from operator import attrgetter
from weakref import WeakValueDictionary

from cachetools import LRUCache

from bulkhead.gateway.labels.classifier import Classifier

_CACHE_BYTES = 256 << 20


class ClassifierCache:
    def __init__(self) -> None:
        self._fitted: LRUCache[Hashable, Classifier] = LRUCache(_CACHE_BYTES, attrgetter("size"))
        self._fitting: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()

    async def get(self, key: Hashable, fit: Callable[[], Awaitable[Classifier]]) -> Classifier:
        """Requests for one key wait for the first. If that fails or its client leaves, the next does the work."""
        async with self._fitting.setdefault(key, asyncio.Lock()):
            if (classifier := self._fitted.get(key)) is None:
                classifier = await fit()
                if classifier.size <= _CACHE_BYTES:
                    self._fitted[key] = classifier
            return classifier
