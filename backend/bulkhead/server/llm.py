"""The decoupled `llm` model. `execute` only copies each request out and returns; nothing escapes its guard."""

import json
import os
import threading
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from bulkhead.config.settings import STOP_FILE_VARIABLE, load_settings
from bulkhead.engine.start import start_engine
from bulkhead.errors import RequestError
from bulkhead.protocol.identity import ModelIdentity, system_fingerprint
from bulkhead.protocol.sampling_defaults import sampling_defaults
from bulkhead.server.dialects import tensorrt, vllm
from bulkhead.server.dialects.vllm_responses import VllmResponder
from bulkhead.server.engines import Engines, repository_of
from bulkhead.server.intake import Intake
from bulkhead.server.job import with_server_defaults
from bulkhead.server.metrics import EngineMetrics
from bulkhead.server.open_request import Built, OpenRequest, Responder
from bulkhead.server.outbox import Outbox
from bulkhead.server.relay import Greeting, RelayServer
from bulkhead.server.request_log import RequestLog
from bulkhead.server.startup import loading, settings_file
from bulkhead.server.stopping import Owner
from bulkhead.server.submission import Submission
from bulkhead.server.tensors import RequestInputs, strings
from bulkhead.system import return_freed_memory, tune_collector
from bulkhead_render import ChatRequest

_DRAIN_SECONDS = 20


class TritonPythonModel:
    def initialize(self, args: Mapping[str, str]) -> None:
        with loading():
            written = load_settings(settings_file(args), warn=True)
            settings = written.on_instance(args["model_instance_kind"])
            self._settings = settings
            self._renderer = settings.renderer()
            self._defaults = sampling_defaults(settings, self._renderer.generation_config)
            self._engine = start_engine(settings, self._renderer, max(0, int(args["model_instance_device_id"])))
            self._identity = ModelIdentity.of(settings, self._renderer)
            self._system_fingerprint = system_fingerprint(settings, self._renderer)
        self._model_name = next(iter(settings.served_model_name), settings.model)
        self._instance = uuid.uuid4().hex
        self._adopted = 0
        self._outbox = Outbox()
        labels = {"model": args["model_name"], "version": args["model_version"]}
        self._metrics = EngineMetrics(labels, self._engine, self._outbox)
        self._intake = Intake(self._submit, lambda: self._renderer.images is not None)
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
        return not self._engine.stopped

    def finalize(self) -> None:
        """Triton waits for its own requests before it calls this, but not for those of the front models."""
        self._relay.close()
        self._engines.close()
        self._intake.close()
        self._engine.close(_DRAIN_SECONDS)
        self._outbox.close()
        self._metrics.close()
        self._renderer.close()

    def _watch_for_stop(self) -> None:
        stop_file = os.environ.get(STOP_FILE_VARIABLE, "")
        while not self._engine.stopped:
            if os.path.exists(stop_file):
                self._engine.stop()
            time.sleep(0.25)
        self._relay.retire(self._engine.stop_reason or "")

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

    def _submit(self, inputs: RequestInputs, chat: ChatRequest | None, request: OpenRequest) -> None:
        self._engine.raise_if_stopped()
        token_table, wanted = self._engine.token_table, inputs.wanted
        responder: Responder
        if inputs.dialect == "tensorrt_llm":
            rows = tensorrt.decode(inputs, self._renderer, token_table, self._defaults)
            jobs = [with_server_defaults(job, self._settings, wanted) for job in rows]
            responder = tensorrt.TensorRTResponder(jobs, inputs, token_table)
        else:
            job = vllm.decode(inputs, chat, self._renderer, self._defaults)
            jobs = [with_server_defaults(job, self._settings, wanted)]
            responder = VllmResponder(
                jobs[0], inputs, self._model_name, token_table, request.timeline, self._system_fingerprint
            )
        if jobs[0].stream and not inputs.decoupled:
            raise RequestError("stream is true, but this model is not decoupled: it gives one response")
        self._adopted += jobs[0].adopted
        request.respond_with(responder, jobs[0].stream)
        log = RequestLog(request, inputs.tenant, jobs) if self._settings.log_requests else None
        Submission(jobs, request, self._engine, self._metrics, log).submit(inputs.tenant)

    def _report_status(self, request: OpenRequest) -> None:
        """Triton's own health stays good after a stub dies or a step hangs. An answer to this proves that both work."""
        self._engine.raise_if_stopped()
        status = {
            "model": self._settings.model,
            "served_model_name": self._settings.served_model_name,
            "fingerprint": self._renderer.fingerprint,
            "system_fingerprint": self._system_fingerprint,
            "identity": self._identity,
            "instance": self._instance,
            "max_model_len": self._engine.capacity.context,
            "max_sequences": self._engine.max_sequences,
            "senders": len(self._outbox) - 1,
            "adopted_prompts": self._adopted,
            **asdict(self._engine.stats()),
        }
        request.emit(Built(final=True, responses=[{"status": strings(json.dumps(status))}]))
