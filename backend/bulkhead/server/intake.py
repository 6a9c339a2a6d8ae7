"""The threads on which requests are parsed and rendered, so that `execute` can return at once."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

from bulkhead.fairness.executor import RenderExecutors
from bulkhead.fairness.tenant import openai_user
from bulkhead.server.open_request import OpenRequest
from bulkhead.server.tensors import RequestInputs
from bulkhead_render import ChatRequest, parse_request


class Intake:
    def __init__(self, handle: Callable[[RequestInputs, ChatRequest | None, OpenRequest], None]) -> None:
        self._handle = handle
        self._executors = RenderExecutors()

    def submit(self, inputs: RequestInputs, request: OpenRequest) -> None:
        self._queue(inputs, request, partial(self._parse, inputs, request), own_template=False)

    def close(self) -> None:
        self._executors.close()

    def _parse(self, inputs: RequestInputs, request: OpenRequest) -> None:
        body = inputs.text("chat_request")
        chat = None if body is None else parse_request(body)
        if chat and not inputs.tenant.user:
            inputs = replace(inputs, tenant=inputs.tenant._replace(user=openai_user(chat.body)))
        if chat and chat.chat_template is not None:
            self._queue(inputs, request, partial(self._handle, inputs, chat, request), own_template=True)
        else:
            self._handle(inputs, chat, request)

    def _queue(self, inputs: RequestInputs, request: OpenRequest, work: Callable[[], None], own_template: bool) -> None:
        def unless_cancelled() -> None:
            if not request.cancelled:
                work()

        def report(future: Future[None]) -> None:
            if error := future.exception():
                request.fail(error)

        self._executors.submit(inputs.tenant, unless_cancelled, inputs.size, own_template).add_done_callback(report)
