"""The one pipeline from a chat request to a prompt, for serving, routing and token counting alike."""

import hashlib
import json
import math
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import takewhile
from typing import TYPE_CHECKING, Any, NamedTuple

from bulkhead_render.answers import with_chat_answer, with_leading_space
from bulkhead_render.checkpoint import Checkpoint, load_checkpoint
from bulkhead_render.encoder import Encoder, check_length
from bulkhead_render.errors import (
    ContextLengthError,
    HarmonyConversionError,
    ImageError,
    RenderError,
    RequestError,
    TemplateError,
)
from bulkhead_render.families.profiles import PROFILES, choose_profile
from bulkhead_render.guide import Guide
from bulkhead_render.images.marks import MARK, numbers_in, with_marks
from bulkhead_render.images.reader import ImageReader
from bulkhead_render.inputs import clean_text, shown
from bulkhead_render.options import RenderOptions
from bulkhead_render.prompt import Prompt, PromptImage
from bulkhead_render.request.chat import ChatRequest, parse_request
from bulkhead_render.request.images import IMAGE_TYPES, ImageSource
from bulkhead_render.request.messages import Message, check_results_have_calls
from bulkhead_render.request.schema_listing import full_listing, missing_listing, with_listing
from bulkhead_render.request.truncation import ANSWER_TOKENS, Truncation
from bulkhead_render.templates.templated import TemplatedChat

if TYPE_CHECKING:
    from bulkhead_render.harmony.chat import HarmonyChat

Body = ChatRequest | Mapping[str, Any] | str | bytes

_ANYONE = Message("user", "\N{LINEAR B SYLLABLE B008 A}")
"""Stands for a conversation. No real one begins like it."""
_PIPELINE_VERSION = 4
"""In the fingerprint: raise it with any change to the ids that a request gets in every family."""


class _Written(NamedTuple):
    text: str
    token_ids: list[int]
    images: tuple[PromptImage, ...] = ()


class Renderer:
    """Safe to call from several threads. Every fault of a request is a RenderError."""

    def __init__(self, checkpoint: Checkpoint, options: RenderOptions) -> None:
        from tokenizers import Tokenizer

        self.options = options
        self.tokenizer = Tokenizer.from_str(checkpoint.tokenizer_json)
        self._context_length = checkpoint.context_length
        self.served_context = min(filter(None, [checkpoint.context_length, options.max_model_len]), default=math.inf)
        self.generation_config = checkpoint.generation_config
        self._profile = (
            PROFILES[options.family] if options.family else choose_profile(checkpoint.model_type, checkpoint.multimodal)
        )
        self._encoder = Encoder(self.tokenizer, options.chat_template or "".join(checkpoint.templates.values()))
        self._bos = self._encoder.encode("", add_special_tokens=True)[:1]
        self._templated = TemplatedChat(checkpoint, self._encoder, self._profile, options)
        self.images = ImageReader(checkpoint.vision, options) if checkpoint.vision else None
        """None for a model that takes only text."""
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
            options.model_dump(),
            checkpoint.vision and (checkpoint.vision.image_token_id, checkpoint.vision.processor_files),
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

    def render(self, body: Body, scope: Hashable = None) -> Prompt:
        """The exact prompt, with the guide and the parser for its answer.

        What it has worked out for an image is reused only within one `scope`, so that its speed tells others nothing.
        """
        request = self._admitted(body)
        self._check_servable(request)
        if self.images and request.images:
            images = self.images.read([part.source() for part in request.images], scope)
            written = self._with_schema(with_marks(request), partial(self._with_images, self.images, images))
        else:
            written = self._with_schema(request, self._exact)
        prompt = replace(self._prompt(request, written.text, written.token_ids), images=written.images)
        return self._truncated_chat(prompt, request)

    def estimate(self, body: Body) -> Prompt:
        """A prompt for its length only: media is left out, and what the family would refuse is counted anyway."""
        text, token_ids, _ = self._with_schema(request := self._admitted(body), self._estimated)
        return self._truncated_chat(Prompt(text, token_ids, exact=False), request)

    def count(self, body: Body, scope: Hashable = None) -> Prompt:
        """The exact prompt where there is one, else the estimate."""
        request = self._admitted(body)
        try:
            return self.render(request, scope)
        except ImageError:
            raise
        except RequestError:
            return self.estimate(request)

    def adopt(self, body: Body, token_ids: Sequence[int]) -> Prompt:
        """The prompt for ids that a renderer with the same fingerprint made of `body`.

        No template runs, unless the request is truncated, or has images, which must be read anyway.
        """
        request = self._admitted(body)
        if request.images or request.truncation:
            return self.render(request)
        self._check_servable(request)
        ids = list(token_ids)
        if not ids or min(ids) < 0 or max(ids) >= 1 << 31:
            raise RequestError(f"input_ids must be one or more token ids, not {shown(ids)}")
        return self._prompt(request, self.decode(ids), ids)

    def shared_length(self, request: ChatRequest, token_ids: Sequence[int]) -> int:
        """How many of a prompt's first ids follow from only its tools and leading system and developer messages."""
        if request.chat_template is not None:
            return 0
        leading = takewhile(lambda message: message.role in ("system", "developer"), request.messages)
        # A kwarg with text, such as `documents`, may be the user's.
        switches = {key: value for key, value in request.template_kwargs.items() if isinstance(value, bool)}
        bare = replace(request, messages=(*leading, _ANYONE), template_kwargs=switches, continue_final_message=False)
        try:
            pairs = zip(self._exact(bare).token_ids, token_ids, strict=False)
        except RenderError:
            return 0
        return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))

    def complete(
        self,
        prompt: str | list[int],
        guide: Guide | None = None,
        show_schema: str | None = None,
        images: Sequence[ImageSource] = (),
        scope: Hashable = None,
        truncation: Truncation | None = None,
    ) -> Prompt:
        """A raw completion prompt, as text or ids. It is the client's own, so only "always" adds the schema to it.

        For each of `images`, the text has the model's placeholder. `truncation` cuts the ids, and not the text.
        """
        if images:
            return self._truncated(self._complete_with_images(prompt, guide, show_schema, images, scope), truncation)
        listing = full_listing(guide) + "\n\n" if guide and show_schema == "always" else ""
        if isinstance(prompt, str):
            text, ids = clean_text(prompt), self.encode(listing + prompt, may_overflow=bool(truncation))
        elif listing:
            raise RequestError("show_schema cannot be always for a prompt of token ids")
        else:
            # Ids outside the vocabulary are for the engine to refuse.
            text, ids = self.tokenizer.decode([id for id in prompt if id >= 0], skip_special_tokens=False), prompt
        if guide:
            quoting = guide.quoting((text,))
            whole = Prompt(
                listing + text, ids, exact=True, guide=quoting, content_guide=guide, listing_length=len(listing)
            )
        else:
            whole = Prompt(text, ids, exact=True, reasoning=self._templated.reasoning_after(text))
        return self._truncated(whole, truncation)

    def encode(self, text: str, may_overflow: bool = False, add_special_tokens: bool = True) -> list[int]:
        """The ids of a raw completion prompt. The tokenizer adds its special tokens, but never a second BOS."""
        self._check_fit(len(text), may_overflow)
        ids = self._encoder.encode(clean_text(text), add_special_tokens)
        if add_special_tokens and len(ids) > 1 and ids[0] == ids[1] and ids[:1] == self._bos:
            return ids[1:]
        return ids

    def truncate(self, ids: list[int], truncation: Truncation) -> list[int]:
        return truncation.apply(ids, self.served_context, self._bos)

    def decode(self, ids: list[int]) -> str:
        """With the special tokens."""
        return self._harmony.decode(ids) if self._harmony else self.tokenizer.decode(ids, skip_special_tokens=False)

    def close(self) -> None:
        """End the processes in which requests' own templates run."""
        self._templated.close()

    def _complete_with_images(
        self,
        prompt: str | list[int],
        guide: Guide | None,
        show_schema: str | None,
        sources: Sequence[ImageSource],
        scope: Hashable,
    ) -> Prompt:
        if not self.images:
            raise RequestError("image was given, but this model takes only text")
        if not isinstance(prompt, str):
            raise RequestError("an image needs a prompt of text, not of token ids")
        first, *pieces = prompt.split(placeholder := self.images.processor.placeholder)
        if len(pieces) != len(sources):
            raise ImageError(
                f"the prompt must have {placeholder} once for each image: it has {len(pieces)}, for {len(sources)}"
            )
        images = self.images.read(sources, scope)
        text = first + "".join(image.text + piece for image, piece in zip(images, pieces, strict=True))
        completed = self.complete(text, guide, show_schema)
        return replace(completed, images=self.images.placed(images, completed.token_ids))

    def _truncated(self, prompt: Prompt, truncation: Truncation | None) -> Prompt:
        if not truncation:
            return prompt
        kept = self.truncate(prompt.token_ids, truncation)
        if prompt.images and len(kept) < len(prompt.token_ids):
            raise RequestError(
                f"truncate_prompt_tokens cannot cut a prompt with images, and this has {len(prompt.token_ids)} tokens"
            )
        return replace(prompt, token_ids=kept)

    def _truncated_chat(self, prompt: Prompt, request: ChatRequest) -> Prompt:
        cut = self._truncated(prompt, request.truncation)
        return replace(cut, text=self.decode(cut.token_ids)) if len(cut.token_ids) < len(prompt.token_ids) else prompt

    def _prompt(self, request: ChatRequest, text: str, token_ids: list[int]) -> Prompt:
        prompt = (self._harmony or self._templated).prompt(request, text, token_ids)
        if self._encoder.begins_with_space or (request.add_generation_prompt and text.endswith(":")):  # "Assistant:"
            prompt = with_leading_space(prompt, request)
        return with_chat_answer(prompt, request)

    def _with_schema(self, request: ChatRequest, write: Callable[[ChatRequest], _Written]) -> _Written:
        mode, listing = request.guide_options.show_schema or self.options.show_schema, ""
        if request.guide and not request.tool_choice.forced and mode == "always":
            listing = full_listing(request.guide)
        elif request.guide and not request.tool_choice.forced and mode == "auto":
            said = "\n".join(message.text for message in request.messages)
            listing = missing_listing(request.guide, said)
        if listing:
            written = write(replace(request, messages=with_listing(request.messages, listing)))
            if mode == "always" or len(written.token_ids) + ANSWER_TOKENS <= self.served_context:
                return written
        return write(request)

    def _exact(self, request: ChatRequest) -> _Written:
        if not self._harmony:
            return self._through_template(request)
        token_ids = self._harmony.render(request)
        return _Written(self._harmony.decode(token_ids), token_ids)

    def _with_images(self, reader: ImageReader, images: Sequence[PromptImage], request: ChatRequest) -> _Written:
        marked = self._templated.text(request, reader.processor.placeholder)
        numbers = numbers_in([marked])
        for number, image in enumerate(images):
            if number not in numbers:
                raise TemplateError(f"the template has no place for the image at {image.position}")
        if max(numbers) >= len(images):
            raise TemplateError("the template wrote U+FDD1, which is reserved")
        text, token_ids, _ = self._encoded(MARK.sub(lambda found: images[int(found[1])].text, marked), request)
        return _Written(text, token_ids, reader.placed([images[number] for number in numbers], token_ids))

    def _estimated(self, request: ChatRequest) -> _Written:
        try:
            return self._exact(request)
        except HarmonyConversionError:
            if self._templated.source(request) is None:
                raise
        return self._through_template(request)

    def _admitted(self, body: Body) -> ChatRequest:
        """The request, after the checks that hold for an estimate too."""
        request = body if isinstance(body, ChatRequest) else parse_request(body)
        if request.chat_template is not None:
            self.options.check_request_template()
        self._check_arguments(request)
        # Templates may drop parts of the assistant's turns, so those do not count yet.
        length = sum(len(message.text) for message in request.messages if message.role != "assistant")
        self._check_fit(length, may_overflow=bool(request.truncation))
        return request

    def _check_servable(self, request: ChatRequest) -> None:
        self._profile.check(request, has_processor=self.images is not None)
        if self._harmony:
            self._harmony.check(request)
        else:  # Harmony's conversion has a stricter check
            check_results_have_calls(request.messages)
        served, takes = (IMAGE_TYPES, "text and images") if self.images else ((), "text")
        for index, message in enumerate(request.messages):
            if others := [kind for kind in message.media if kind not in served]:
                kind = shown(others[0])
                raise RequestError(
                    f"messages[{index}].content has a part of type {kind}; this model takes only {takes}"
                )

    def _check_arguments(self, request: ChatRequest) -> None:
        if self._profile.text_arguments or self.options.allow_text_tool_arguments:
            return
        for index, message in enumerate(request.messages):
            for position, call in enumerate(message.tool_calls):
                if isinstance(call.arguments, str):
                    path = f"messages[{index}].tool_calls[{position}].function.arguments"
                    advice = "if max_tokens cut that call, leave it out"
                    raise RequestError(f"{path} must be a JSON object, not {shown(call.arguments)}; {advice}")

    def _check_fit(self, length: int, may_overflow: bool) -> None:
        """Refuse, without the cost of tokenising it, a text that even the longest tokens could not fit."""
        context = self._context_length
        if context and not may_overflow and length > context * self._encoder.longest_token:
            raise ContextLengthError(
                f"{ContextLengthError.topic}{length} characters. "
                f"This model's maximum context length is {context} tokens"
            )
        check_length(length)

    def _through_template(self, request: ChatRequest) -> _Written:
        return self._encoded(self._templated.text(request), request)

    def _encoded(self, text: str, request: ChatRequest) -> _Written:
        if not text:
            raise TemplateError("the template wrote an empty prompt")
        self._check_fit(len(text), may_overflow=bool(request.truncation))
        if self.options.escape_control_tokens:
            return _Written(*self._encoder.encode_escaped(text))
        return _Written(text, self._encoder.encode(text))
