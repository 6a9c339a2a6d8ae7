"""What a client and an operator are told of a request: its error codes, keep-alives, times, log line and spans."""

import http.server
import json
import re
import threading
import urllib.request

import anthropic
import openai
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from bulkhead.protocol.timing import PHASES
from support import eventually
from support.commands import chat, data_of, started
from support.pages import row_names
from support.responses import checked_events

SECRET = "The quince is under the stairs. "
LONG = "word " * 9000
GUIDED = {"structured_outputs": {"regex": "(plum|pear){9}"}, "max_tokens": 40}


@pytest.fixture(scope="module")
def watched(server):
    """A gateway that pings at once, and the spans that a collector has had from it."""
    spans = []

    class Collector(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            export = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["content-length"])))
            spans.extend(span for each in export.resource_spans for scope in each.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Collector) as collector, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        patch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{collector.server_port}")
        patch.setenv("OTEL_BSP_SCHEDULE_DELAY", "100")
        with started("gateway", f"--worker={server.grpc_address}", "--trace", "--keep-alive-seconds=0.01") as command:
            yield command.wait_until_ready(), spans
        collector.shutdown()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("stream", [False, True])
def test_a_long_prompt_has_the_code_and_the_words_that_clients_act_on(openai_client, anthropic_client, stream):
    common, messages = {"model": "llm", "stream": stream}, [{"role": "user", "content": LONG}]
    calls = [
        lambda: openai_client.chat.completions.create(**common, messages=messages),
        lambda: openai_client.completions.create(**common, prompt=LONG * 50),
        lambda: openai_client.responses.create(**common, input=LONG),
    ]
    for call in calls:
        with pytest.raises(openai.BadRequestError, match="maximum context length is") as refusal:
            call()
        assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > \d+ maximum"):
        anthropic_client.messages.create(**common, messages=messages, max_tokens=1)


def test_a_field_that_would_change_the_answer_is_refused_by_name(gateway):
    for fields in ({"modalities": ["text", "audio"]}, {"moderation": {}}, {"max_new_tokens": 3}):
        status, body = gateway.chat(chat(**fields))
        assert (status, f"{next(iter(fields))} is not supported" in body["error"]["message"]) == (400, True)
    assert gateway.chat(chat(modalities=["text"], verbosity="medium", store=True, echo="false"))[0] == 200


def test_a_stream_that_waits_is_kept_alive_in_a_way_that_clients_skip(watched):
    gateway, _ = watched
    body = chat(SECRET * 60, stream=True, cache_salt="chat")
    with gateway.open("/v1/chat/completions", body) as response:
        lines = list(response)
    assert (lines[0], data_of(lines)[-1]) == (b": keep-alive\n", "[DONE]")
    request = {"input": SECRET * 60, "max_output_tokens": 2, "stream": True, "cache_salt": "responses"}
    with gateway.open("/v1/responses", request) as response:
        stream = response.read()
    assert stream.startswith(b": keep-alive") and checked_events(stream)[-1]["type"] == "response.incomplete"
    request = {"model": "llm", "messages": body["messages"], "max_tokens": 2, "extra_body": {"cache_salt": "messages"}}
    with anthropic.Anthropic(base_url=gateway.url, api_key="-") as client, client.messages.stream(**request) as stream:
        assert stream.get_final_message().usage.output_tokens == 2


def test_an_error_after_a_keep_alive_still_reaches_the_sdk(watched):
    with openai.OpenAI(base_url=f"{watched[0].url}/v1", api_key="-", max_retries=0) as client:
        events = client.responses.create(model="llm", input=LONG * 10, stream=True)
        with pytest.raises(openai.APIError) as failure:
            list(events)
    assert failure.value.code == "context_length_exceeded"


def test_the_header_and_the_log_line_say_where_the_time_went(gateway):
    headers = {"Authorization": "Bearer red-key", "X-Request-Id": "timed"}
    with gateway.open("/v1/chat/completions", chat(SECRET * 40, user="ada@example.com", **GUIDED), headers) as response:
        usage = json.load(response)["usage"]
    times = {name: float(ms) for name, ms in re.findall(r"(\w+);dur=([\d.]+)", response.headers["server-timing"])}
    assert list(times) == ["gateway", *PHASES, "total"]
    assert min(times["guide"], times["prefill"], times["decode"]) > 0
    assert sum(times.values()) - times["total"] <= times["total"] + 1
    eventually(lambda: " timed " in gateway.log)
    (line,) = (line for line in gateway.log.splitlines() if " timed " in line)
    fields = dict(re.findall(r"(\w+)=(\S+)", line))
    assert (fields["key"], fields["prompt_tokens"]) == ("red", str(usage["prompt_tokens"]))
    assert fields["output_tokens"] == str(usage["completion_tokens"])
    assert float(fields["prefill"].removesuffix("s")) == pytest.approx(times["prefill"] / 1000, abs=0.001)
    assert "quince" not in gateway.log and "ada@" not in gateway.log


def test_spans_join_the_callers_trace(watched):
    gateway, spans = watched
    trace, parent = "4b" * 16, "7c" * 8
    _, body = gateway.call("/v1/chat/completions", chat(SECRET), {"traceparent": f"00-{trace}-{parent}-01"})
    eventually(lambda: any(span.parent_span_id.hex() == parent for span in spans))
    *phases, root = (span for span in spans if span.trace_id.hex() == trace)
    assert [(span.name, span.parent_span_id) for span in phases] == [
        (name, root.span_id) for name in ("gateway", *PHASES)
    ]
    attributes = {each.key: each.value for each in root.attributes}
    assert attributes["gen_ai.usage.input_tokens"].int_value == body["usage"]["prompt_tokens"]
    assert "quince" not in str(spans)


def test_every_metric_is_in_the_reference_and_no_other(gateway, server):
    url = f"http://127.0.0.1:{server.endpoints.metrics}/metrics"
    with gateway.open("/metrics") as own, urllib.request.urlopen(url) as workers:
        names = re.findall(r"^# TYPE ((?:bulkhead|vllm)\S+)", (own.read() + workers.read()).decode(), re.MULTILINE)
    documented = {name for name in row_names("monitoring.md", "## Metrics") if name.startswith(("bulkhead", "vllm"))}
    served = {re.sub("_(bucket|sum|count)$", "", name) for name in names if not name.endswith("_created")}
    assert served == documented - {"vllm:lora_requests_info"}  # tests/launch has a server with adapters


@pytest.mark.parametrize(
    ("path", "advice"),
    [
        ("/chat/completions", "end an OpenAI client's base URL with /v1"),
        ("/v1/v1/messages", "leave /v1 out"),
        ("/v2/health/ready", "Triton's own HTTP port"),
        ("/v1/chat/completions", "use POST"),
    ],
)
def test_a_wrong_route_says_what_to_change(gateway, path, advice):
    assert advice in gateway.call(path)[1]["error"]["message"]
