"""The whole engine on the kernels, with the benchmark's tokenizer so that nothing is downloaded."""

import re
import runpy
import sys
from pathlib import Path

from bulkhead.engine.engine import Engine
from bulkhead_render import Guide
from support.devices import VOCABULARY, build, small_model, small_settings
from support.engines import Call, assert_nothing_left
from support.models import generate

sys.path.append(str(BENCHMARKS := Path(__file__).parents[3] / "benchmarks"))
BENCHMARK = runpy.run_path(str(BENCHMARKS / "gpu.py"))


def test_guided_and_drafted_requests_share_steps():
    target, draft, reference = (small_model("llama", num_hidden_layers=1) for _ in range(3))
    tokenizer = BENCHMARK["synthetic_tokenizer"](VOCABULARY)
    draft_runner = build(draft, max_num_batched_tokens=128)
    engine = Engine(small_settings(), build(target), tokenizer, (BENCHMARK["EOS"],), draft_runner)
    try:
        plain = Call(engine, [5, 6, 7], max_tokens=6, ignore_eos=True)
        guided = Call(engine, [8, 9], Guide("grammar", 'root ::= "id=" [0-9] [x-z]'), temperature=1, seed=1)
        assert plain.tokens() == generate(reference, [5, 6, 7], 6)
        assert re.fullmatch("id=[0-9][x-z]", guided.text) and guided.reason == "stop"
        assert engine.stats().accepted_tokens > 0
        assert Call(engine, list(range(10, 27)), max_tokens=1).tokens()
        alike = [*range(10, 19), 5]  # its first nine tokens are copied from a block of the prompt before
        assert Call(engine, alike, max_tokens=2, ignore_eos=True).tokens() == generate(reference, alike, 2)
        assert engine.stats().cached_tokens == 9
        assert_nothing_left(engine)
    finally:
        engine.close()


def test_the_benchmark_runs(capsys):
    sizes = ["--shape", "tiny", "--streams", "1", "2", "--prompt-tokens", "2", "--new-tokens", "4"]
    BENCHMARK["main"]([*sizes, "--cases", "bf16", "gptq", "eagle3", "transformers"])
    report = capsys.readouterr().out
    rates = [float(rate) for rate in re.findall(r"([\d.]+) tokens/s", report)]
    assert len(rates) == 6 * 2 and min(rates) > 0 and re.search(r"eagle3: [1-9]\d* of", report)
    ratios = ("bandwidth limit", "guided over plain", "gptq over bf16", "over the faster baseline")
    assert all(words in report for words in ratios)
