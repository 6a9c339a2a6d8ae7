"""OpenTelemetry spans. They are made from a request's times once it has ended, so serving never waits for them."""

import time

from opentelemetry import propagate, trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from starlette.datastructures import Headers
from starlette.types import Scope

from bulkhead.gateway.http.request import HttpRequest

_TOKEN_ATTRIBUTES = {
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "cached_tokens": "gen_ai.usage.cache_read.input_tokens",
    "output_tokens": "gen_ai.usage.output_tokens",
}


class Tracer:
    """The SDK's own `OTEL_*` variables say where the spans go and which are sampled."""

    def __init__(self) -> None:
        resource = Resource.create({SERVICE_NAME: "bulkhead"}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("bulkhead")

    def record(self, request: HttpRequest, scope: Scope) -> None:
        end = time.time_ns()
        start = end - int(request.elapsed * 1e9)
        attributes: dict[str, str | int] = {
            "http.request.method": scope["method"],
            "http.route": request.route,
            "http.response.status_code": request.status,
            "bulkhead.request_id": request.id,
            **{_TOKEN_ATTRIBUTES[name]: count for name, count in request.tokens.items()},
        }
        names = {"bulkhead.tenant": request.tenant.key, "bulkhead.worker": request.worker, "error.type": request.error}
        names["gen_ai.request.model"] = request.model
        attributes |= {name: value for name, value in names.items() if value}
        parent, name = propagate.extract(Headers(scope=scope)), f"{scope['method']} {request.route}"
        span = self._tracer.start_span(name, parent, trace.SpanKind.SERVER, attributes, start_time=start)
        if request.status >= 500 or (request.status == 200 and request.error not in ("", "client_left")):
            span.set_status(trace.StatusCode.ERROR)
        for phase, seconds in request.seconds.items():
            child = self._tracer.start_span(phase, trace.set_span_in_context(span), start_time=start)
            child.end(start := start + int(seconds * 1e9))
        span.end(end)

    def close(self) -> None:
        """Sends the spans that are left."""
        self._provider.shutdown()
