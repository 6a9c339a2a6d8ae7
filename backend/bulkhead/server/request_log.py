"""The line in Triton's output for each request that reached the engine, for the setting `log_requests`."""

from concurrent.futures import ThreadPoolExecutor

from bulkhead.errors import TIERS
from bulkhead.fairness.tenant import Tenant
from bulkhead.protocol.request import Update
from bulkhead.protocol.timing import TOKEN_COUNTS, log_fields
from bulkhead.server.open_request import OpenRequest
from bulkhead_render.inputs import shown

_WRITER = ThreadPoolExecutor(1, "request-log")
"""The engine's thread must never wait for a full pipe."""


class RequestLog:
    def __init__(self, request: OpenRequest, tenant: Tenant, prompt_tokens: int) -> None:
        self._names = [f"id={shown(request.id)}", f"tenant={shown(tenant.key)}", f"user={tenant.user[:8] or '-'}"]
        self._timeline = request.timeline
        self._prompt_tokens = prompt_tokens
        self._cached_tokens = self._output_tokens = 0
        self._written = False

    def note(self, update: Update) -> None:
        self._cached_tokens = max(self._cached_tokens, update.cached_tokens)
        self._output_tokens += sum(output.generated for output in update.outputs)
        if update.final and not self._written:
            self._written = True
            outcome = "cancelled" if update.cancelled else "ok"
            if update.error:
                outcome = TIERS[update.error.prefix].label
            counts = (self._prompt_tokens, self._cached_tokens, self._output_tokens)
            fields = log_fields(dict(zip(TOKEN_COUNTS, counts, strict=True)), self._timeline.seconds())
            line = " ".join(["Request", *self._names, f"outcome={outcome}", *fields])
            _WRITER.submit(print, line + "\n", end="", flush=True)
