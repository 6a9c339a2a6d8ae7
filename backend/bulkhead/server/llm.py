"""The decoupled `llm` model. `execute` only copies each request out and returns; nothing escapes its guard."""

import json
import os
import threading
import time
import uuid
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from bulkhead.config.settings import STOP_FILE_VARIABLE, Settings, load_settings, model_overrides
from bulkhead.errors import StoppedError
from bulkhead.server.engines import Engines, repository_of
from bulkhead.server.intake import Intake
from bulkhead.server.metrics import EngineMetrics
from bulkhead.server.open_request import Built, OpenRequest
from bulkhead.server.outbox import Outbox
from bulkhead.server.relay import Greeting, RelayServer
from bulkhead.server.service import Service
from bulkhead.server.startup import loading, settings_file
from bulkhead.server.stopping import Owner
from bulkhead.server.succession import Successor, Tenure
from bulkhead.server.tensors import RequestInputs, strings
from bulkhead.system import importing, return_freed_memory, tune_collector

_DRAIN_SECONDS = 20


class TritonPythonModel:
    def initialize(self, args: Mapping[str, str]) -> None:
        self._outbox = Outbox()
        self._metrics = EngineMetrics(args, self._outbox)
        with loading():
            written = load_settings(settings_file(args), model_overrides(args["model_name"]), warn=True)
            self._settings = written.on_instance(args["model_instance_kind"])
            start, tenure = partial(_start_service, self._settings, args, self._metrics), Tenure(args)
            self._service: Service
            if tenure.begun.is_set() or _fits_beside_predecessor(self._settings, args):
                self._service = start()
            else:
                self._service = Successor(tenure, start, lambda *held: self._intake.submit(*held))
        self._instance = uuid.uuid4().hex
        self._intake = Intake(self._service.submit, self._service.lane)
        greeting = Greeting(
            instance=self._instance,
            model=args["model_name"],
            repository=repository_of(args),
            version=int(args["model_version"]),
            instance_name=args["model_instance_name"],
            started=time.monotonic(),
            settings=written.model_dump_json(),
        )
        self._relay = RelayServer(greeting, self._outbox, self._accept)
        self._engines = Engines(args)  # for stop orders, which Triton gives to one instance only
        threading.Thread(target=self._watch_for_stop, name="stop-watch", daemon=True).start()
        tune_collector()
        return_freed_memory()

    def execute(self, requests: Sequence[Any]) -> None:
        self._outbox.open_all(requests, self._accept)

    def is_ready(self) -> bool:
        """Triton calls this from 26.03 on."""
        return not self._service.stop_reason

    def finalize(self) -> None:
        """Triton waits for its own requests before it calls this, but not for those of the front models."""
        self._relay.close()
        self._engines.close()
        self._intake.close()
        self._service.close(_DRAIN_SECONDS)
        self._outbox.close()
        self._metrics.close()

    def _watch_for_stop(self) -> None:
        stop_file = os.environ.get(STOP_FILE_VARIABLE, "")
        while not (reason := self._service.stop_reason):
            if os.path.exists(stop_file):
                self._service.stop()
            self._service.tidy()
            time.sleep(0.25)
        self._relay.retire(reason)

    def _accept(self, inputs: RequestInputs, request: OpenRequest) -> None:
        if inputs.flag("probe"):
            self._report_status(request)
        elif inputs.is_stop_order:
            self._engines.stop(inputs, request)
        else:
            request.owner = Owner(inputs)
            if inputs.caller.call in self._outbox.left_calls:
                request.cancel()
            self._intake.submit(inputs, request)

    def _report_status(self, request: OpenRequest) -> None:
        """Triton's own health stays good after a stub dies or a step hangs. An answer to this proves that both work."""
        if reason := self._service.stop_reason:
            raise StoppedError(reason)
        status = {
            "model": self._settings.model,
            "served_model_name": self._settings.served_model_name,
            "instance": self._instance,
            "senders": len(self._outbox) - 1,
            **self._service.status(),
        }
        request.emit(Built(final=True, responses=[{"status": strings(json.dumps(status))}]))


def _fits_beside_predecessor(settings: Settings, args: Mapping[str, str]) -> bool:
    """If not, it raises for the faults that the configs show, so that Triton keeps the old instance."""
    if settings.embeds() or (settings.device == "cpu" and settings.nnodes == 1):
        return True
    with importing():
        from bulkhead.model.loading import are_free, load_share, ranks_of
    ranks = ranks_of(settings, max(0, int(args["model_instance_device_id"])))
    if are_free(settings, ranks):
        return True
    settings.renderer().close()
    load_share(settings, ranks[0])
    return False


def _start_service(settings: Settings, args: Mapping[str, str], metrics: EngineMetrics) -> Service:
    """Each takes seconds to import."""
    if settings.embeds():
        with importing():
            from bulkhead.server.embedding import Embedding
        return Embedding(settings, args, metrics)
    with importing():
        from bulkhead.guides.pool.process import start_zygote

        zygote = start_zygote()  # so that its imports run beside these
        from bulkhead.server.generating import Generating
    return Generating(settings, args, metrics, zygote)
