"""A reload where the old and the new instance cannot both hold their devices.

Triton ends the old instance only once the new one has started. So the new one starts without its model, holds the
requests that come, and loads when the old one's process has gone.
"""

import contextlib
import hashlib
import logging
import socket
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from bulkhead.errors import BusyError, ConfigError, StoppedError, first_line
from bulkhead.fairness.executor import Lane
from bulkhead.server.open_request import OpenRequest
from bulkhead.server.service import Service
from bulkhead.server.sockets import address_prefix
from bulkhead.server.tensors import RequestInputs
from bulkhead_render import ChatRequest

log = logging.getLogger(__name__)

_WAIT_SECONDS = 600
_POLL_SECONDS = 0.1
_MOST_HELD_REQUESTS, _MOST_HELD_BYTES = 1024, 256 << 20


class Tenure:
    """A name that one process at a time holds, until it ends: that of a Triton instance."""

    def __init__(self, args: Mapping[str, str]) -> None:
        instance = hashlib.sha256(repr((args["model_repository"], args["model_instance_name"])).encode())
        self._address = f"{address_prefix()}-tenure-{instance.hexdigest()[:16]}"
        self.begun = threading.Event()
        if not self._take():
            threading.Thread(target=self._await_turn, name="tenure", daemon=True).start()

    def _take(self) -> bool:
        with socket.socket(socket.AF_UNIX) as held, contextlib.suppress(OSError):
            held.bind(self._address)
            held.detach()  # only the end of the process frees it, with the GPU's memory
            self.begun.set()
        return self.begun.is_set()

    def _await_turn(self) -> None:
        while not self._take():
            time.sleep(_POLL_SECONDS)


class Successor:
    """The `Service` until `load` has given the real one."""

    def __init__(
        self, tenure: Tenure, load: Callable[[], Service], submit: Callable[[RequestInputs, OpenRequest], None]
    ) -> None:
        """`submit` gets the requests that were held."""
        self._load = load
        self._submit = submit
        self._service: Service | None = None
        self._stop_reason: str | None = None
        self._held: list[tuple[RequestInputs, OpenRequest]] = []
        self._lock = threading.Lock()
        log.info("The model loads once the instance that it replaces has ended; requests wait meanwhile")
        threading.Thread(target=self._take_over, args=[tenure], name="successor", daemon=True).start()

    @property
    def stop_reason(self) -> str | None:
        return self._service.stop_reason if self._service else self._stop_reason

    def lane(self, inputs: RequestInputs, chat: ChatRequest | None) -> Lane | None:
        return self._service.lane(inputs, chat) if self._service else None

    def submit(self, inputs: RequestInputs, chat: ChatRequest | None, request: OpenRequest) -> None:
        with self._lock:
            if not (service := self._service):
                self._hold(inputs, request)
                return
        service.submit(inputs, chat, request)

    def status(self) -> dict[str, Any]:
        if not self._service:
            raise BusyError("the model is being reloaded")
        return self._service.status()

    def tidy(self) -> None:
        if self._service:
            self._service.tidy()

    def stop(self) -> None:
        if service := self._give_up("the server is shutting down"):
            service.stop()

    def close(self, drain_seconds: float) -> None:
        if service := self._give_up("the server is shutting down"):
            service.close(drain_seconds)

    def _hold(self, inputs: RequestInputs, request: OpenRequest) -> None:
        if self._stop_reason:
            raise StoppedError(self._stop_reason)
        self._held = [each for each in self._held if not each[1].cancelled]
        if len(self._held) >= _MOST_HELD_REQUESTS or sum(each.size for each, _ in self._held) >= _MOST_HELD_BYTES:
            raise BusyError("the model is being reloaded, and too many requests are waiting for it")
        self._held.append((inputs, request))

    def _take_over(self, tenure: Tenure) -> None:
        try:
            if not tenure.begun.wait(_WAIT_SECONDS):
                raise ConfigError(f"the instance before it still holds its devices after {_WAIT_SECONDS} s")
            service = self._load()
        except Exception as error:
            log.error("The reload failed: %s", first_line(error), exc_info=not isinstance(error, ConfigError))
            self._give_up(f"the reload failed: {first_line(error)}")
            return
        with self._lock:
            self._service, held, self._held = service, self._held, []
        if self._stop_reason:
            service.stop()
        for inputs, request in held:
            self._submit(inputs, request)

    def _give_up(self, reason: str) -> Service | None:
        """Fails the requests that are held. Returns the service, if it has loaded."""
        with self._lock:
            self._stop_reason, held, self._held = self._stop_reason or reason, self._held, []
        for _, request in held:
            request.fail(StoppedError(reason))
        return self._service
