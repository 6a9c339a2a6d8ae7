"""The tiers of error. Those that are the request's own fault come from `bulkhead_render`."""

from typing import ClassVar

from bulkhead_render.errors import GuideError, RenderError, RequestError, TemplateError

__all__ = [
    "BusyError",
    "ConfigError",
    "Failure",
    "GuideError",
    "InternalError",
    "RenderError",
    "RequestError",
    "ServerError",
    "StoppedError",
    "TemplateError",
    "first_line",
]

LOAD_ERROR_PREFIX = "Bulkhead cannot start: "
"""Marks a ConfigError in Triton's log."""


class ConfigError(Exception):
    """The operator's settings or model cannot be served. The message is one line."""


class ServerError(Exception):
    """A request failed through no fault of its own. `str(error)` is the prefix and then `reason`."""

    prefix: ClassVar[str]

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return self.prefix + self.reason


class BusyError(ServerError):
    """A queue is full; the same request may succeed later."""

    prefix = "Server busy: "


class InternalError(ServerError):
    """A step failed for this request, also when it ran alone."""

    prefix = "Internal error: "


class StoppedError(ServerError):
    """The engine is dead or shutting down."""

    prefix = "Engine stopped: "


Failure = RenderError | ServerError


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
