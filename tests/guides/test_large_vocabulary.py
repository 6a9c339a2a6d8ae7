"""Qwen's 152,000 tokens."""

import json

import pytest
from tokenizers import Tokenizer

from bulkhead.config.settings import Settings
from bulkhead.engine.engine import Engine
from bulkhead.model.loading import load_runner
from bulkhead_render import Guide, Reasoning
from guides.vocabularies import real_checkpoint
from support.engines import Call
from support.models import tiny_model

pytestmark = pytest.mark.slow

SIZE = 151_936
TEXT = {"type": "string"}
ITEM = {"type": "object", "properties": {"name": TEXT, "price": {"type": "number"}}, "required": ["name", "price"]}
FIELDS = [
    {"name": TEXT, "age": {"type": "integer", "minimum": 0}},
    {"mood": {"enum": ["glad", "sad"]}, "why": TEXT | {"maxLength": 40}},
    {"day": TEXT | {"format": "date"}, "done": {"type": "boolean"}},
    {"items": {"type": "array", "items": ITEM}, "note": {"anyOf": [TEXT, {"type": "null"}]}},
]


def test_with_reasoning_ordinary_schemas_are_quick(tmp_path):
    tokenizer = Tokenizer.from_str(real_checkpoint("qwen").tokenizer_json)
    tiny_model("qwen3", vocab_size=SIZE).save_pretrained(tmp_path)
    settings = Settings(model=str(tmp_path), device="cpu")
    engine = Engine(settings, load_runner(settings), tokenizer, (tokenizer.token_to_id("<|im_end|>"),))
    biases = {tokenizer.token_to_id("</think>"): 100, tokenizer.token_to_id('"'): 90}  # the model is random
    eager = {"logit_bias": biases, "frequency_penalty": 2}
    try:
        for fields in FIELDS:
            schema = json.dumps({"type": "object", "properties": fields, "required": list(fields)})
            guide = Guide("json_schema", schema, reasoning=Reasoning("<think>", "</think>", opened=True))
            thought, _, answer = Call(engine, [5, 6], guide, max_tokens=60, **eager).text.partition("</think>")
            assert "".join(answer.split()).startswith('{"'), thought
        assert engine.stats().slow_guides == 0
    finally:
        engine.close()
