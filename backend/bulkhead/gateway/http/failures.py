"""Errors as HTTP: the status of each tier, and each API's own body."""

from collections.abc import Mapping
from typing import Any

from starlette.responses import JSONResponse

from bulkhead.errors import TIERS, ContextLengthError, Failure

Json = dict[str, Any]

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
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
        tier = TIERS[failure.prefix]
        ending = f" (request id {request_id!r})"
        code = "context_length_exceeded" if isinstance(failure, ContextLengthError) else tier.openai_code
        return cls(tier.http_status, code, str(failure).removesuffix(ending) + ending)

    def for_openai(self) -> Json:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": str(self), "type": kind, "param": None, "code": self.code}}

    def for_anthropic(self, request_id: str | None) -> Json:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        error: Json = {"type": kind, "message": str(self)} | ({"details": self.details} if self.details else {})
        return {"type": "error", "error": error, "request_id": request_id}

    def response(self, path: str, headers: Mapping[str, str] | None = None) -> JSONResponse:
        return JSONResponse(self.for_anthropic(None) if is_anthropic(path) else self.for_openai(), self.status, headers)


def is_anthropic(path: str) -> bool:
    return path.startswith("/v1/messages")
