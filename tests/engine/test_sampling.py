"""Each sampling setting, on the real model."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from bulkhead.engine.detokenizer import Detokenizer
from bulkhead.errors import RequestError
from bulkhead.protocol.sampling_params import SamplingParams
from bulkhead.protocol.tokens import TokenTable
from support.engines import Call, chat_ids, smol_renderer

STORY = "Tell me about bees."
COUNT = smol_renderer().encode("one, two, three, four,")
EOS = 2


def test_a_seeded_request_gives_the_same_tokens_alone_and_in_a_batch(engine):
    params = {"temperature": 1.1, "top_p": 0.9, "top_k": 50, "frequency_penalty": 0.3, "max_tokens": 16, "seed": 7}
    alone = Call(engine, STORY, **params).tokens()
    others = [Call(engine, f"Name {count} birds.", temperature=1, max_tokens=4 * count) for count in range(1, 5)]
    batched, reseeded = Call(engine, STORY, n=2, **params), Call(engine, STORY, **params | {"seed": 8})
    assert batched.tokens(0) == alone
    assert alone not in (batched.tokens(1), reseeded.tokens())
    assert all(other.tokens() for other in others)


@pytest.mark.parametrize("cut", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}, {"temperature": 1e-40}])
def test_the_narrowest_cut_is_greedy(engine, cut):
    assert Call(engine, COUNT, max_tokens=4, **{"temperature": 2, **cut}).text == " five, six,"


def test_stops(engine):
    six = smol_renderer().encode(" six")[0]
    assert Call(engine, COUNT, max_tokens=9, stop=["never", "e, s"]).text == " fiv"
    assert Call(engine, COUNT, max_tokens=9, stop="six", include_stop_str_in_output=True).text == " five, six"
    assert Call(engine, COUNT, max_tokens=9, stop=",", min_tokens=3).text == " five, six"
    assert Call(engine, COUNT, max_tokens=3, stop="sixty").text == " five, six"
    by_id = Call(engine, COUNT, max_tokens=9, stop_token_ids=[six])
    assert (by_id.text, by_id.reason, by_id.outputs()[-1].stop_reason) == (" five,", "stop", six)


def test_min_tokens_and_ignore_eos_outrank_a_bias_to_stop(engine):
    eager = {"logit_bias": {str(EOS): 100}, "max_tokens": 6}
    assert Call(engine, STORY, **eager).tokens() == [EOS]
    assert Call(engine, STORY, min_tokens=3, **eager).tokens().index(EOS) == 3
    ignored = Call(engine, STORY, ignore_eos=True, **eager)
    assert (ignored.tokens(), ignored.text, ignored.reason) == ([EOS] * 6, "", "length")
    assert Call(engine, STORY, ignore_eos=True, skip_special_tokens=False, **eager).text == "<|im_end|>" * 6


@pytest.mark.parametrize("penalty", [{"repetition_penalty": 5}, {"frequency_penalty": 2}, {"presence_penalty": 2}])
def test_a_penalty_changes_what_would_repeat(engine, penalty):
    prompt = smol_renderer().encode("The cat and the dog and")
    plain, penalised = (
        Call(engine, prompt, max_tokens=24, ignore_eos=True, **extra).tokens() for extra in ({}, penalty)
    )
    assert len(set(penalised)) > len(set(plain))


def test_bad_words_are_never_said(engine):
    assert "five" not in Call(engine, COUNT, max_tokens=6, bad_words=["five"]).text
    assert Call(engine, COUNT, max_tokens=3, bad_words=["five, six"]).text not in ("", " five, six")


def test_logprobs_rank_the_chosen_token(engine):
    (output,) = Call(engine, COUNT, max_tokens=1, logprobs=3).outputs()
    (report,) = output.logprobs
    assert report.rank == 1 and report.top[0] == (output.token_ids[0], report.logprob)
    assert 0 > report.top[0][1] > report.top[1][1] > report.top[2][1]


def test_a_prompt_that_fills_the_context_is_refused(engine):
    with pytest.raises(RequestError, match="4096 tokens"):
        Call(engine, [100] * 4096)


@pytest.mark.parametrize("params", [{"logit_bias": {"49152": 1}}, {"stop_token_ids": [-1]}, {"prompt": [5, 49152]}])
def test_a_token_id_outside_the_vocabulary_is_refused(engine, params):
    with pytest.raises(RequestError, match="token id"):
        Call(engine, **{"prompt": chat_ids("Hi"), **params})


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *[("temperature", value) for value in (-1, "nan", "warm", True, [1])],
        *[("top_p", 1.1), ("min_p", -0.1), ("top_k", -2), ("top_k", 1.5), ("n", 0), ("n", 65), ("seed", 2**64)],
        *[("max_tokens", 0), ("min_tokens", -1), ("logprobs", 21), ("ignore_eos", "maybe"), ("stop", [1])],
        *[("repetition_penalty", 0), ("presence_penalty", 3), ("frequency_penalty", -3), ("stop", ["a"] * 65)],
        *[("logit_bias", {"a": 1}), ("logit_bias", {"1": 101}), ("logit_bias", [1]), ("stop_token_ids", ["x"])],
        *[("length_penalty", 2), ("prompt_logprobs", 21), ("best_of", 65)],
    ],
)
def test_a_bad_value_is_refused_by_name(key, value):
    with pytest.raises(RequestError, match=key):
        SamplingParams.parse({key: value})


def test_values_as_people_write_them():
    loose = {"temperature": "0.1", "max_tokens": 5.0, "ignore_eos": "true", "stop": "x", "seed": None, "top_k": "4"}
    assert SamplingParams.parse(loose) == SamplingParams(
        temperature=0.1, max_tokens=5, ignore_eos=True, stop=("x",), top_k=4
    )


TOKEN_TABLE = TokenTable(smol_renderer().tokenizer, 49152, (EOS,))
TEXTS = st.text(st.sampled_from("ab \n🦉梟é"), max_size=20)


@given(TEXTS, st.lists(TEXTS.filter(lambda stop: 0 < len(stop) < 4), max_size=2))
def test_streamed_text_is_the_whole_text_up_to_the_first_stop(text, stops):
    detokenizer, pieces = Detokenizer(TOKEN_TABLE, SamplingParams(stop=tuple(stops)), ()), []
    for token in smol_renderer().encode(text):
        if not detokenizer.stopped_by:
            pieces.append(detokenizer.add(token))
    found = sorted((text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text)
    assert "".join(pieces) + detokenizer.flush() == (text[: found[0][1]] if found else text)


def test_sentencepiece_spaces_and_byte_fallback():
    pieces = ["▁Hello", "▁", "<0xC3>", "<0xA9>", "▁there"]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Strip(" ", 1)])
    detokenizer = Detokenizer(TokenTable(tokenizer, 8, ()), SamplingParams(), ())
    assert [detokenizer.add(token) for token in (0, 1, 2, 3, 7, 4)] == [" Hello", " ", "", "é", "", " there"]
