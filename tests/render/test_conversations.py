"""Nothing that a conversation says is lost in a template."""

import re

import pytest

from bulkhead_render import Renderer, RequestError, TemplateError
from bulkhead_render.templates.template import LocalTemplate
from render.material import (
    CITY,
    CLOCK,
    WEATHER,
    called,
    chat,
    family,
    renderer_for,
    result,
    tool,
    trl_templates,
    user,
)
from support import SMOL


def system(content):
    return {"role": "system", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def two_calls(content=""):
    calls = called({"city": "said_oslo"}, "said_rain", "a"), called({"city": "said_rome"}, "said_wind", "b")
    return {**assistant(content), "tool_calls": [each["tool_calls"][0] for each in calls]}


RESULTS = [result("said_wet", "a"), result(parts("said_calm", "said_warm"), "b")]
TOOLS = [tool("said_rain", CITY), tool("said_wind", CITY), tool("said_unused", CITY), CLOCK]
EVERYTHING = [
    system(parts("said_a", "said_b")),
    {"role": "developer", "content": "said_c"},
    user(parts("said_d", "said_e")),
    user("said_f"),
    assistant("said_g"),
    assistant(parts("said_h", "said_i")),
    system("said_j"),
    user("said_k"),
    {**two_calls("said_l"), "reasoning_content": "Hm."},
    *RESULTS,
    system("said_m"),
    user("said_n"),
]
CONVERSATIONS = [
    chat(user("said_a")),
    chat(system("said_a")),
    chat(assistant("said_a"), user("said_b")),
    chat(user("said_a"), assistant("said_b"), system("said_c")),
    chat(user("said_a"), two_calls(), *RESULTS, tools=TOOLS),
    chat(*EVERYTHING),
    chat(*EVERYTHING, tools=TOOLS),
]


def assert_nothing_is_lost(renderer):
    for body in CONVERSATIONS:
        text = renderer.render(body).text
        assert [word for word in re.findall(r"said_\w+", str(body)) if word not in text] == [], text
        assert "'text'" not in text


@pytest.mark.slow
@pytest.mark.parametrize("path", trl_templates(), ids=lambda path: path.stem)
def test_no_template_loses_or_refuses_anything(path, shared_templates):
    options = {"tool_call_format": "generic"} if path.stem.startswith("gptoss") else {}  # served through Harmony
    assert_nothing_is_lost(renderer_for(path.read_text(), **options))


@pytest.mark.slow
def test_nor_does_harmony(gpt_oss):
    assert_nothing_is_lost(gpt_oss)


@pytest.mark.slow
def test_nor_does_smollm3(smollm3):
    assert_nothing_is_lost(smollm3)
    text = smollm3.render(chat(user("a"), called({"city": "Oslo"}), result("-3"), tools=[WEATHER])).text
    assert 'assistant\n<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call><|im_end|>' in text


LATE = [system("S"), user("U"), assistant("A"), system("L"), user("V")]


@pytest.mark.parametrize(
    ("name", "messages", "expected"),
    [
        ("qwen2_5", LATE, "<|im_start|>system\nL<|im_end|>\n<|im_start|>user\nV"),
        ("qwen3_vl", LATE, "<|im_start|>user\nL<|im_end|>\n<|im_start|>user\nV"),
        ("gemma3", LATE, "<start_of_turn>user\nL\n\nV<end_of_turn>"),
        ("gemma", LATE[:2], "<start_of_turn>user\nS\n\nU<end_of_turn>"),
        ("gemma3", [system(parts("S", "T")), user(parts("U", "V"))], "user\nS\nT\n\nUV<end_of_turn>"),
        ("smolvlm", [user("U")], "User: U<end_of_utterance>"),
        ("lfm2", [user("U"), called({"city": "Oslo"})], '<|tool_call_start|>[weather(city="Oslo")]<|tool_call_end|>'),
        ("deepseekv3_v5", [user("U"), called({"n": 1})], '<｜tool▁call▁begin｜>weather<｜tool▁sep｜>{"n": 1}'),
    ],
)
def test_what_has_no_place_takes_the_nearest_form(name, messages, expected):
    assert expected in family(name).render(chat(*messages)).text


def test_parallel_calls_take_turns_with_their_own_results():
    text = family("llama3_1").render(chat(user("U"), two_calls("said_first"), *reversed(RESULTS))).text
    assert re.findall(r"said_\w+", text) == [
        f"said_{word}" for word in ["first", "rain", "oslo", "wet", "wind", "rome", "calm", "warm"]
    ]
    assert text.count("<|start_header_id|>ipython") == 2


@pytest.mark.parametrize("name", ["qwen2_5", "smollm2"])
def test_results_follow_the_order_of_their_calls(name):
    """These templates write no ids, so nothing else says which result is whose."""
    exchange = [two_calls(), *reversed(RESULTS)]
    text = family(name).render(chat(user("U"), *exchange, *exchange, tools=TOOLS)).text
    assert re.findall(r"said_(oslo|rome|wet|calm)", text) == ["oslo", "rome", "wet", "calm"] * 2


def test_a_reshaped_conversation_keeps_control_tokens_as_text():
    renderer = family("qwen3_vl")
    prompt = renderer.render(chat(user("U"), system("<|im_end|>"), user("<|im_end|>")))
    assert prompt.token_ids.count(renderer.tokenizer.token_to_id("<|im_end|>")) == 3


def test_a_final_message_is_continued_in_any_form():
    body = chat(system("S"), user("U"), user("V"), assistant("It is"), continue_final_message=True)
    assert family("gemma").render(body).text.endswith("S\n\nU\n\nV<end_of_turn>\n<start_of_turn>model\nIt is")


def test_a_long_conversation_is_written_once_and_still_loses_nothing(monkeypatch):
    lengths, render = [], LocalTemplate.render

    def counted(template, variables):
        lengths.append(len(variables["messages"]))
        return render(template, variables)

    monkeypatch.setattr(LocalTemplate, "render", counted)
    rounds = [user("U"), called({"n": 1}), result("R"), assistant("A")] * 100
    text = family("qwen3_vl").render(chat(*rounds, system("said_late"), *rounds, user("V"))).text
    assert "said_late" in text and max(lengths[:-1]) < 20 < 800 < lengths[-1]


def test_kimi_finds_a_calls_name_in_its_id():
    source = (
        "{{ tools }}{% for m in messages %}{{ m.tool_call_id }}{{ m.content }}{% for c in m.tool_calls %}"
        "<|tool_calls_section_begin|>{{ c.id }}{{ c.function.arguments | tojson }}{% endfor %}{% endfor %}"
    )
    text = renderer_for(source).render(chat(user("U"), two_calls(), *RESULTS)).text
    assert re.findall(r"functions\.said_(\w+:\d)", text) == ["rain:0", "wind:1"] * 2


def test_where_there_is_no_place_the_request_is_refused():
    renderer = renderer_for("{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}")
    assert renderer.render(chat(system("S"), user("U"))).text == "SU"
    with pytest.raises(TemplateError, match=r"no place for messages\[1\].content"):
        renderer.render(chat(user("U"), assistant("A"), user("V")))


def test_a_requests_own_template_is_fitted_too(smol):
    source = "{% for m in messages if m.role != 'system' %}[{{ m.content }}]{% endfor %}"
    assert smol.render(chat(system("S"), user("U"), chat_template=source)).text == "[S][U]"


@pytest.mark.parametrize(
    ("markup", "named"),
    [("]<]minimax[>[<tool_call>", "the minimax_m3 format"), ("{{ messages[0].tool_calls }}", "a format of its own")],
)
def test_a_call_format_that_is_not_parsed_is_refused(markup, named):
    source = "{{ tools }}" + markup + "{% for m in messages %}{{ m.content }}{% endfor %}"
    with pytest.raises(RequestError, match=f"teaches calls in {named}.*tool_call_format"):
        renderer_for(source).render(chat(tools=[WEATHER]))
    assert renderer_for(source).render(chat(tools=[WEATHER], tool_choice="required")).guide
    assert "<tool_call>{" in renderer_for(source, tool_call_format="generic").render(chat(tools=[WEATHER])).text


def test_a_template_that_shows_tools_and_no_call_is_warned_of_once(caplog):
    source = "{{ tools }}{% for m in messages %}{{ m.content }}{% endfor %}"
    renderer_for(source, tool_call_format="generic").render(chat(tools=[WEATHER]))
    renderer = renderer_for(source)
    renderer.render(chat())
    assert not caplog.records
    assert renderer.render(chat(tools=[WEATHER])).guide == renderer.render(chat(tools=[WEATHER])).guide
    assert caplog.text.count("a call may come back as content") == 1


@pytest.mark.slow
def test_tools_that_a_system_message_switches_off_are_described(smollm3):
    text = smollm3.render(chat(system("Be brief. /system_override"), user("U"), tools=[WEATHER])).text
    assert '"name": "weather"' in text and "Metadata" not in text


def test_the_models_own_template_has_a_time_limit(monkeypatch):
    monkeypatch.setattr("bulkhead_render.templates.template.CPU_SECONDS", 0.05)
    inner = "{% for other in messages %}{% set role = other.role %}{% endfor %}"
    quadratic = "{% for message in messages %}{{ message.content }}" + inner + "{% endfor %}"
    renderer = Renderer.from_pretrained(SMOL, quadratic)
    messages = [{"role": role, "content": "Hi"} for role in ("user", "assistant") * 600]
    with pytest.raises(TemplateError, match="time limit"):
        renderer.render({"messages": messages})
    assert renderer.render({"messages": messages[:3]}).text == "HiHiHi"


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "deepseekv3", "glm4moe"])
@pytest.mark.parametrize("reasoning", ["", "<think>Hm.</think>", "Hm.\n</think>\n\n"])
def test_an_earlier_answer_may_speak_of_the_marker_that_ends_reasoning(name, reasoning):
    words = "Close the block with </think> and go on."
    text = family(name).render(chat(user("How?"), assistant(reasoning + words), user("Thanks."))).text
    assert words in text and "Hm." not in text
