"""Errors as HTTP: the status of each tier, and each API's own body."""

import re
from typing import Any

from bulkhead.errors import (
    BusyError,
    Failure,
    GuideError,
    InternalError,
    RequestError,
    StoppedError,
    TemplateError,
)

Json = dict[str, Any]

_TIERS: dict[str, tuple[type[Failure], int, str]] = {
    tier.prefix: (tier, status, code)
    for tier, status, code in (
        (RequestError, 400, "invalid_request"),
        (TemplateError, 400, "chat_template_error"),
        (GuideError, 400, "guided_decoding_error"),
        (InternalError, 500, "internal_error"),
        (BusyError, 503, "server_busy"),
        (StoppedError, 503, "engine_stopped"),
    )
}
_PREFIX = re.compile("|".join(_TIERS))
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


class HttpError(Exception):
    """What a client is told. Only `code` is logged, since a message may quote the request."""

    def __init__(self, status: int, code: str, message: str, details: Json | None = None) -> None:
        super().__init__(message)
        self.details = details
        self.status = status
        self.code = code

    @classmethod
    def of(cls, failure: Failure, request_id: str) -> "HttpError":
        _, status, code = _TIERS[failure.prefix]
        ending = f" (request id {request_id!r})"
        return cls(status, code, str(failure).removesuffix(ending) + ending)

    def for_openai(self) -> Json:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": str(self), "type": kind, "param": None, "code": self.code}}

    def for_anthropic(self, request_id: str | None) -> Json:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        error: Json = {"type": kind, "message": str(self)} | ({"details": self.details} if self.details else {})
        return {"type": "error", "error": error, "request_id": request_id}


def worker_failure(message: str) -> Failure | None:
    """A gRPC stream drops an error's code, so the tier is read from its prefix. None for Triton's own errors.

    Only the first prefix counts: an ensemble may put words in front, and the rest may quote the request.
    """
    found = _PREFIX.search(message)
    return _TIERS[found[0]][0](message[found.end() :]) if found else None
