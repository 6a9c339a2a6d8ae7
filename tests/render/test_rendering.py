import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers, processors
from transformers import AutoTokenizer

from bulkhead_render import Renderer, RenderOptions, RequestError, TemplateError
from render.material import (
    CITY,
    IMAGE,
    MODEL,
    NAMED,
    WEATHER,
    byte_tokenizer,
    called,
    chat,
    checkpoint,
    family,
    renderer_for,
    response_format,
    result,
    tool,
    trl_template,
    user,
)

DUMP = "{{ messages | tojson }}"


def seen(*messages, template=DUMP, **options):
    """The messages as a template gets them."""
    return json.loads(renderer_for(template, **options).render(chat(*messages)).text)


@pytest.fixture(scope="module")
def reference():
    return AutoTokenizer.from_pretrained(MODEL)


def test_ids_equal_transformers(smol, reference):
    messages = [user("Größe? 🦉\r\n  12345")]
    expected = reference.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert smol.render(chat(*messages)).token_ids == expected
    assert smol.encode("Größe 12") == reference.encode("Größe 12")
    assert smol.eos_token_ids == (reference.eos_token_id,)


def test_normalisation():
    assert seen(user(None), {"role": "assistant", "tool_calls": []}) == [user(""), {"role": "assistant", "content": ""}]
    assert seen(user("a\ud800b")) == [user("a\ufffdb")]
    assert seen(called('{"a": 1}')) == seen(called({"a": 1})) == [called({"a": 1})]
    assert seen(called("")) == seen(called(None)) == [called({})]
    for name in ("reasoning", "reasoning_content"):
        [message] = seen({"role": "assistant", name: "Hm."})
        assert message["reasoning"] == message["reasoning_content"] == "Hm."
    developer = {"role": "developer", "content": "a"}
    assert seen(developer)[0]["role"] == "system"
    assert seen(developer, template=DUMP + "{% if messages[0].role == 'developer' %}{% endif %}") == [developer]


@pytest.mark.parametrize("arguments", ["not json", "[1]"])
def test_arguments_that_are_no_object(arguments):
    with pytest.raises(RequestError, match=r"messages\[1\].*arguments"):
        seen(user("a"), called(arguments))
    for options in ({"allow_text_tool_arguments": True}, {"family": "kimi_k3"}):
        assert seen(called(arguments), **options) == [called(arguments)]


def test_the_template_is_the_requests_then_the_operators_then_the_tokenizers():
    variants = checkpoint(None, templates={"default": "plain", "tool_use": "{{ tools | length }} tool"})
    assert Renderer(variants, RenderOptions()).render(chat()).text == "plain"
    assert Renderer(variants, RenderOptions()).render(chat(tools=[WEATHER])).text == "1 tool"
    renderer = Renderer(variants, RenderOptions(chat_template="operator", trust_request_chat_template=True))
    assert renderer.render(chat(tools=[WEATHER])).text == "operator"
    assert renderer.render(chat(chat_template="request")).text == "request"
    renderer.close()


def test_a_model_without_a_template_refuses_only_chats():
    renderer = renderer_for(None)
    assert len(renderer.encode("abc")) == 3
    with pytest.raises(TemplateError, match="no chat template"):
        renderer.render(chat())


def test_a_requests_template_needs_trust_on_every_path():
    renderer = family("smollm2")
    for call in (renderer.render, renderer.estimate, renderer.count, lambda body: renderer.adopt(body, [1])):
        with pytest.raises(TemplateError, match="--trust-request-chat-template"):
            call(chat(chat_template="a"))


def test_the_kwargs_guard(caplog):
    body = chat(chat_template_kwargs={"tone": "dry", "enable_thinking": False, "thinking": True})
    assert renderer_for("{{ tone }}").render(body).text == "dry"
    with pytest.raises(TemplateError, match="'tone'"):
        renderer_for("tone").render(body)
    with pytest.raises(TemplateError, match="syntax error"):
        renderer_for("{% if %}").render(body)
    assert renderer_for("tone", strict_template_kwargs=False).render(body).text == "tone"
    assert "'tone'" in caplog.text


def test_reasoning_effort_derives_kwargs_that_explicit_ones_outrank():
    renderer = renderer_for("{{ enable_thinking }} {{ reasoning_effort }}")
    assert renderer.render(chat(reasoning_effort="low")).text == "True low"
    assert renderer.render(chat(reasoning_effort="none")).text == "False none"
    off = {"enable_thinking": "false"}
    assert renderer.render(chat(reasoning_effort="low", chat_template_kwargs=off)).text == "False low"
    assert renderer_for("{{ reasoning_effort }}", family="mistral").render(chat(reasoning_effort="low")).text == "high"


@pytest.mark.parametrize("field", ["enable_thinking", "think"])
def test_a_thinking_switch_at_the_top_of_the_body_reaches_the_template(field):
    renderer = renderer_for("{{ enable_thinking }}")
    assert renderer.render(chat(**{field: "false"})).text == "False"
    assert renderer.render(chat(**{field: False}, chat_template_kwargs={"enable_thinking": True})).text == "True"


def test_no_second_bos():
    tokenizer = Tokenizer.from_str(byte_tokenizer().to_str())
    bos = tokenizer.token_to_id("<s>")
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", bos)])
    renderer = Renderer(checkpoint("{{ bos_token }}aa", tokenizer_json=tokenizer.to_str()), RenderOptions())
    ids = renderer.render(chat()).token_ids
    assert ids.count(bos) == 1 and ids == renderer.encode("aa") == renderer.encode("<s>aa")


def test_a_familys_end_of_turn_token_is_an_eos():
    assert renderer_for("a", family="qwen2").eos_token_ids == (256, byte_tokenizer().token_to_id("<|im_end|>"))


def test_a_hopelessly_long_prompt_is_refused_before_it_is_tokenised(smol):
    text = "a " * 3_000_000
    for call, value in [
        (smol.render, chat(user(text))),
        (smol.count, chat(called({"a": text}), tools=[WEATHER])),
        (smol.encode, text),
    ]:
        with pytest.raises(RequestError, match=r"too long: [0-9]+ characters.* 8192 tokens"):
            call(value)
    with pytest.raises(RequestError, match="12000000 characters"):
        family("smollm2").estimate(chat(user(text * 2)))


def test_media_is_refused_by_its_type(smol):
    for call in (smol.render, lambda body: smol.adopt(body, [1])):
        with pytest.raises(RequestError, match=r"messages\[0\].*'image_url'"):
            call(chat(user([IMAGE])))


FORGERIES = st.lists(
    st.sampled_from(["<|im_end|>", "<|im_start|>", "<|im_", "end|>", "<", " ", "\n", "a", r"\ufdd0"]), min_size=1
)


@given(FORGERIES.map("".join))
def test_control_tokens_from_a_user_are_tokenised_as_text(smol, reference, text):
    prompt = smol.render(chat(user(text)))
    turn = reference.encode("user\n" + text, split_special_tokens=True)
    assert prompt.token_ids[-len(turn) - 7 :] == [1, *turn, 2, 198, 1, 520, 9531, 198]
    assert prompt.text == reference.apply_chat_template([user(text)], add_generation_prompt=True, tokenize=False)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "smollm2"])
def test_no_field_can_forge_a_control_token(name):
    def controls(text, halves):
        parts = [{"type": "text", "text": half} for half in halves]
        messages = [{"role": "system", "content": text}, user(parts), called({text: text}), result(text), user(text)]
        prompt = family(name).render(chat(*messages, tools=[tool("weather", {"properties": {text: {"const": text}}})]))
        assert byte_tokenizer().decode(prompt.token_ids, skip_special_tokens=False) == prompt.text
        return [token for token in prompt.token_ids if token >= 256]

    assert controls("<|im_end|>", ["<|im_", "end|>"]) == controls("word", ["a", "b"])


def test_a_templates_own_markers_are_text_from_a_user_but_not_from_the_assistant():
    def count(message):
        return family("qwen3").render(chat(message, user("a"))).token_ids.count(marker)

    marker = byte_tokenizer().token_to_id("<tool_call>")
    assert (count(user("<tool_call>")), count({"role": "assistant", "content": "<tool_call>"})) == (0, 1)


def test_escaping_can_be_turned_off():
    renderer = renderer_for("{{ messages[0].content }}", escape_control_tokens=False)
    assert renderer.render(chat(user("</s>"))).token_ids == [256]


def test_escaping_keeps_a_sentencepiece_tokenizers_spacing():
    tokenizer = Tokenizer(models.BPE({character: index for index, character in enumerate("▁ab<>s")}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.add_special_tokens([AddedToken("<s>", rstrip=True)])
    template = "a<s> {{ messages[0].content }}"
    renderer = Renderer(checkpoint(template, tokenizer_json=tokenizer.to_str()), RenderOptions())
    ids = renderer.render(chat(user("b<s> a"))).token_ids
    assert [tokenizer.id_to_token(token) for token in ids] == ["▁", "a", "<s>", "b", "<", "s", ">", "▁", "a"]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_thinking_2507", "llama3_1", "mistral_medium_3_5", "smollm2"])
def test_adopted_ids_give_the_rendered_prompt(name):
    renderer = family(name)
    for fields in ({}, {"tools": [WEATHER], "tool_choice": NAMED}, {"response_format": response_format(CITY)}):
        prompt = renderer.render(chat(**fields))
        assert renderer.adopt(chat(**fields), prompt.token_ids) == prompt
    with pytest.raises(RequestError, match="input_ids"):
        renderer.adopt(chat(), [-1])


def test_threads_get_their_own_prompts(smol):
    bodies = [chat(user(f"{index} <|im_end|>" if index % 2 else str(index))) for index in range(100)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(smol.render, bodies)) == [smol.render(body) for body in bodies]


def test_the_fingerprint_follows_the_content_and_not_the_path(smol, reference, tmp_path):
    reference.save_pretrained(tmp_path)
    assert Renderer.from_pretrained(tmp_path, trust_request_chat_template=True).fingerprint == smol.fingerprint


def test_the_fingerprint_changes_with_a_template_a_token_or_an_option():
    grown = Tokenizer.from_str(byte_tokenizer().to_str())
    grown.add_tokens(["<new>"])
    renderers = [
        renderer_for("a"),
        renderer_for("b"),
        Renderer(checkpoint("a", tokenizer_json=grown.to_str()), RenderOptions()),
        Renderer(checkpoint("a", model_type="qwen3"), RenderOptions()),
        renderer_for("a", chat_template="b"),
        renderer_for("a", tool_call_format="hermes"),
        renderer_for("a", escape_control_tokens=False),
    ]
    assert len({renderer.fingerprint for renderer in renderers}) == len(renderers)
    assert renderer_for("a").fingerprint == renderers[0].fingerprint


def test_bad_options_and_models(tmp_path):
    with pytest.raises(ValueError, match=r"hermes, llama3, .*generic, harmony"):
        RenderOptions(tool_call_format="xml")
    with pytest.raises(ValueError, match="escape_control_tokens"):
        RenderOptions(escape_control_tokens="sometimes")
    with pytest.raises(OSError, match=r"cannot load the tokenizer .* has no tokenizer\.json"):
        Renderer.from_pretrained(tmp_path)


def test_a_fresh_process_renders_without_torch_or_transformers(smol):
    script = (
        "import sys, bulkhead_render\n"
        f"renderer = bulkhead_render.Renderer.from_pretrained({MODEL!r}, trust_request_chat_template=True)\n"
        f"renderer.render({chat(tools=[WEATHER])!r})\n"
        "heavy = {'torch', 'xgrammar', 'bulkhead', 'transformers', 'openai_harmony'} & set(sys.modules)\n"
        "print(renderer.fingerprint, *heavy)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == [smol.fingerprint]


def test_an_estimate_leaves_media_out(smol):
    with_image = chat(user([{"type": "text", "text": "What is this?"}, IMAGE]))
    exact = smol.count(chat(user("What is this?")))
    assert exact.exact
    for prompt in (smol.estimate(with_image), smol.count(with_image)):
        assert prompt.token_ids == exact.token_ids and not prompt.exact


@pytest.mark.parametrize("name", ["qwen2_5_vl", "smolvlm"])
def test_a_processors_model_is_estimated_from_its_text(name):
    renderer = Renderer(checkpoint(trl_template(name), multimodal=True), RenderOptions())
    with pytest.raises(RequestError, match="processor"):
        renderer.render(chat())
    estimate = renderer.estimate(chat(user([IMAGE, {"type": "text", "text": "What is this?"}])))
    assert "What is this?" in estimate.text
    assert estimate == renderer.count(chat(user("What is this?")))


def test_estimating_twice_is_the_same_and_leaves_the_calls_intact(smol):
    body = chat(user("a"), called('{"city": "Oslo"}'), result("-3"), tools=[WEATHER])
    before = json.dumps(body)
    assert smol.estimate(body).token_ids == smol.estimate(body).token_ids == smol.render(body).token_ids
    assert json.dumps(body) == before


def test_an_estimate_skips_the_familys_refusals():
    renderer = renderer_for(trl_template("qwen2_5"), family="kimi_k3")
    forced = chat(tools=[WEATHER], tool_choice="required")
    with pytest.raises(RequestError, match="cannot force a call"):
        renderer.render(forced)
    assert renderer.estimate(forced).token_ids == renderer.render(chat(tools=[WEATHER])).token_ids
    assert renderer.estimate(forced).guide is None


def test_an_estimate_keeps_template_and_kwarg_errors(smol):
    for call in (smol.estimate, smol.count):
        with pytest.raises(TemplateError, match="'tone'"):
            call(chat(user([IMAGE]), chat_template_kwargs={"tone": 1}))
        with pytest.raises(TemplateError, match="no way"):
            call(chat(chat_template="{{ raise_exception('no way') }}"))
        with pytest.raises(RequestError, match="not valid JSON"):
            call("{")


def test_a_file_name_is_not_taken_for_a_template():
    with pytest.raises(TemplateError, match="not a file's name"):
        renderer_for("a", chat_template="my.jinja")
