"""What the two kinds of classifier have in common."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from bulkhead.gateway.http.request import HttpRequest
from bulkhead.gateway.labels.task import Text
from bulkhead.gateway.routing.models import ChosenModel


@dataclass(frozen=True)
class Call:
    """The request that a classifier is working for. A classifier outlives it."""

    request: HttpRequest
    model: ChosenModel
    cache_salt: str | None
    priority: int
    in_thread: Callable[[Callable[[], Any]], Awaitable[Any]]


class Classifier(Protocol):
    is_calibrated: bool
    warnings: list[str]
    size: int
    """About how many bytes it holds."""

    async def classify(self, call: Call, texts: Sequence[Text]) -> np.ndarray:
        """[texts, labels]: the probabilities."""
