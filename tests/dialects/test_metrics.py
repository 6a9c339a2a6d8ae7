"""The `llm` model's series on Triton's metrics port."""

import json
import urllib.request
import uuid

from prometheus_client.parser import text_string_to_metric_families

from support import eventually
from support.server import inputs_of


def scrape(server):
    with urllib.request.urlopen(f"http://127.0.0.1:{server.endpoints.metrics}/metrics") as page:
        samples = [
            sample for family in text_string_to_metric_families(page.read().decode()) for sample in family.samples
        ]
    ours = [sample for sample in samples if (sample.labels.get("model"), sample.labels.get("version")) == ("llm", "1")]
    return {f"{sample.name} {sample.labels.get('tier', '')}".strip(): sample.value for sample in ours}


def test_counters_and_histograms_follow_the_requests(server):
    def settled():
        """A failure is the last thing to happen, so once it shows, so does all that came before."""
        key = "bulkhead:failed_requests_total template"
        request = {"messages": [{"role": "user", "content": "Hi"}], "chat_template": "{{ raise_exception('no') }}"}
        for _ in range(2):  # the second round of publishing starts after the first has ended
            count = scrape(server)[key]
            assert server.chat(request)[0] == 400
            eventually(lambda count=count: scrape(server)[key] > count)
        return scrape(server)

    before = settled()
    prompt = "All work and no play makes Jack a dull boy. " * 8
    plain = {"text_input": prompt, "max_tokens": 5, "return_num_input_tokens": True, "return_num_output_tokens": True}
    forced = {"regex": f"The only answer that may be given here is {uuid.uuid4().hex}"}
    answers = [
        server.generate(plain | {"end_id": -1}, "ensemble")[1],
        server.generate(plain | {"max_tokens": 99, "structured_outputs": json.dumps(forced)})[1],
    ]
    assert server.generate(plain | {"top_p": 7})[0] == 400
    assert server.generate(plain | {"structured_outputs": "{"})[0] == 400
    change = {name: value - before[name] for name, value in settled().items()}

    read, written = (sum(answer[name] for answer in answers) for name in ("num_input_tokens", "num_output_tokens"))
    assert change["vllm:prompt_tokens_total"] == change["vllm:request_prompt_tokens_sum"] == read
    assert change["vllm:generation_tokens_total"] == change["vllm:request_generation_tokens_sum"] == written
    for name in ("time_to_first_token_seconds", "time_per_output_token_seconds", "request_params_n"):
        assert change[f"vllm:{name}_count"] == 2
    assert 0 < change["vllm:time_to_first_token_seconds_sum"] < change["vllm:e2e_request_latency_seconds_sum"]
    assert 0 < change["bulkhead:cached_prompt_tokens_total"] < read
    assert 0 < change["bulkhead:accepted_draft_tokens_total"] <= change["bulkhead:draft_tokens_total"]
    assert change["bulkhead:guide_compile_seconds_count"] == 1
    failures = {tier: change[f"bulkhead:failed_requests_total {tier}"] for tier in ("request", "guide", "step")}
    assert failures == {"request": 1, "guide": 1, "step": 0}


def test_gauges_rise_and_fall(server):
    with server.stream(cancel=True) as (client, _):
        endless = {"text_input": "Hi", "sampling_parameters": {"max_tokens": 8000, "ignore_eos": True}}
        client.async_stream_infer("llm", inputs_of(endless))
        eventually(lambda: scrape(server)["bulkhead:kv_cache_used_blocks"] > 0)
        busy = scrape(server)
    assert busy["bulkhead:running_sequences"] == 1 and busy["bulkhead:kv_cache_blocks"] == server.status()["blocks"]
    eventually(lambda: scrape(server)["bulkhead:cancelled_requests_total"] > busy["bulkhead:cancelled_requests_total"])
    eventually(
        lambda: scrape(server)["bulkhead:running_sequences"] == scrape(server)["bulkhead:kv_cache_used_blocks"] == 0
    )
