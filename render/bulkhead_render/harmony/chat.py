"""The prompts of gpt-oss, which `openai-harmony` turns into ids directly, and the guides for its channels."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import date
from functools import partial
from itertools import takewhile

import openai_harmony as harmony
from openai_harmony import Role

from bulkhead_render.encoder import check_length
from bulkhead_render.errors import HarmonyConversionError, RequestError, TemplateError
from bulkhead_render.families.call_guides import (
    Format,
    arguments_format,
    check_names,
    content_format,
    either,
    literal,
    optional,
    sequence,
    tag,
    tag_guide,
)
from bulkhead_render.guide import Guide, Reasoning
from bulkhead_render.harmony.parser import MARKERS, HarmonyParser
from bulkhead_render.inputs import as_text, shown, strings_in
from bulkhead_render.options import RenderOptions
from bulkhead_render.prompt import Prompt
from bulkhead_render.request.chat import ChatRequest
from bulkhead_render.request.messages import Message
from bulkhead_render.templates.templated import check_kwargs

MAX_RUN = 20_000
"""Harmony's tokenizer takes quadratic time in a run of letters, or of spaces and signs, and panics on a huge one."""

_LETTER = r"[^\x00-@\[-`{-\x7f\s\u3001\u3002\uff0c]"
_RUNS = [re.compile(f"(?<!{kind}){kind}{{256,}}") for kind in (_LETTER, r"[\W_]")]
_EFFORTS = {
    **dict.fromkeys(("none", "minimal", "low"), harmony.ReasoningEffort.LOW),
    "medium": harmony.ReasoningEffort.MEDIUM,
    **dict.fromkeys(("high", "xhigh", "max"), harmony.ReasoningEffort.HIGH),
}
_KWARGS = ("reasoning_effort", "model_identity")


class HarmonyChat:
    def __init__(self, options: RenderOptions) -> None:
        try:
            self._encoding = harmony.load_harmony_encoding(harmony.HarmonyEncodingName.HARMONY_GPT_OSS)
        except harmony.HarmonyError as error:
            raise OSError(
                f"cannot load the Harmony vocabulary ({error}); without a network, "
                "put o200k_base.tiktoken in the folder that TIKTOKEN_ENCODINGS_BASE names"
            ) from error
        self._strict_kwargs = options.strict_template_kwargs
        self.eos_ids = sorted(self._encoding.stop_tokens_for_assistant_actions())

    def check(self, request: ChatRequest) -> None:
        """Refuse what Harmony cannot be served. An estimate skips this."""
        if request.chat_template is not None:
            raise RequestError("chat_template has no effect on this model, whose prompts Harmony builds")
        if request.reasoning_effort == "none":
            raise RequestError("reasoning_effort cannot be none: this model always reasons")
        if request.continue_final_message and request.tool_choice.forced:
            raise RequestError("tool_choice cannot force a call inside the message that continue_final_message opens")
        check_names(request.tools, (" ", "<|"))

    def render(self, request: ChatRequest) -> list[int]:
        conversation = harmony.Conversation.from_messages(list(_conversation(request)))
        check_kwargs(request, _KWARGS, self._strict_kwargs)
        _check_cost(conversation)
        config = harmony.RenderConversationConfig(auto_drop_analysis=False)
        try:
            if request.add_generation_prompt:
                return self._encoding.render_conversation_for_completion(conversation, Role.ASSISTANT, config)
            token_ids = self._encoding.render_conversation(conversation, config)
        except (harmony.HarmonyError, ValueError) as error:  # ValueError: a schema nests deeper than it reads
            raise HarmonyConversionError(f"Harmony cannot render these messages and tools: {error}") from error
        return token_ids[:-1] if request.continue_final_message else token_ids

    def decode(self, token_ids: list[int]) -> str:
        try:
            return self._encoding.decode(token_ids)
        except harmony.HarmonyError as error:
            raise RequestError(f"input_ids are not Harmony's: {error}") from error

    def prompt(self, request: ChatRequest, text: str, token_ids: list[int]) -> Prompt:
        names = frozenset(tool.name for tool in request.tool_choice.allowed)
        parser = partial(HarmonyParser, self._encoding, names, in_final=request.continue_final_message)
        # Without tools, the model is taken to its final answer. With them, the guide allows no more reasoning.
        cutoff = "<|end|><|start|>assistant" + ("" if names else "<|channel|>final<|message|>")
        analysis = Reasoning("<|channel|>analysis<|message|>", "<|end|>", opened=False, cutoff=cutoff)
        prompt = Prompt(text, token_ids, exact=True, guide=_guide(request), markers=MARKERS, format_parser=parser)
        return prompt if request.continue_final_message else replace(prompt, reasoning=analysis)


def _conversation(request: ChatRequest) -> Iterator[harmony.Message]:
    messages = request.messages
    if request.continue_final_message and (messages[-1].role != "assistant" or messages[-1].tool_calls):
        raise HarmonyConversionError("continue_final_message needs a last message of the assistant, without calls")
    yield harmony.Message.from_role_and_content(Role.SYSTEM, _system(request))
    leading = list(takewhile(lambda message: message.role in ("system", "developer"), messages))
    if leading or request.tools:
        yield harmony.Message.from_role_and_content(Role.DEVELOPER, _developer(leading, request))
    # The model was trained to see its reasoning only until it has given the final answer that came of it.
    finished = messages[:-1] if request.continue_final_message else messages
    answers = (index for index, each in enumerate(finished) if each.role == "assistant" and not each.tool_calls)
    last_answer = max(answers, default=-1)
    names: dict[str | None, str] = {}
    for index, message in enumerate(messages[len(leading) :], len(leading)):
        if message.role == "assistant":
            names |= {call.id: call.name for call in message.tool_calls}
            yield from _assistant(message, with_reasoning=index > last_answer)
        elif message.role == "tool":
            if message.tool_call_id not in names:
                path, call_id = f"messages[{index}].tool_call_id", shown(message.tool_call_id)
                raise HarmonyConversionError(f"{path} is {call_id}, which no earlier tool call has")
            author = harmony.Author.new(Role.TOOL, f"functions.{names[message.tool_call_id]}")
            result = harmony.Message.from_author_and_content(author, message.text)
            yield result.with_channel("commentary").with_recipient("assistant")
        else:
            role = Role.USER if message.role == "user" else Role.DEVELOPER
            yield harmony.Message.from_role_and_content(role, message.text)


def _system(request: ChatRequest) -> harmony.SystemContent:
    kwargs = request.template_kwargs
    effort = kwargs.get("reasoning_effort") or request.reasoning_effort or "medium"
    if not isinstance(effort, str) or effort not in _EFFORTS:
        raise TemplateError(f"chat_template_kwargs.reasoning_effort must be low, medium or high, not {shown(effort)}")
    system = harmony.SystemContent(reasoning_effort=_EFFORTS[effort], conversation_start_date=date.today().isoformat())
    if kwargs.get("model_identity") is not None:
        system.model_identity = as_text(kwargs["model_identity"], "chat_template_kwargs.model_identity")
    return system


def _developer(instructions: Sequence[Message], request: ChatRequest) -> harmony.DeveloperContent:
    developer = harmony.DeveloperContent(instructions="\n\n".join(message.text for message in instructions) or None)
    tools = [
        harmony.ToolDescription.new(tool.name, tool.function.get("description", ""), tool.function.get("parameters"))
        for tool in request.tools
    ]
    return developer.with_function_tools(tools) if tools else developer


def _assistant(message: Message, with_reasoning: bool) -> Iterator[harmony.Message]:
    def said(channel: str, text: str) -> harmony.Message:
        return harmony.Message.from_role_and_content(Role.ASSISTANT, text).with_channel(channel)

    if message.reasoning and with_reasoning:
        yield said("analysis", message.reasoning)
    if not message.tool_calls:
        yield said("final", message.text)
    elif message.text:
        yield said("commentary", message.text)
    for call in message.tool_calls:
        arguments = said("commentary", call.arguments_text)
        yield arguments.with_recipient(f"functions.{call.name}").with_content_type("<|constrain|>json")


def _check_cost(conversation: harmony.Conversation) -> None:
    texts = strings_in(conversation.to_dict())
    check_length(sum(map(len, texts)))
    runs = (len(run.encode()) for text in texts if len(text) >= 256 for kind in _RUNS for run in kind.findall(text))
    if sum(length**2 for length in runs) > MAX_RUN**2:
        raise HarmonyConversionError(
            f"the messages hold unbroken runs of letters, spaces or signs that cost more than one of {MAX_RUN} bytes"
        )


def _guide(request: ChatRequest) -> Guide | None:
    """Reasoning if the model wants it, and then one call or the final answer. Their end tokens are the EOS."""
    choice = request.tool_choice
    if request.continue_final_message or not (request.guide or choice.allowed):
        return request.guide
    before = [_optional_message("analysis")]
    endings = [sequence(_call_header(tool.name), arguments_format(tool, request)) for tool in choice.allowed]
    if not choice.forced:
        content = content_format(request.guide) if request.guide else {"type": "any_text"}
        endings.append(sequence(literal("<|channel|>final<|message|>"), content))
        if not request.guide:
            before.append(_optional_message("commentary"))
    return tag_guide(sequence(*before, either(*endings)), request, MARKERS)


def _call_header(name: str) -> Format:
    """The recipient may come after the channel or before it."""
    channel, recipient = "<|channel|>commentary", f" to=functions.{name}"
    body = " <|constrain|>json<|message|>"
    return either(literal(channel + recipient + body), literal(recipient + channel + body))


def _optional_message(channel: str) -> Format:
    message = tag(f"<|channel|>{channel}<|message|>", {"type": "any_text"}, "<|end|>")
    return optional(sequence(message, literal("<|start|>assistant")))
