"""Caches of results that follow from a client's guide. They are emptied before another scope's guide is read."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

_caches: list[Any] = []


def memoised(size: int) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        _caches.append(cached := lru_cache(size)(function))
        return cast(F, cached)

    return decorate


def forget_all() -> None:
    for cached in _caches:
        cached.cache_clear()
