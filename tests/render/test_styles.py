"""A client's structural tag whose schemas are in one of xgrammar's styles."""

import json

import pytest
import xgrammar

from bulkhead_render import GuideError
from bulkhead_render.parsing.call_formats import FORMATS
from guides.driving import at_random, generate
from render.formats import PLAIN_TEMPLATE, answer, compiler, renderer
from render.material import chat, tool

TEXT = {"type": "string"}
TRIP = {
    "type": "object",
    "properties": {"city": TEXT, "days": {"type": "integer", "minimum": 1}, "via": {"type": "array", "items": TEXT}},
    "required": ["city"],
}
OPTIONAL = TRIP | {"required": []}


def prompt_for(tag_format, call_format=None, **options):
    tag = json.dumps({"type": "structural_tag", "format": tag_format})
    return renderer(PLAIN_TEMPLATE, True, call_format).render(
        chat(structured_outputs={"structural_tag": tag, **options})
    )


def styled(schema, style="qwen_xml", **fields):
    return {"type": "json_schema", "json_schema": schema, "style": style, **fields}


def allows(prompt, text):
    parsed = answer(prompt, text, True)
    assert parsed in (None, ("", text, []))
    return bool(parsed)


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("qwen_3_coder", "qwen3_coder"),
        ("mimo", "mimo"),
        ("glm_4_7", "glm4_7"),
        ("glm_4_7", "glm4_5"),
        ("minimax", "minimax_m2"),
        ("deepseek_v4", "deepseek_v4"),
        ("deepseek_v4_1", "deepseek_v4_1"),
        ("gemma_4", "gemma4"),
    ],
)
def test_xgrammars_own_tag_for_a_family(model, name):
    tag = xgrammar.get_model_structural_tag(model, [tool("trip", TRIP)], "auto", reasoning="disabled")
    prompt = prompt_for(tag.model_dump(mode="json")["format"], name)
    before = "\n</think>\n\n\n\n" * (model == "minimax") + "Well. "
    good = {"city": "Oslo,  {a:b}", "days": 2, "via": ["5"]}
    for arguments in (good, {"city": "5"}, good | {"days": 0}, good | {"via": [5]}, {"days": 2}):
        assert allows(prompt, before + FORMATS[name].spell([("trip", arguments)])) == (
            arguments in (good, {"city": "5"})
        )


@pytest.mark.parametrize("options", [{}, {"on_max_tokens": "close"}])
@pytest.mark.parametrize("wrapped", [False, True])
def test_arguments_may_be_absent_but_not_repeated(options, wrapped):
    content = styled(OPTIONAL)
    begin, end = ("<f>", "</f>") if wrapped else ("", "")
    prompt = prompt_for(
        {"type": "tag", "begin": begin, "content": content, "end": end} if wrapped else content, **options
    )
    days = "<parameter=days>2</parameter>"
    assert allows(prompt, begin + end)
    assert allows(prompt, f"{begin}\n  {days}{end}")
    assert not allows(prompt, f"{begin}{days}\n{days}{end}")


@pytest.mark.parametrize("style", ["qwen_xml", "glm_xml", "deepseek_xml", "gemma"])
def test_a_random_model_ends_validly(style):
    call = {"type": "tag", "begin": "<f>", "content": styled(TRIP, style), "end": "</f>"}
    guide = prompt_for(call, on_max_tokens="close").guide
    assert generate(guide, at_random(0, compiler(True)), 150, compiler(True)).reason != "cut"


def test_excluded_texts():
    schema = {"properties": {"a": TEXT, "b": {"enum": ["on", "off"]}}, "additionalProperties": True}
    prompt = prompt_for(styled(schema, "json", excludes=["ff"]))
    assert allows(prompt, '{"a": "f f", "b": "on"}')
    assert not allows(prompt, '{"a": "puff"}') and not allows(prompt, '{"b": "off"}')
    with pytest.raises(GuideError, match=r"holds .ff., which the tag excludes"):
        allows(prompt, '{"ff": 1}')


def test_another_style_is_refused_by_name():
    with pytest.raises(GuideError, match=r"cohere_xml.* is not served; the styles are json, gemma"):
        allows(prompt_for(styled(TRIP, "cohere_xml")), "")
