"""What the `llm` model runs behind its tensors: a language model or an embedding model."""

from typing import Any, Protocol

from bulkhead.fairness.executor import Lane
from bulkhead.server.open_request import OpenRequest
from bulkhead.server.tensors import RequestInputs
from bulkhead_render import ChatRequest


class Service(Protocol):
    @property
    def stop_reason(self) -> str | None: ...

    def lane(self, inputs: RequestInputs, chat: ChatRequest | None) -> Lane | None:
        """The threads on which `submit` belongs, if it may take long."""

    def submit(self, inputs: RequestInputs, chat: ChatRequest | None, request: OpenRequest) -> None:
        """On an intake thread. Whatever it raises ends that request."""

    def status(self) -> dict[str, Any]:
        """Its part of the answer to a probe."""

    def tidy(self) -> None:
        """Called a few times a second."""

    def stop(self) -> None: ...

    def close(self, drain_seconds: float) -> None:
        """Let open requests finish for that long, and fail those that remain."""
