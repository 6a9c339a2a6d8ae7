"""The prompts of models that have a chat template."""

import logging
from collections.abc import Collection
from functools import partial
from typing import Any

from bulkhead_render.checkpoint import Checkpoint
from bulkhead_render.encoder import Encoder, Escaper
from bulkhead_render.errors import TemplateError
from bulkhead_render.families.dialects import Dialect, choose_dialect
from bulkhead_render.families.profiles import Profile
from bulkhead_render.guide import Reasoning
from bulkhead_render.inputs import map_strings, shown
from bulkhead_render.options import RenderOptions
from bulkhead_render.parsing.call_formats import CallFormat
from bulkhead_render.prompt import Prompt
from bulkhead_render.request.chat import THINKING_SWITCHES, ChatRequest
from bulkhead_render.templates.answering import answered_prompt, reasoning_after
from bulkhead_render.templates.conversation import escaped, template_message, with_closings_as_text
from bulkhead_render.templates.fitting import Conversation, fitted
from bulkhead_render.templates.images import written_with_images
from bulkhead_render.templates.reshaping import (
    with_calls_as_text,
    with_named_ids,
    with_results_as_text,
    with_results_in_order,
    with_tools_described,
)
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
        self._warned = False
        if options.chat_template:
            self._sources = {"default": options.chat_template.removeprefix("\ufeff")}
            self._template(self._sources["default"], from_request=False)  # the operator's fault, so found at the start
        self._dialects = {
            source: choose_dialect(source, profile, options.tool_call_format) for source in self._sources.values()
        }
        # The model writes its markers, and a system prompt may teach them. From anyone else they are only text.
        markers = encoder.added_tokens_in(text for dialect in self._dialects.values() for text in dialect.markup)
        self._escape = Escaper(encoder.control_tokens)
        self._escape_own_words = Escaper(encoder.special_tokens.difference(markers))
        self._escape_data = Escaper(encoder.special_tokens)

    def close(self) -> None:
        self._sandbox.close()

    def source(self, request: ChatRequest) -> str | None:
        variant = "tool_use" if request.tools and "tool_use" in self._sources else "default"
        return request.chat_template or self._sources.get(variant)

    def text(self, request: ChatRequest, image_placeholder: str | None = None) -> str:
        """The template's output, to be given to `Encoder.encode_escaped` where control tokens are escaped.

        With `image_placeholder`, the request has marks of images, and so has the output.
        """
        source = self.source(request)
        if source is None:
            raise TemplateError(
                "this model has no chat template; give it one with --chat-template, or send a text prompt"
            )
        template = self._template(source, from_request=request.chat_template is not None)
        check_kwargs(request, template.facts.variables, self._options.strict_template_kwargs)
        dialect = self._dialect(source)
        spelling = dialect.spellings[0]
        variables = partial(self._variables, request, template.facts, spelling, self._kwargs(request))
        conversation = self._conversation(request, template.facts, dialect)
        if "messages" in template.facts.variables:
            conversation = fitted(conversation, spelling, lambda form: template.render(variables(form)))
        write = partial(_continued, template) if request.continue_final_message else template.render
        if image_placeholder:
            return written_with_images(variables(conversation), write, template.render, image_placeholder)
        return write(variables(conversation))

    def prompt(self, request: ChatRequest, text: str, token_ids: list[int]) -> Prompt:
        """Add the guide and the parser. No template runs for this, so it also serves ids that were made elsewhere."""
        dialect = self._dialect(self.source(request) or "")
        if dialect.guessed and request.tool_choice.allowed and not self._warned:
            self._warned = True
            logger.warning(
                "the chat template shows tools but no call format that is known, so under tool_choice auto "
                "a call may come back as content; set the option tool_call_format, for example to generic"
            )
        return answered_prompt(request, dialect, self._encoder, text, token_ids)

    def reasoning_after(self, text: str) -> Reasoning | None:
        """For a prompt that the client wrote itself."""
        return reasoning_after(self._dialect(self._sources.get("default", "")).frame, text)

    def _dialect(self, source: str) -> Dialect:
        return self._dialects.get(source) or choose_dialect(source, self._profile, self._options.tool_call_format)

    def _template(self, source: str, from_request: bool) -> Template:
        if source.endswith((".jinja", ".jinja2", ".j2")) and "{" not in source:
            raise TemplateError(f"chat_template must be a Jinja template's text, not a file's name: {shown(source)}")
        if from_request:
            return SandboxedTemplate(source, self._sandbox)
        if source not in self._compiled:
            self._compiled[source] = LocalTemplate(source)
        return self._compiled[source]

    def _conversation(self, request: ChatRequest, facts: TemplateFacts, dialect: Dialect) -> Conversation:
        messages, spelling = with_results_in_order(request.messages), dialect.spellings[0]
        functions = [tool.function for tool in request.tools]
        if self._options.escape_control_tokens:
            escapers = dict.fromkeys(("user", "tool"), self._escape)
            own_words, data = self._escape_own_words, self._escape_data
            messages = [escaped(each, escapers.get(each.role, own_words), data) for each in messages]
            if think := dialect.frame.think:
                finished = len(messages) - 1 if request.continue_final_message else len(messages)
                messages[:finished] = [
                    with_closings_as_text(each, *think) if each.role == "assistant" else each
                    for each in messages[:finished]
                ]
            functions = map_strings(functions, self._escape)
        if not functions or ("tools" in facts.variables and self._options.tool_call_format != "generic"):
            return Conversation(messages, functions)
        messages = with_results_as_text(with_calls_as_text(messages, spelling))
        if request.tool_choice.allowed:
            messages = with_tools_described(messages, functions, spelling)
        return Conversation(messages, [])

    def _kwargs(self, request: ChatRequest) -> dict[str, Any]:
        kwargs = dict(request.template_kwargs)
        if self._options.escape_control_tokens:
            kwargs |= {key: map_strings(kwargs[key], self._escape) for key in kwargs.keys() - self._special_tokens}
        return {**self._special_tokens, "documents": None, **self._profile.derived_kwargs(request), **kwargs}

    def _variables(
        self,
        request: ChatRequest,
        facts: TemplateFacts,
        spelling: CallFormat,
        kwargs: dict[str, Any],
        conversation: Conversation,
    ) -> dict[str, Any]:
        messages = with_named_ids(conversation.messages) if spelling.ids == "named" else conversation.messages
        # A processor hands its template nothing but parts, so such a template need not cope with strings.
        always_parts = self._profile.built_by_processor and not facts.tests_for_strings
        return {
            **kwargs,
            "messages": [template_message(message, facts, spelling, always_parts) for message in messages],
            "tools": [{"type": "function", "function": function} for function in conversation.functions] or None,
            "add_generation_prompt": request.add_generation_prompt,
        }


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
