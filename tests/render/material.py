"""Templates, a small tokenizer and request builders that the rendering tests share."""

import json
from dataclasses import replace
from functools import cache
from itertools import pairwise

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from bulkhead_render import CallArguments, CallStart, Content, Renderer, RenderOptions, Thought
from bulkhead_render.checkpoint import Checkpoint
from bulkhead_render.templates.template import LocalTemplate
from support import SMOL, package_file

MODEL = SMOL
HARMONY_MARKERS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")
SPECIAL = ("</s>", "<s>", "<|im_start|>", "<|im_end|>", "[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]")
ADDED = ("<tool_call>", "</tool_call>", "<tool_response>", "<think>", "</think>")

# The way that Mistral 7B v0.3 and Nemo spell calls, which no template in trl has.
MISTRAL_LIST = (
    "{% if tools %}[AVAILABLE_TOOLS] {{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}"
    "{% for m in messages %}{{ m.content }}{% if m.tool_calls %}[TOOL_CALLS] [{% for c in m.tool_calls %}"
    "{% if c.id | length != 9 %}{{ raise_exception('ids have nine characters') }}{% endif %}"
    "{{ c.function | tojson }}{{ c.id }}{% endfor %}]{% endif %}{{ m.tool_call_id }}{% endfor %}"
)


def trl_templates():
    return sorted(package_file("trl", "chat_templates").glob("*.jinja"))


def trl_template(name):
    return package_file("trl", f"chat_templates/{name}.jinja").read_text()


compiled_template = cache(LocalTemplate)
"""Several tests go through all of trl's templates, and compiling them takes longer than the rest."""


@cache
def byte_tokenizer():
    """One token a byte, plus the control tokens of every family under test."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([*SPECIAL, *HARMONY_MARKERS])
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in ADDED])
    return tokenizer


def checkpoint(template, **changes):
    plain = Checkpoint(
        tokenizer_json=byte_tokenizer().to_str(),
        templates={"default": template} if template else {},
        special_tokens={"bos_token": "<s>", "eos_token": "</s>"},
        eos_ids=[256],
        model_type=None,
        multimodal=False,
        context_length=None,
    )
    return replace(plain, **changes)


def harmony_checkpoint():
    return checkpoint(trl_template("gptoss"), model_type="gpt_oss")


def renderer_for(template, **options):
    return Renderer(checkpoint(template), RenderOptions(**options))


@cache
def family(name):
    return renderer_for(MISTRAL_LIST if name == "mistral_list" else trl_template(name))


@cache
def smollm3_renderer():
    return Renderer.from_pretrained("HuggingFaceTB/SmolLM3-3B")


def user(content):
    return {"role": "user", "content": content}


def chat(*messages, **fields):
    return {"messages": list(messages) or [user("Is it cold?")], **fields}


def tool(name, parameters):
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}


def called(arguments, name="weather", call_id="call00001", **fields):
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call], **fields}


def result(content, call_id="call00001"):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def response_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = tool("weather", CITY)
CLOCK = {"type": "function", "function": {"name": "clock", "description": "The time."}}
NAMED = {"type": "function", "function": {"name": "weather"}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def read(prompt, pieces):
    """Reasoning, content and calls from a stream of texts, or of pairs of text and ids."""
    parser = prompt.parser()
    pairs = [(piece, []) if isinstance(piece, str) else piece for piece in pieces]
    deltas = [delta for text, ids in pairs for delta in parser.feed(text, ids)] + parser.finish()
    calls = []
    for delta in deltas:
        if isinstance(delta, CallStart):
            assert delta.index == len(calls)
            calls.append((delta.name, ""))
        elif isinstance(delta, CallArguments):
            name, arguments = calls[delta.index]
            calls[delta.index] = (name, arguments + delta.text)
    thought, content = ("".join(d.text for d in deltas if isinstance(d, kind)) for kind in (Thought, Content))
    return thought, content, calls


def cut(text, positions):
    edges = [0, *sorted(position % (len(text) + 1) for position in positions), len(text)]
    return [text[start:end] for start, end in pairwise(edges)]


def dumps(value):
    return json.dumps(value, ensure_ascii=False)
