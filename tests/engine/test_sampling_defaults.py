"""The sampling settings of a request that gives none."""

import pytest

from bulkhead.config.settings import Settings
from bulkhead.errors import ConfigError
from bulkhead.protocol.sampling_defaults import sampling_defaults
from bulkhead.protocol.sampling_params import SamplingParams

QWEN3 = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95, "eos_token_id": [151645, 151643]}


def defaults(checkpoint, **settings):
    return sampling_defaults(Settings(model="any", **settings), checkpoint)


def test_the_checkpoint_counts_only_when_asked_for():
    assert defaults(QWEN3) == {}
    assert defaults(QWEN3, generation_config="auto") == {"temperature": 0.6, "top_k": 20, "top_p": 0.95}


def test_the_operator_outranks_the_checkpoint_and_the_request_outranks_both():
    found = defaults(QWEN3, generation_config="auto", override_generation_config='{"top_k": "5", "top_p": 0.5}')
    params = SamplingParams.parse({"top_p": 1}, found)
    assert (params.temperature, params.top_k, params.top_p) == (0.6, 5, 1)


def test_a_default_never_contradicts_the_request():
    assert SamplingParams.parse({"min_tokens": 50}, {"max_tokens": 10}).max_tokens == 50
    assert SamplingParams.parse({"max_tokens": 5}, {"min_tokens": 10}).min_tokens == 5


def test_what_is_not_applied_is_named(caplog):
    defaults({"num_beams": 4, "typical_p": 1.0}, generation_config="auto")
    assert "not applied: num_beams\n" in caplog.text
    with pytest.raises(ConfigError, match="num_beams"):
        defaults({}, override_generation_config={"num_beams": 4})
    with pytest.raises(ConfigError, match=r"generation_config\.json.*top_p"):
        defaults({"top_p": 7}, generation_config="auto")
