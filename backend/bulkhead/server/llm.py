"""The decoupled `llm` model. `execute` only copies each request out and returns; nothing escapes its guard."""

import ctypes
import gc
import json
import logging
import threading
import uuid
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any

from bulkhead.engine.request import Request, Update
from bulkhead.engine.start import start_engine
from bulkhead.errors import BusyError, InternalError, RenderError, ServerError
from bulkhead.server.decoding import decode
from bulkhead.server.outbox import Exchange, Outbox
from bulkhead.server.reply import Reply
from bulkhead.server.startup import loading, model_settings
from bulkhead.server.tensors import Inputs, strings

log = logging.getLogger(__name__)

_DRAIN_SECONDS = 20
_LARGE_BYTES = 64 << 10


class TritonPythonModel:
    def initialize(self, args: Mapping[str, str]) -> None:
        with loading():
            settings = model_settings(args)
            if settings.device == "auto" and args["model_instance_kind"] == "CPU":
                settings = settings.model_copy(update={"device": "cpu"})
            self._settings = settings
            self._renderer = settings.renderer()
            self._engine = start_engine(settings, self._renderer, max(0, int(args["model_instance_device_id"])))
        self._model_name = next(iter(settings.served_model_name), settings.model)
        self._instance = uuid.uuid4().hex
        self._adopted = 0
        self._outbox = Outbox()
        # Requests that may be slow to decode have threads of their own, so the others never queue behind them.
        self._lanes = {slow: ThreadPoolExecutor(4 if slow else 2, "intake") for slow in (False, True)}
        self._lane_room = {False: threading.Semaphore(4096), True: threading.Semaphore(128)}
        gc.collect()
        gc.freeze()  # or every full collection would stop the engine to walk torch and transformers
        ctypes.CDLL(None).malloc_trim(0)

    def execute(self, requests: Sequence[Any]) -> None:
        for request in requests:
            exchange = self._outbox.open(request.get_response_sender())
            with _guard(exchange):
                inputs = Inputs.of(request)
                exchange.id, exchange.wanted = inputs.id, inputs.wanted
                if inputs.flag("probe"):
                    self._report_status(exchange)
                    continue
                slow = _may_be_slow(inputs)
                if not self._lane_room[slow].acquire(blocking=False):
                    raise BusyError("too many requests are waiting to be read; try again later")
                self._lanes[slow].submit(self._submit, inputs, exchange, slow)

    def is_ready(self) -> bool:
        """Triton calls this from 26.03 on."""
        return not self._engine.stopped

    def finalize(self) -> None:
        for lane in self._lanes.values():
            lane.shutdown()
        self._engine.close(_DRAIN_SECONDS)
        self._outbox.close()
        self._renderer.close()

    def _submit(self, inputs: Inputs, exchange: Exchange, slow: bool) -> None:
        with _guard(exchange):
            self._engine.check_room(1)
            job = decode(inputs, self._renderer)
            exchange.stream = job.stream
            exchange.tensors = Reply(job, inputs, self._model_name, self._engine.lexicon).tensors
            request = Request(job.token_ids, job.params, exchange.emit, job.guide, job.chat.markers if job.chat else ())
            self._engine.submit(request)
            exchange.cancel = partial(self._engine.cancel, request)
            self._adopted += job.adopted
        self._lane_room[slow].release()

    def _report_status(self, exchange: Exchange) -> None:
        """Triton's own health stays good after a stub dies. An answer to this proves that stub and engine live."""
        if self._engine.stopped:
            raise self._engine.stopped
        status = {
            "model": self._settings.model,
            "served_model_name": self._settings.served_model_name,
            "fingerprint": self._renderer.fingerprint,
            "instance": self._instance,
            "max_model_len": self._engine.capacity.context,
            "senders": len(self._outbox) - 1,
            "adopted_prompts": self._adopted,
            **asdict(self._engine.stats()),
        }
        exchange.tensors = lambda updates: {"status": strings(json.dumps(status))}
        exchange.emit(Update(final=True))


@contextmanager
def _guard(exchange: Exchange) -> Iterator[None]:
    try:
        yield
    except (RenderError, ServerError) as error:
        exchange.fail(error)
    except Exception as error:
        log.exception("A request could not be read")
        exchange.fail(InternalError(f"the request could not be read ({type(error).__name__})"))


def _may_be_slow(inputs: Inputs) -> bool:
    texts = [tensor[0] for tensor in inputs.tensors.values() if tensor.dtype == object and tensor.size]
    return any(len(text) > _LARGE_BYTES or b'"chat_template"' in text for text in texts)
