"""The `llm` model's series on Triton's metrics port."""

import json
import uuid

from support import eventually
from support.server import inputs_of


def scrape(server):
    ours = [each for each in server.samples() if (each.labels.get("model"), each.labels.get("version")) == ("llm", "1")]
    return {f"{each.name} {each.labels.get('tier', each.labels.get('le', ''))}".strip(): each.value for each in ours}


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
    for name in ("time_to_first_token_seconds", "request_time_per_output_token_seconds", "request_params_n"):
        assert change[f"vllm:{name}_count"] == 2
    gaps = {name: change[f"vllm:time_per_output_token_seconds_{name}"] for name in ("count", "bucket +Inf", "sum")}
    assert gaps["count"] == gaps["bucket +Inf"] == written - 2
    assert 0 < gaps["sum"] < change["vllm:e2e_request_latency_seconds_sum"]
    assert 0 < change["vllm:time_to_first_token_seconds_sum"] < change["vllm:e2e_request_latency_seconds_sum"]
    assert 0 < change["bulkhead:cached_prompt_tokens_total"] < read
    assert 0 < change["bulkhead:accepted_draft_tokens_total"] <= change["bulkhead:draft_tokens_total"]
    assert change["bulkhead:guide_compile_seconds_count"] == 1
    failures = {tier: change[f"bulkhead:failed_requests_total {tier}"] for tier in ("request", "guide", "step")}
    assert failures == {"request": 1, "guide": 1, "step": 0}


def test_each_sample_counts_as_a_request(server):
    before = scrape(server)
    request = {"text_input": "one, two,", "n": 3, "max_tokens": 4, "ignore_eos": True, "return_num_input_tokens": True}
    read = server.generate(request)[1]["num_input_tokens"]
    eventually(lambda: scrape(server)["vllm:request_params_n_sum"] == before["vllm:request_params_n_sum"] + 3)
    eventually(lambda: scrape(server)["vllm:generation_tokens_total"] == before["vllm:generation_tokens_total"] + 12)
    change = {name: value - before[name] for name, value in scrape(server).items()}
    assert (
        change["vllm:request_prompt_tokens_sum"] == 3 * read and change["vllm:e2e_request_latency_seconds_count"] == 3
    )


def test_gauges_rise_and_fall_and_tokens_count_as_they_come(server):
    generated = scrape(server)["vllm:generation_tokens_total"]
    with server.stream(cancel=True) as (client, _):
        endless = {"text_input": "Hi", "sampling_parameters": {"max_tokens": 8000, "ignore_eos": True}}
        client.async_stream_infer("llm", inputs_of(endless))
        eventually(lambda: scrape(server)["bulkhead:kv_cache_used_blocks"] > 0)
        eventually(lambda: scrape(server)["vllm:generation_tokens_total"] > generated)
        busy = scrape(server)
    assert busy["bulkhead:running_sequences"] == 1 and busy["bulkhead:kv_cache_blocks"] == server.status()["blocks"]
    eventually(lambda: scrape(server)["bulkhead:cancelled_requests_total"] > busy["bulkhead:cancelled_requests_total"])
    eventually(
        lambda: scrape(server)["bulkhead:running_sequences"] == scrape(server)["bulkhead:kv_cache_used_blocks"] == 0
    )
