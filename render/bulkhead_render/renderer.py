"""The one pipeline from a chat request to a prompt, for serving, routing and token counting alike."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from bulkhead_render.checkpoint import Checkpoint, load_checkpoint
from bulkhead_render.encoder import Encoder, check_length
from bulkhead_render.errors import HarmonyConversionError, RequestError, TemplateError
from bulkhead_render.families.profiles import PROFILES, choose_profile
from bulkhead_render.inputs import clean_text, shown
from bulkhead_render.options import RenderOptions
from bulkhead_render.prompt import Prompt
from bulkhead_render.request.chat import ChatRequest, parse_request
from bulkhead_render.templates.templated import TemplatedChat

if TYPE_CHECKING:
    from bulkhead_render.harmony.chat import HarmonyChat

Body = ChatRequest | Mapping[str, Any] | str | bytes

_PIPELINE_VERSION = 1
"""In the fingerprint: raise it with any change to the ids that a request gets in every family."""


class Renderer:
    """Safe to call from several threads. Every fault of a request is a RenderError."""

    def __init__(self, checkpoint: Checkpoint, options: RenderOptions) -> None:
        from tokenizers import Tokenizer

        self.options = options
        self.tokenizer = Tokenizer.from_str(checkpoint.tokenizer_json)
        self._context_length = checkpoint.context_length
        self._profile = (
            PROFILES[options.family] if options.family else choose_profile(checkpoint.model_type, checkpoint.multimodal)
        )
        self._encoder = Encoder(self.tokenizer, options.chat_template or "".join(checkpoint.templates.values()))
        self._templated = TemplatedChat(checkpoint, self._encoder, self._profile, options)
        self._harmony: HarmonyChat | None = None
        added = self._encoder.added_tokens
        eos_ids = checkpoint.eos_ids + [added[token] for token in self._profile.end_tokens if token in added]
        if options.tool_call_format == "harmony" or (self._profile.name == "gpt_oss" and not options.tool_call_format):
            from bulkhead_render.harmony import chat as harmony

            self._harmony = harmony.HarmonyChat(options)
            eos_ids += self._harmony.eos_ids
        self.eos_token_ids = tuple(dict.fromkeys(eos_ids))
        deciders = [
            _PIPELINE_VERSION,
            checkpoint.tokenizer_json,
            checkpoint.templates,
            checkpoint.special_tokens,
            # What the profile does to a prompt, not its name: a tokenizer saved without its config still matches.
            asdict(replace(self._profile, name="", model_types=(), end_tokens=())),
            self._harmony is not None,
            asdict(options),
        ]
        self.fingerprint = hashlib.sha256(json.dumps(deciders, sort_keys=True).encode()).hexdigest()

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        chat_template: str | None = None,
        *,
        revision: str | None = None,
        **options: Any,
    ) -> "Renderer":
        """Load the tokenizer of a hub model or a folder, and no weights. `options` are those of RenderOptions."""
        render_options = RenderOptions(chat_template=chat_template, **options)
        return cls(load_checkpoint(os.fspath(name), revision), render_options)

    def render(self, body: Body) -> Prompt:
        """The exact prompt, with the guide and the parser for its answer."""
        request = self._admitted(body)
        self._check_servable(request)
        if self._harmony:
            token_ids = self._harmony.render(request)
            return self._harmony.prompt(request, self._harmony.decode(token_ids), token_ids)
        return self._templated.prompt(request, *self._through_template(request))

    def estimate(self, body: Body) -> Prompt:
        """A prompt for its length only: media is left out, and what the family would refuse is counted anyway."""
        request = self._admitted(body)
        if self._harmony:
            try:
                token_ids = self._harmony.render(request)
                return Prompt(self._harmony.decode(token_ids), token_ids, exact=False)
            except HarmonyConversionError:
                if self._templated.source(request) is None:
                    raise
        return Prompt(*self._through_template(request), exact=False)

    def count(self, body: Body) -> Prompt:
        """The exact prompt where there is one, else the estimate."""
        request = self._admitted(body)
        try:
            return self.render(request)
        except RequestError:
            return self.estimate(request)

    def adopt(self, body: Body, token_ids: Sequence[int]) -> Prompt:
        """The prompt for ids that a renderer with the same fingerprint made of `body`. No template runs."""
        request = self._admitted(body)
        self._check_servable(request)
        ids = list(token_ids)
        if not ids or min(ids) < 0 or max(ids) >= 1 << 31:
            raise RequestError(f"input_ids must be one or more token ids, not {shown(ids)}")
        if self._harmony:
            return self._harmony.prompt(request, self._harmony.decode(ids), ids)
        return self._templated.prompt(request, self.tokenizer.decode(ids, skip_special_tokens=False), ids)

    def encode(self, text: str) -> list[int]:
        """The ids of a raw completion prompt. The tokenizer adds its special tokens, but never a second BOS."""
        self._check_fit(len(text))
        ids = self._encoder.encode(clean_text(text), add_special_tokens=True)
        if len(ids) > 1 and ids[0] == ids[1] and ids[:1] == self._encoder.encode("", add_special_tokens=True)[:1]:
            return ids[1:]
        return ids

    def close(self) -> None:
        """End the processes in which requests' own templates run."""
        self._templated.close()

    def _admitted(self, body: Body) -> ChatRequest:
        """The request, after the checks that hold for an estimate too."""
        request = body if isinstance(body, ChatRequest) else parse_request(body)
        if request.chat_template is not None:
            self.options.check_request_template()
        self._check_arguments(request)
        # Templates may drop parts of the assistant's turns, so those do not count yet.
        length = sum(len(message.text) for message in request.messages if message.role != "assistant")
        self._check_fit(length)
        return request

    def _check_servable(self, request: ChatRequest) -> None:
        self._profile.check(request)
        if self._harmony:
            self._harmony.check(request)
        for index, message in enumerate(request.messages):
            if message.media:
                kind = shown(message.media[0])
                raise RequestError(f"messages[{index}].content has a part of type {kind}; this model takes only text")

    def _check_arguments(self, request: ChatRequest) -> None:
        if self._profile.text_arguments or self.options.allow_text_tool_arguments:
            return
        for index, message in enumerate(request.messages):
            for position, call in enumerate(message.tool_calls):
                if isinstance(call.arguments, str):
                    path = f"messages[{index}].tool_calls[{position}].function.arguments"
                    raise RequestError(f"{path} must be a JSON object, not {shown(call.arguments)}")

    def _check_fit(self, length: int) -> None:
        """Refuse, without the cost of tokenising it, a text that even the longest tokens could not fit."""
        context = self._context_length
        if context and length > context * self._encoder.longest_token:
            raise RequestError(f"the prompt is too long: {length} characters cannot fit a context of {context} tokens")
        check_length(length)

    def _through_template(self, request: ChatRequest) -> tuple[str, list[int]]:
        text = self._templated.text(request)
        if not text:
            raise TemplateError("the template wrote an empty prompt")
        self._check_fit(len(text))
        if self.options.escape_control_tokens:
            return self._encoder.encode_escaped(text)
        return text, self._encoder.encode(text)
