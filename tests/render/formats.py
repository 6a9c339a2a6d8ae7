"""A request's way through the renderer, the guide and the parser, for any call format."""

import json
import re
from functools import cache

from tokenizers import Tokenizer

from bulkhead.guides.compiler import Compiler
from bulkhead.guides.vocabulary import Vocabulary
from bulkhead_render import Renderer, RenderOptions
from bulkhead_render.parsing.call_formats import FORMATS
from guides.driving import follows
from render.material import byte_tokenizer, checkpoint, cut, read

PLAIN_TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}"
_MARKER = re.compile(r"<\|[^|<>]+\|?>|<tool_call\|>|<｜[^｜]+｜>|｜DSML｜|</?(?:arg_\w+|function_calls)>")


@cache
def tokenizer(special):
    """Vocabularies differ in which markers are special tokens. Here all are, or hardly any."""
    result = Tokenizer.from_str(byte_tokenizer().to_str())
    texts = [text for spelling in FORMATS.values() for text in spelling.punctuation]
    texts += ["<|content_thinking|><|content_text|><|channel>"]
    result.add_special_tokens(sorted({*_MARKER.findall(" ".join(texts)), "<channel|>"}) if special else [])
    return result


@cache
def compiler(special):
    return Compiler(Vocabulary(tokenizer(special).to_str(), tokenizer(special).get_vocab_size(), (256,)))


@cache
def compiled(guide, special):
    return compiler(special).compile(compiler(special).prepare(guide))


@cache
def renderer(source, special, call_format=None):
    model = checkpoint(source, tokenizer_json=tokenizer(special).to_str())
    return Renderer(model, RenderOptions(tool_call_format=call_format))


def answer(prompt, text, special):
    """Reasoning, content and calls, or None if a mask blocks `text`. Raises what the final validation raises."""
    ids = tokenizer(special).encode(text).ids
    if prompt.guide:
        if not follows(compiled(prompt.guide, special), ids, compiler(special)):
            return None
        compiled(prompt.guide, special).validate(ids)
    thought, content, calls = whole = read(prompt, [text])
    assert read(prompt, text) == read(prompt, cut(text, range(3, len(text), 7))) == whole
    return thought, content, [(name, json.loads(arguments)) for name, arguments in calls]
