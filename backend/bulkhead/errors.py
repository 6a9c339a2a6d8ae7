"""The tiers of error. Those that are the request's own fault come from `bulkhead_render`."""

import re
from typing import ClassVar, NamedTuple

from bulkhead_render.errors import ContextLengthError, GuideError, RenderError, RequestError, TemplateError

__all__ = [
    "BusyError",
    "ConfigError",
    "ContextLengthError",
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
LOAD_PROGRESS_PREFIX = "Loading the weights: "
RANKS_PREFIX = "Ranks of other machines: "
"""These two mark the lines of Triton's log that the launcher shows at once."""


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


class Tier(NamedTuple):
    error: type[Failure]
    label: str
    """In Triton's metrics."""
    triton_code: str
    http_status: int
    openai_code: str


TIERS = {
    tier.error.prefix: tier
    for tier in (
        Tier(RequestError, "request", "INVALID_ARG", 400, "invalid_request"),
        Tier(TemplateError, "template", "INVALID_ARG", 400, "chat_template_error"),
        Tier(GuideError, "guide", "INVALID_ARG", 400, "guided_decoding_error"),
        Tier(BusyError, "overload", "UNAVAILABLE", 503, "server_busy"),
        Tier(InternalError, "step", "INTERNAL", 500, "internal_error"),
        Tier(StoppedError, "fatal", "UNAVAILABLE", 503, "engine_stopped"),
    )
}
"""By the prefix of their messages."""
_PREFIX = re.compile("|".join(TIERS))


def parse_failure(message: str) -> Failure | None:
    """A gRPC stream drops an error's code, so the tier is read from its prefix. None for Triton's own errors.

    Only the first prefix counts: an ensemble may put words in front, and the rest may quote the request.
    """
    if not (found := _PREFIX.search(message)):
        return None
    kind, reason = TIERS[found[0]].error, message[found.end() :]
    too_long = kind is RequestError and reason.startswith(ContextLengthError.topic)
    return ContextLengthError(reason) if too_long else kind(reason)


def too_many_sequences(sequences: int, limit: int) -> RequestError:
    return RequestError(
        f"the request asks for {sequences} sequences (n for each prompt), but this server holds at most {limit} "
        "(max_num_seqs and max_queued_seqs); split it"
    )


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
