"""The prompts of models that have a chat template, and how their answers are guided and read."""

import logging
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from bulkhead_render.checkpoint import Checkpoint
from bulkhead_render.encoder import Encoder, Escaper
from bulkhead_render.errors import TemplateError
from bulkhead_render.families.call_guides import calls_guide, check_names, unambiguous
from bulkhead_render.families.profiles import Profile
from bulkhead_render.guide import Reasoning
from bulkhead_render.inputs import map_strings, shown
from bulkhead_render.options import RenderOptions
from bulkhead_render.parsing.answer import AnswerParser
from bulkhead_render.parsing.call_formats import GENERIC, choose_format
from bulkhead_render.parsing.parsers import CallParser, ContentParser, ReasoningParser
from bulkhead_render.prompt import Prompt
from bulkhead_render.request.chat import THINKING_SWITCHES, ChatRequest
from bulkhead_render.request.messages import Message
from bulkhead_render.templates.conversation import escaped, template_message, with_tools_as_text
from bulkhead_render.templates.sandbox import Sandbox, SandboxedTemplate
from bulkhead_render.templates.template import LocalTemplate, Template, TemplateFacts

logger = logging.getLogger(__name__)

_CUT_HERE = "CONTINUE_FINAL_MESSAGE_TAG "  # transformers' word, so that even a template that slices text agrees


def check_kwargs(request: ChatRequest, known: Collection[str], strict: bool) -> None:
    unused = [key for key in request.template_kwargs if key not in known and key not in THINKING_SWITCHES]
    if not unused:
        return
    reason = f"chat_template_kwargs has {', '.join(map(shown, unused[:10]))}, which this template never reads"
    if strict:
        raise TemplateError(reason)
    logger.warning("%s", reason)


class TemplatedChat:
    def __init__(self, checkpoint: Checkpoint, encoder: Encoder, profile: Profile, options: RenderOptions) -> None:
        self._encoder = encoder
        self._profile = profile
        self._options = options
        self._special_tokens = checkpoint.special_tokens
        self._sources = checkpoint.templates
        self._compiled: dict[str, LocalTemplate] = {}
        self._sandbox = Sandbox()
        if options.chat_template:
            self._sources = {"default": options.chat_template.removeprefix("\ufeff")}
            self._template(self._sources["default"], from_request=False)  # the operator's fault, so found at the start
        # The model writes its markers, and a system prompt may teach them. From anyone else they are only text.
        markers = {marker for source in self._sources.values() for marker in self._markers(source)}
        self._escape = Escaper(encoder.control_tokens)
        self._escape_own_words = Escaper(encoder.special_tokens - markers)

    def close(self) -> None:
        self._sandbox.close()

    def source(self, request: ChatRequest) -> str | None:
        variant = "tool_use" if request.tools and "tool_use" in self._sources else "default"
        return request.chat_template or self._sources.get(variant)

    def text(self, request: ChatRequest) -> str:
        """The template's output, to be given to `Encoder.encode_escaped` where control tokens are escaped."""
        source = self.source(request)
        if source is None:
            raise TemplateError(
                "this model has no chat template; give it one with --chat-template, or send a text prompt"
            )
        template = self._template(source, from_request=request.chat_template is not None)
        check_kwargs(request, template.facts.variables, self._options.strict_template_kwargs)
        variables = self._variables(request, template.facts, source)
        if request.continue_final_message:
            return _continued(template, variables)
        return template.render(variables)

    def prompt(self, request: ChatRequest, text: str, token_ids: list[int]) -> Prompt:
        """Add the guide and the parser. No template runs for this, so it also serves ids that were made elsewhere."""
        source = self.source(request) or ""
        choice, guide = request.tool_choice, request.guide
        spelling = unambiguous(choose_format(self._options.tool_call_format, source), request)
        prefill = request.messages[-1].text if request.continue_final_message else ""
        reasoning = _reasoning(self._profile.reasoning_markers(source), text, prefill)
        spelt = ((reasoning.open, reasoning.close) if reasoning else ()) + (spelling.tokens if choice.allowed else ())
        markers = tuple(marker for marker in spelt if marker in self._encoder.added_tokens)
        if choice.allowed:
            check_names(choice.allowed, spelt)
            guide = calls_guide(request, spelling)
        if guide and spelt:
            guide = replace(guide, reasoning=reasoning, markers=markers)

        def parser() -> AnswerParser:
            answer = CallParser(spelling, choice, guide.free_text) if guide and choice.allowed else ContentParser()
            return ReasoningParser(reasoning, answer, guided=guide is not None) if reasoning else answer

        return Prompt(text, token_ids, exact=True, guide=guide, markers=markers, parser=parser, reasoning=reasoning)

    def reasoning_after(self, text: str) -> Reasoning | None:
        """For a prompt that the client wrote itself."""
        return _reasoning(self._profile.reasoning_markers(self._sources.get("default", "")), text, "")

    def _markers(self, source: str) -> Iterable[str]:
        yield from self._profile.reasoning_markers(source) or ()
        yield from choose_format(self._options.tool_call_format, source).tokens

    def _template(self, source: str, from_request: bool) -> Template:
        if source.endswith((".jinja", ".jinja2", ".j2")) and "{" not in source:
            raise TemplateError(f"chat_template must be a Jinja template's text, not a file's name: {shown(source)}")
        if from_request:
            return SandboxedTemplate(source, self._sandbox)
        if source not in self._compiled:
            self._compiled[source] = LocalTemplate(source)
        return self._compiled[source]

    def _variables(self, request: ChatRequest, facts: TemplateFacts, source: str) -> dict[str, Any]:
        messages: Sequence[Message] = request.messages
        functions = [tool.function for tool in request.tools]
        kwargs = dict(request.template_kwargs)
        if self._options.escape_control_tokens:
            messages = [
                escaped(message, self._escape if message.role in ("user", "tool") else self._escape_own_words)
                for message in messages
            ]
            functions = map_strings(functions, self._escape)
            kwargs |= {key: map_strings(kwargs[key], self._escape) for key in kwargs.keys() - self._special_tokens}
        spelling = choose_format(self._options.tool_call_format, source)
        if functions and ("tools" not in facts.variables or self._options.tool_call_format == "generic"):
            messages = with_tools_as_text(messages, functions if request.tool_choice.allowed else [], spelling)
            functions = []
        elif functions and spelling == GENERIC:
            _warn_of_unknown_format()
        # A processor hands its template nothing but parts, so such a template need not cope with strings.
        always_parts = self._profile.built_by_processor and not facts.tests_for_strings
        return {
            **self._special_tokens,
            "documents": None,
            **self._profile.derived_kwargs(request),
            **kwargs,
            "messages": [template_message(message, facts, spelling, always_parts) for message in messages],
            "tools": [{"type": "function", "function": function} for function in functions] or None,
            "add_generation_prompt": request.add_generation_prompt,
        }


@cache
def _warn_of_unknown_format() -> None:
    logger.warning(
        "the chat template teaches a tool-call format that is not parsed, so under tool_choice auto a call may come "
        "back as content; set the option tool_call_format to generic"
    )


def _continued(template: Template, variables: dict[str, Any]) -> str:
    """The prompt up to the end of the final message's text, without whatever the template closes a turn with."""
    final = variables["messages"][-1]
    holder, key = (final, "content") if isinstance(final["content"], str) else (final["content"][-1], "text")
    words = holder[key].strip()
    holder[key] += _CUT_HERE
    text, found, rest = template.render(variables).rpartition(_CUT_HERE.strip())
    if not found or words not in text:
        raise TemplateError("continue_final_message is set, but the template does not write the final message as it is")
    return text if rest.startswith(" ") else text.rstrip()  # a template that trims the message trims the prefill too


def _reasoning(markers: tuple[str, str] | None, text: str, prefill: str) -> Reasoning | None:
    """Whether the answer starts inside a thinking block, may open one, or comes after it, by how the prompt ends."""
    if markers is None:
        return None
    opening, closing = markers
    text = text.rstrip()
    if text.endswith(opening) or prefill.rfind(opening) > prefill.rfind(closing):
        return Reasoning(opening, closing, opened=True)
    if text.endswith(closing) or prefill.strip():
        return None
    return Reasoning(opening, closing, opened=False)
