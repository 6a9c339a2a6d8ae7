"""From the inputs of a request to the token ids that the model takes. Any thread may call it."""

from collections.abc import Mapping
from typing import NamedTuple

from tokenizers import Tokenizer

from bulkhead.errors import ContextLengthError, RequestError
from bulkhead.protocol.embedding import MAX_TOKENS, EmbeddingRequest
from bulkhead_render.inputs import shown

_CHARACTERS_PER_TOKEN = 64
"""No real text has more, so the rest of a longer one is never tokenised."""
_TEXTS_AT_ONCE = 64
_DOCUMENT_PROMPTS = ("document", "passage", "corpus")
_INPUT_TYPES = {
    **dict.fromkeys(("query", "search_query"), ("query",)),
    **dict.fromkeys((*_DOCUMENT_PROMPTS, "search_document"), _DOCUMENT_PROMPTS),
}


class Texts(NamedTuple):
    token_ids: list[list[int]]
    prompt_length: int
    """How many of the first tokens of each are the prompt's, which some models leave out of their pooling."""


class TextReader:
    def __init__(self, tokenizer: Tokenizer, limit: int, prompts: Mapping[str, str], default_prompt: str) -> None:
        """`limit` counts the special tokens too."""
        self.limit = limit
        self._prompts = prompts
        self._default_prompt = default_prompt
        self._tokenizer = tokenizer
        tokenizer.no_padding()
        tokenizer.no_truncation()
        sample = tokenizer.encode("a")
        start = sample.special_tokens_mask.index(0)
        end = len(sample) - sample.special_tokens_mask[::-1].index(0)
        self._before, self._after = sample.ids[:start], sample.ids[end:]
        """The special tokens around each text."""

    def read(self, request: EmbeddingRequest) -> Texts:
        prompt, limit, total = self._prompt(request), self._limit(request), 0
        token_ids: list[list[int]] = []
        for start in range(0, len(request.inputs), _TEXTS_AT_ONCE):
            inputs = request.inputs[start : start + _TEXTS_AT_ONCE]
            texts = [prompt + each[: _CHARACTERS_PER_TOKEN * limit] for each in inputs if isinstance(each, str)]
            encodings = iter(self._tokenizer.encode_batch_fast(texts))
            for index, each in enumerate(inputs, start):
                ids = next(encodings).ids if isinstance(each, str) else self._checked(each, index, prompt)
                if request.truncate_to is None:
                    self._check_length(each, len(ids), index)
                if not ids:
                    raise RequestError(f"input[{index}] is empty")
                token_ids.append(ids if len(ids) <= limit else ids[: limit - len(self._after)] + self._after)
                total += len(token_ids[-1])
            if total > MAX_TOKENS:
                raise RequestError(f"the inputs have over {MAX_TOKENS} tokens in all; send fewer at once")
        return Texts(token_ids, len(self._tokenizer.encode(prompt)) - len(self._after) if prompt else 0)

    def _prompt(self, request: EmbeddingRequest) -> str:
        known = [name for name, prompt in self._prompts.items() if prompt]
        if name := request.prompt_name:
            if name not in self._prompts:
                raise RequestError(
                    f"prompt_name is {shown(name)}, but this model has {shown(known) if known else 'none'}"
                )
            return self._prompts[name]
        if (kind := request.input_type) and known:
            if kind not in _INPUT_TYPES and kind not in known:
                raise RequestError(f"input_type is {shown(kind)}, but this model has the prompts {shown(known)}")
            matching = (self._prompts[name] for name in (kind, *_INPUT_TYPES.get(kind, ())) if name in known)
            return next(matching, self._default_prompt)
        return self._default_prompt

    def _limit(self, request: EmbeddingRequest) -> int:
        if request.truncate_to is None or request.truncate_to == -1:
            return self.limit
        if request.truncate_to <= (specials := len(self._before) + len(self._after)):
            raise RequestError(f"truncate_prompt_tokens must be -1, or over this model's {specials} special tokens")
        return min(request.truncate_to, self.limit)

    def _checked(self, ids: list[int], index: int, prompt: str) -> list[int]:
        """LangChain sends the ids of OpenAI's tokenizer by default, whose embedding would mean nothing."""
        is_wrapped = ids[: len(self._before)] == self._before and ids[len(ids) - len(self._after) :] == self._after
        if not is_wrapped or not 0 <= min(ids) <= max(ids) < self._tokenizer.get_vocab_size():
            raise RequestError(
                f"input[{index}] has token ids that this model's tokenizer did not make; send text instead "
                "(in LangChain, set check_embedding_ctx_length=False)"
            )
        if prompt:
            raise RequestError(f"input[{index}] is token ids, before which the model's prompt cannot be put; send text")
        return ids

    def _check_length(self, given: str | list[int], tokens: int, index: int) -> None:
        is_cut = isinstance(given, str) and len(given) > _CHARACTERS_PER_TOKEN * self.limit
        if is_cut or tokens > self.limit:
            size = f"{len(given)} characters" if is_cut else f"{tokens} tokens"
            raise ContextLengthError(
                f"{ContextLengthError.topic}input[{index}] has {size}. This model's maximum context length is "
                f"{self.limit} tokens. Split the text, or set truncate_prompt_tokens to -1 to use only its start"
            )
