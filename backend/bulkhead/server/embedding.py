"""The `Service` of an embedding model, in the tensors of Triton's vLLM backend."""

import base64
import time
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np

from bulkhead.config.settings import Settings
from bulkhead.embedding.batcher import Batcher, EmbeddingJob
from bulkhead.embedding.model import EmbeddingModel
from bulkhead.errors import Failure, RequestError
from bulkhead.model.batch import Floats
from bulkhead.protocol.embedding import EmbeddingRequest
from bulkhead.protocol.identity import ModelIdentity, system_fingerprint
from bulkhead.protocol.request import Update
from bulkhead.protocol.sampling_params import within
from bulkhead.protocol.timing import Timeline, timing_report, wants_timing
from bulkhead.server.metrics import EngineMetrics
from bulkhead.server.open_request import Built, OpenRequest
from bulkhead.server.request_log import RequestLog
from bulkhead.server.tensors import RequestInputs, Tensors, strings
from bulkhead_render import ChatRequest
from bulkhead_render.inputs import as_object

_STEP_TIMEOUT_SECONDS = 120


class Embedding:
    def __init__(self, settings: Settings, args: Mapping[str, str], metrics: EngineMetrics) -> None:
        """`args` are those of `initialize`."""
        self._settings = settings
        self._model = EmbeddingModel(settings, max(0, int(args["model_instance_device_id"])))
        timeout = settings.step_timeout_seconds or _STEP_TIMEOUT_SECONDS
        self._batcher = Batcher(self._model.embed, self._model.batch_tokens, timeout)
        self._identity = ModelIdentity.of(settings, None)
        self._system_fingerprint = system_fingerprint(settings, None)
        self._traffic = metrics.traffic
        metrics.start(self._batcher.stats)

    @property
    def stop_reason(self) -> str | None:
        return self._batcher.stop_reason

    def lane(self, inputs: RequestInputs, chat: ChatRequest | None) -> None:
        return None

    def submit(self, inputs: RequestInputs, chat: ChatRequest | None, request: OpenRequest) -> None:
        if not (body := inputs.text("embedding_request")):
            raise RequestError(f"{self._settings.model!r} is an embedding model, so it takes only embedding_request")
        wanted = EmbeddingRequest.parse(as_object(body, "embedding_request"))
        if wanted.dimensions is not None:
            within(wanted.dimensions, "dimensions", 1, self._model.dimensions)
        is_timed = wants_timing(inputs.parameters)
        texts = self._model.reader.read(wanted)
        tokens = sum(map(len, texts.token_ids))
        request.timeline.end("render")
        request.timeline.end("guide")
        log = RequestLog(request, inputs.tenant, tokens) if self._settings.log_requests else None

        def on_end(outcome: list[bytes] | Failure | None) -> None:
            update: Update
            if isinstance(outcome, list):
                update = Built(
                    final=True,
                    responses=[self._tensors(outcome, inputs, tokens, request.timeline if is_timed else None)],
                )
                self._traffic.note_embedding(tokens, time.monotonic() - request.timeline.arrived)
            else:
                update = Update(final=True, error=outcome, cancelled=outcome is None)
            if log:
                log.note(update)
            request.emit(update)

        write = partial(self._vector_text, wanted.dimensions, wanted.as_base64)
        self._batcher.submit(job := EmbeddingJob(texts, inputs.tenant, write, on_end, request.timeline))
        request.on_cancel(partial(self._batcher.cancel, job))

    def status(self) -> dict[str, Any]:
        return {
            "system_fingerprint": self._system_fingerprint,
            "identity": self._identity,
            "max_model_len": self._model.reader.limit,
            **asdict(self._batcher.stats()),
        }

    def tidy(self) -> None:
        return None

    def stop(self) -> None:
        self._batcher.stop()

    def close(self, drain_seconds: float) -> None:
        self._batcher.close(drain_seconds)

    def _vector_text(self, dimensions: int | None, as_base64: bool, vector: Floats) -> bytes:
        vector = vector[:dimensions]
        if dimensions and self._model.normalises:
            vector = vector / max(float(np.linalg.norm(vector)), 1e-12)
        if as_base64:
            return base64.b64encode(vector.astype("<f4").tobytes())
        return b"[%b]" % b",".join([b"%.9g" % number for number in vector.tolist()])  # enough for any float32

    def _tensors(self, vectors: list[bytes], inputs: RequestInputs, tokens: int, timeline: Timeline | None) -> Tensors:
        tensors = {"text_output": strings(*vectors)}
        for name, count in (("num_input_tokens", tokens), ("num_output_tokens", 0)):
            if inputs.flag(f"return_{name}"):
                tensors[name] = np.array([count], dtype=np.uint32)
        if timeline:
            tensors["status"] = strings(timing_report((tokens, 0, 0), timeline, self._system_fingerprint))
        return tensors
