"""`truncate_prompt_tokens`."""

import pytest

from bulkhead_render.request.truncation import Truncation

IDS = list(range(1, 2001))


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"truncate_prompt_tokens": "3"}, 3),
        ({"truncate_prompt_tokens": 5000}, 2000),
        ({"truncate_prompt_tokens": -1, "max_tokens": 100}, 1400),
        ({"truncate_prompt_tokens": -1, "max_completion_tokens": 0}, 1500),
        ({"truncate_prompt_tokens": -1, "max_tokens": 9000}, 988),
        ({"truncate_prompt_tokens": -1, "max_tokens": -1}, 988),
    ],
)
def test_the_end_is_kept_with_the_bos_and_room_for_the_answer(fields, kept):
    assert Truncation.of(fields).apply(IDS, 1500, []) == IDS[-kept:]
    assert Truncation.of(fields).apply(IDS, 1500, [1]) == [1, *IDS[1 - kept :]]


def test_serving_routing_and_counting_cut_a_chat_alike(smol):
    body = {"messages": [{"role": "user", "content": "Long ago. " * 150_000 + "Why?"}], "truncate_prompt_tokens": 7}
    prompt = smol.render(body)
    assert prompt.text == "?<|im_end|>\n<|im_start|>assistant\n" and len(prompt.token_ids) == 7
    assert smol.estimate(body).token_ids == smol.adopt(body, [1, 2, 3]).token_ids == prompt.token_ids
