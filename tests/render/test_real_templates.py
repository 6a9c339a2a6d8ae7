"""Our text against transformers' own, on the templates that the trl wheel ships."""

import contextlib

import pytest
from transformers import PreTrainedTokenizerFast

from render.material import (
    WEATHER,
    byte_tokenizer,
    called,
    chat,
    compiled_template,
    family,
    renderer_for,
    result,
    trl_templates,
    user,
)

pytestmark = pytest.mark.slow

SYSTEM = {"role": "system", "content": "Be brief."}
ANSWER = {"role": "assistant", "content": "Yes. "}
PARTS = [{"type": "text", "text": "One."}, {"type": "text", "text": "Two."}]
WORDS = ("Hi", "Be brief.", "Cold?", "Yes.", "Why?", "One.", "Two.", "Oslo", "-3")


@pytest.fixture(scope="module")
def reference():
    return PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer(), bos_token="<s>", eos_token="</s>")


def conversations(facts):
    """Pairs of a request and the normalised arguments of `apply_chat_template`."""
    for messages in ([user("Hi")], [SYSTEM, user("Cold?"), {**ANSWER, "reasoning_content": "Hm."}, user("Why? é")]):
        yield chat(*messages), {"conversation": messages}
    yield chat(user(PARTS)), {"conversation": [user(PARTS if "user" in facts.part_roles else "One.\nTwo.")]}
    continued = {"continue_final_message": True, "add_generation_prompt": False}
    yield chat(user("Cold?"), ANSWER, **continued), {"conversation": [user("Cold?"), ANSWER], **continued}
    # A template that does not read `tools` is told of them in the messages, which test_answers.py covers.
    tools = {"tools": [WEATHER]} if "tools" in facts.variables else {}
    sent = chat(user("Cold?"), called('{"city": "Oslo"}', content=None), result("-3"), tool_choice="none", **tools)
    yield sent, {"conversation": [user("Cold?"), called({"city": "Oslo"}), result("-3")], **tools}


# The `_training` copies differ from these only by `{% generation %}` blocks: a few of them stand for all.
TEMPLATES = [path for path in trl_templates() if "_training" not in path.stem or path.stem.startswith(("qwen3_t", "l"))]


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_text_equals_transformers_where_that_loses_nothing(path, reference, shared_templates):
    source = path.read_text()
    renderer = renderer_for(source)
    compared = 0
    for body, arguments in conversations(compiled_template(source).facts):
        expected = ""
        with contextlib.suppress(Exception):  # a template may raise anything
            expected = reference.apply_chat_template(
                **{"add_generation_prompt": True, **arguments}, chat_template=source, tokenize=False
            )
        if all(word in expected for word in WORDS if word in str(arguments)):
            prompt = renderer.render(body)
            assert prompt.text == expected
            assert prompt.token_ids == reference.encode(expected, add_special_tokens=False)
            compared += 1
    assert compared


@pytest.mark.parametrize(
    ("name", "expected"),
    [("qwen2_5", "One.\nTwo."), ("smollm2", "One.\nTwo."), ("gemma3", "One.Two."), ("qwen3_5_think", "One.Two.")],
)
def test_text_parts_are_a_list_only_where_the_template_iterates(name, expected):
    assert expected in family(name).render(chat(user(PARTS))).text


@pytest.mark.parametrize("name", ["gemma4_v2", "glm4moe"])
def test_parts_are_joined_for_a_role_whose_list_the_template_would_garble(name):
    text = family(name).render(chat({"role": "system", "content": PARTS}, user("a"), called({}), result(PARTS))).text
    assert text.count("One.") == 2 and "'text'" not in text
