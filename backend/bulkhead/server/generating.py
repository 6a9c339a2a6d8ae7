"""The `Service` of a language model."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from bulkhead.config.settings import Settings
from bulkhead.engine.start import start_engine
from bulkhead.errors import RequestError
from bulkhead.fairness.executor import Lane
from bulkhead.protocol.identity import ModelIdentity, adapter_fingerprint, system_fingerprint
from bulkhead.protocol.request import Adapter
from bulkhead.protocol.sampling_defaults import sampling_defaults
from bulkhead.server.best_of import BestOfResponder, with_candidates
from bulkhead.server.dialects import continuations, tensorrt, vllm
from bulkhead.server.dialects.vllm_responses import VllmResponder
from bulkhead.server.intake import render_lane
from bulkhead.server.job import with_server_defaults
from bulkhead.server.metrics import EngineMetrics
from bulkhead.server.open_request import OpenRequest, Responder
from bulkhead.server.request_log import RequestLog
from bulkhead.server.submission import Submission
from bulkhead.server.tensors import RequestInputs
from bulkhead_render import ChatRequest
from bulkhead_render.child import PythonChild
from bulkhead_render.inputs import shown


class Generating:
    def __init__(
        self, settings: Settings, args: Mapping[str, str], metrics: EngineMetrics, zygote: PythonChild
    ) -> None:
        """`args` are those of `initialize`."""
        self._settings = settings
        self._renderer = settings.renderer()
        self._defaults = sampling_defaults(settings, self._renderer.generation_config)
        self._engine = start_engine(settings, self._renderer, max(0, int(args["model_instance_device_id"])), zygote)
        self._identity = ModelIdentity.of(settings, self._renderer)
        self._system_fingerprint = system_fingerprint(settings, self._renderer)
        self._adapter_fingerprints = {
            name: adapter_fingerprint(self._system_fingerprint, folder)
            for name, folder in settings.lora_modules.items()
        }
        self._names = [*settings.served_model_name, settings.model, args["model_name"], "llm"]
        self._adopted = 0
        self._traffic = metrics.traffic
        metrics.start(self._engine.stats, self._engine.guides.compile_cache.compile_seconds)

    @property
    def stop_reason(self) -> str | None:
        return self._engine.stop_reason

    def lane(self, inputs: RequestInputs, chat: ChatRequest | None) -> Lane | None:
        if (store := self._engine.adapters) and store.must_load(self._adapter_name(inputs, chat)):
            return "adapters"
        if not chat and (vllm.sampling_parameters(inputs) or {}).get("continuations"):
            return "continuations"
        return render_lane(inputs, chat, self._renderer)

    def submit(self, inputs: RequestInputs, chat: ChatRequest | None, request: OpenRequest) -> None:
        self._engine.raise_if_stopped()
        token_table, wanted = self._engine.token_table, inputs.wanted
        adapter = self._adapter(self._adapter_name(inputs, chat))
        fingerprint = self._adapter_fingerprints[adapter.name] if adapter else self._system_fingerprint
        responder: Responder
        if inputs.dialect == "tensorrt_llm":
            rows = tensorrt.decode(inputs, self._renderer, token_table, self._defaults)
            jobs = [with_server_defaults(job, self._settings, wanted) for job in rows]
            responder = tensorrt.TensorRTResponder(jobs, inputs, token_table)
        elif (job := vllm.decode(inputs, chat, self._renderer, self._defaults)).continuations:
            jobs = continuations.jobs_of(job, wanted)
            responder = continuations.ScoreResponder(job, inputs, request.timeline, fingerprint)
        else:
            jobs = [with_server_defaults(job, self._settings, wanted)]
            name = adapter.name if adapter else self._names[0]
            responder = VllmResponder(jobs[0], inputs, name, token_table, request.timeline, fingerprint)
            if job.params.candidates > job.params.n:
                responder, jobs = BestOfResponder(jobs[0], responder), [with_candidates(jobs[0])]
        if jobs[0].stream and not inputs.decoupled:
            raise RequestError("stream is true, but this model is not decoupled: it gives one response")
        self._adopted += jobs[0].adopted
        request.respond_with(responder, jobs[0].stream)
        prompt_tokens = sum(len(job.prompt.token_ids) for job in jobs)
        log = RequestLog(request, inputs.tenant, prompt_tokens) if self._settings.log_requests else None
        Submission(jobs, request, self._engine, self._traffic, log).submit(inputs.tenant, adapter)

    def status(self) -> dict[str, Any]:
        return {
            "fingerprint": self._renderer.fingerprint,
            "system_fingerprint": self._system_fingerprint,
            "identity": self._identity,
            "adapter_fingerprints": self._adapter_fingerprints,
            "max_model_len": self._engine.capacity.context,
            "max_sequences": self._engine.max_sequences,
            "adopted_prompts": self._adopted,
            **asdict(self._engine.stats()),
        }

    def tidy(self) -> None:
        if self._engine.adapters:
            self._engine.adapters.evict_idle()

    def stop(self) -> None:
        self._engine.stop()

    def close(self, drain_seconds: float) -> None:
        self._engine.close(drain_seconds)
        self._renderer.close()

    def _adapter_name(self, inputs: RequestInputs, chat: ChatRequest | None) -> str:
        """Empty for the base model. Where there are adapters, a misspelt `model` must not get the base's answer."""
        name = vllm.lora_name(inputs, chat)
        model = chat.body.get("model") if chat and self._settings.lora_modules else None
        if not isinstance(model, str) or model in ("", *self._names) or "lora_name" in inputs.parameters:
            return name
        if name not in ("", model):
            raise RequestError(f"model is {shown(model)}, but lora_name is {shown(name)}")
        return model

    def _adapter(self, name: str) -> Adapter | None:
        if not name:
            return None
        if not (store := self._engine.adapters):  # in the words of Triton's vLLM backend
            raise RequestError(f"LoRA feature is not enabled. lora_name is {shown(name)}, but there are no adapters")
        if store.must_load(name):  # its files may have changed since the start
            folder = self._settings.lora_modules[name]
            self._adapter_fingerprints[name] = adapter_fingerprint(self._system_fingerprint, folder)
        return store.get(name)
