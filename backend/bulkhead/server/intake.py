"""The threads on which requests are parsed and rendered, so that `execute` can return at once."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

from bulkhead.fairness.executor import Lane, RenderExecutors, lane_for, lane_of
from bulkhead.fairness.tenant import openai_user
from bulkhead.server.open_request import OpenRequest
from bulkhead.server.tensors import RequestInputs
from bulkhead_render import ChatRequest, Renderer, parse_request


def render_lane(inputs: RequestInputs, chat: ChatRequest | None, renderer: Renderer) -> Lane | None:
    return lane_of(chat, renderer.images is not None) if chat else lane_for(inputs.images())


class Intake:
    def __init__(
        self,
        handle: Callable[[RequestInputs, ChatRequest | None, OpenRequest], None],
        choose_lane: Callable[[RequestInputs, ChatRequest | None], Lane | None],
    ) -> None:
        self._handle = handle
        self._choose_lane = choose_lane
        self._executors = RenderExecutors()

    def submit(self, inputs: RequestInputs, request: OpenRequest) -> None:
        self._queue(inputs, request, partial(self._parse, inputs, request), lane=None)

    def close(self) -> None:
        self._executors.close()

    def _parse(self, inputs: RequestInputs, request: OpenRequest) -> None:
        body = inputs.text("chat_request")
        chat = None if body is None else parse_request(body)
        if chat and not inputs.tenant.user:
            inputs = replace(inputs, tenant=inputs.tenant._replace(user=openai_user(chat.body)))
        if request.owner and request.owner.identify(inputs.tenant.user):
            request.cancel()
        elif lane := self._choose_lane(inputs, chat):
            self._queue(inputs, request, partial(self._handle, inputs, chat, request), lane)
        else:
            self._handle(inputs, chat, request)

    def _queue(self, inputs: RequestInputs, request: OpenRequest, work: Callable[[], None], lane: Lane | None) -> None:
        def unless_cancelled() -> None:
            if not request.cancelled:
                work()

        def report(future: Future[None]) -> None:
            if error := future.exception():
                request.fail(error)

        self._executors.submit(inputs.tenant, unless_cancelled, inputs.size, lane).add_done_callback(report)
