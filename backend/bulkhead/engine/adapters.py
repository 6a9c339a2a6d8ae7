"""The adapters that are in memory. Each is loaded when a request first names it, on that request's thread."""

import threading
from collections.abc import Callable, Mapping
from weakref import WeakValueDictionary

from cachetools import TTLCache

from bulkhead.errors import RequestError
from bulkhead.protocol.request import Adapter
from bulkhead_render.inputs import shown

IDLE_SECONDS = 600


class AdapterStore:
    def __init__(self, folders: Mapping[str, str], most_idle: int, load: Callable[[str, str], Adapter]) -> None:
        """`folders` are by name, and `load` takes both."""
        self.most_idle = most_idle
        self._folders = folders
        self._load = load
        self._alive: WeakValueDictionary[str, Adapter] = WeakValueDictionary()
        self._recent: TTLCache[str, Adapter] = TTLCache(most_idle, IDLE_SECONDS)
        """It keeps those alive that no request holds."""
        self._lock = threading.Lock()
        self._loading = {name: threading.Lock() for name in folders}

    @property
    def loaded(self) -> int:
        return len(self._alive)

    def must_load(self, name: str) -> bool:
        return name in self._folders and name not in self._alive

    def get(self, name: str) -> Adapter:
        if name not in self._folders:  # in the words of Triton's vLLM backend
            raise RequestError(f"LoRA {shown(name)} is not supported, we currently support {shown([*self._folders])}")
        with self._loading[name]:
            adapter = self._alive[name] = self._alive.get(name) or self._load(name, self._folders[name])
        with self._lock:
            self._recent[name] = adapter
        return adapter

    def evict_idle(self) -> None:
        with self._lock:
            self._recent.expire()
