"""One HTTP request, and what is noted of it on its way."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from bulkhead.fairness.memory import MemoryBudget
from bulkhead.fairness.tenant import Tenant
from bulkhead.gateway.http.failures import HttpError
from bulkhead.protocol.timing import log_fields


@dataclass
class HttpRequest:
    id: str
    route: str
    path_parameters: dict[str, str]
    memory: MemoryBudget
    query: bytes = b""
    body: bytes = b""
    tenant: Tenant = field(default_factory=Tenant)
    """Its user is known once the body has been parsed."""
    _charged: tuple[Tenant, int] = (Tenant(), 0)
    error_events: Callable[[HttpError], bytes] | None = None
    """How its stream ends after an error, if not with the API's error body."""
    system_fingerprint: str = ""
    """Of the engine that answers it."""
    # For the log:
    started: float = field(default_factory=time.perf_counter)
    status: int = 499
    error: str = ""
    model: str = ""
    """Its main name, or the adapter's."""
    worker: str = ""
    placement: str = ""
    tokens: dict[str, int] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    """Before it went to a worker, and then in each of the worker's phases."""

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self.started

    @property
    def size(self) -> int:
        """In bytes: its body, and what else it makes us read and send."""
        return max(len(self.body), self._charged[1])

    def charge(self, extra_bytes: int) -> None:
        """Count its size and that much more against its tenant's memory. Raises BusyError."""
        size = self.size + extra_bytes
        self.release()
        self.memory.take(self.tenant, size)
        self._charged = self.tenant, size

    def release(self) -> None:
        self.memory.release(*self._charged)
        self._charged = self.tenant, 0

    def server_timing(self) -> bytes:
        phases = self.seconds | {"total": self.elapsed}
        return ", ".join(f"{name};dur={seconds * 1000:.1f}" for name, seconds in phases.items()).encode()

    def log_line(self) -> str:
        details = [
            self.tenant.key and f"key={self.tenant.key}",
            self.model and f"model={self.model}",
            self.error and f"error={self.error}",
            self.worker and f"worker={self.worker}",
            self.placement,
            self.tenant.user and f"user={self.tenant.user[:8]}",
            *log_fields(self.tokens, self.seconds),
        ]
        return " ".join([f"{self.id} {self.route} {self.status} {self.elapsed:.3f}s", *filter(None, details)])
