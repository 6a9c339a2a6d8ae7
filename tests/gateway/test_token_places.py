"""Which part of an answer each token stands for: `text_offset`, and the logprobs of the content alone."""

import pytest

from bulkhead.gateway.apis.text_offsets import TextOffsets
from bulkhead.protocol.answer import AnswerReader, Reporting, TokenLogprobs
from bulkhead.protocol.grounding import Grounds
from bulkhead.protocol.request import Logprobs, Output
from bulkhead.protocol.tokens import TokenTable
from bulkhead_render import CallStart
from render.material import WEATHER, byte_tokenizer, chat, family
from support.commands import data_of

OWL = "🦉".encode()


@pytest.mark.parametrize("piece", [1, 100])
@pytest.mark.parametrize(
    ("tokens", "text", "offsets"),
    [
        ([b"a", OWL[:2], OWL[2:], b"!"], "a🦉!", [0, 1, 1, 2]),
        ([b"a", b"<|end|>", b" <b"], "a <b", [0, 1, 1]),
        ([b"a", b" b\n", b"STOP", b"!"], "a b", [0, 1, 3, 3]),
        ([b"{", b"\n\t", b'"a":', b"1", b',"', b'b":[]}'], '{"a": 1, "b": []}', [0, 1, 1, 6, 7, 10]),
    ],
)
def test_offsets_count_characters_of_the_text_however_late_that_comes(tokens, text, offsets, piece):
    finder = TextOffsets(5)
    found = finder.add("", tokens, is_last=False)
    for start in range(0, len(text), piece):
        found += finder.add(text[start : start + piece], [], is_last=False)
    assert found + finder.add("", [], is_last=True) == [5 + each for each in offsets]


def test_a_completions_offsets_and_fingerprint(gateway):
    body = {"prompt": "é: ", "echo": True, "logprobs": 0, "max_tokens": 12, "structured_outputs": {"regex": "🦉!"}}
    with gateway.open("/v1/completions", body | {"stream": True}) as stream:
        fingerprint, chunks = stream.headers["x-system-fingerprint"], data_of(stream)[:-1]
    _, whole = gateway.call("/v1/completions", body)
    for parts in ([whole], chunks):
        tables = [part["choices"][0]["logprobs"] for part in parts]
        pairs = [pair for table in tables for pair in zip(table["tokens"], table["text_offset"], strict=True)]
        assert ("!", 4) in pairs and {offset for token, offset in pairs if token == "\ufffd"} == {3}
        assert {part["system_fingerprint"] for part in parts} == {fingerprint}


@pytest.mark.parametrize("piece", [1, 5, 1000])
def test_only_the_contents_tokens_have_logprobs(piece):
    tokenizer, prompt = byte_tokenizer(), family("qwen3").render(chat(tools=[WEATHER]))
    table = TokenTable(tokenizer, tokenizer.get_vocab_size(), [256])
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    answer = f"<think>\nHm é.\n</think>\n\nA 🦉 asks.{call}Done."
    reader = AnswerReader(prompt, table, Reporting(logprobs=0), Grounds(prompt), only_content_logprobs=True)
    events, encoding = [], tokenizer.encode(answer)
    for start in range(0, len(answer), piece):
        own = [
            token
            for token, (_, end) in zip(encoding.ids, encoding.offsets, strict=True)
            if start < end <= start + piece
        ]
        events += reader.read(Output(0, answer[start : start + piece], own, [Logprobs(-1.0, 1, [])] * len(own)))
    told = [each for each in events if isinstance(each, TokenLogprobs | CallStart)]
    spelt = [b"|" if isinstance(each, CallStart) else table.join(each.token_ids) for each in told]
    assert b"".join(spelt).decode() == "A 🦉 asks.|Done."
