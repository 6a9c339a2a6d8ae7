"""The arrays that are changed a token at a time, against the rules applied afresh."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bulkhead.engine.penalties import Penalties
from bulkhead.protocol.sampling_params import SamplingParams

TOKEN, EOS = st.integers(0, 7), 7
PARAMS = st.builds(
    SamplingParams,
    repetition_penalty=st.sampled_from([1, 1.5]),
    presence_penalty=st.sampled_from([0, 0.5]),
    frequency_penalty=st.sampled_from([0, -0.25]),
    min_tokens=st.integers(0, 4),
    stop_token_ids=st.lists(TOKEN, max_size=2).map(tuple),
    logit_bias=st.dictionaries(TOKEN, st.sampled_from([-3.0, 2.0]), max_size=3),
)


@given(PARAMS, st.lists(TOKEN, min_size=1), st.lists(TOKEN), st.lists(TOKEN, max_size=2), st.data())
def test_each_logit_changes_as_the_settings_say(params, prompt, output, draft, data):
    words = data.draw(st.lists(st.lists(TOKEN, min_size=1, max_size=3).map(tuple), max_size=6))
    penalties, answer = Penalties(params, prompt, [EOS], words), output + draft
    changes = penalties.initial
    for token in answer:
        changes = penalties.after(changes, token)
    row = penalties.with_bans(changes, prompt + output, len(output), draft)
    actual = dict(zip(row.tokens.tolist(), zip(row.penalties, row.biases, strict=True), strict=True))
    assert len(actual) == len(row.tokens) and not penalties.initial.generated.any()

    for token, count in (Counter(range(8)) + Counter(answer)).items():
        count -= 1
        bias = (
            params.logit_bias.get(token, 0) - params.frequency_penalty * count - params.presence_penalty * bool(count)
        )
        too_early = len(answer) < params.min_tokens and token in (EOS, *params.stop_token_ids)
        if too_early or any((*answer, token)[-len(word) :] == word for word in words):
            bias = -float("inf")
        penalty = params.repetition_penalty if token in prompt + answer else 1
        assert actual.get(token, (1, 0)) == pytest.approx((penalty, bias))
