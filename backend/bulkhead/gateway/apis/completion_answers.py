"""A worker's tensors as the choices of an OpenAI text completion."""

import json
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from bulkhead.errors import RequestError
from bulkhead.gateway.apis.echo import Echo, likeliest, logprobs_table
from bulkhead.gateway.apis.text_offsets import TextOffsets
from bulkhead.gateway.http.failures import Json
from bulkhead.gateway.routing.tensors import OutputTensors
from bulkhead.protocol.answer import REPORTS, Usage
from bulkhead.protocol.json_text import JsonArray, check_logprobs_size, encoded, with_field
from bulkhead.protocol.openai import usage_json

COUNTS = ("num_input_tokens", "num_output_tokens", "num_cached_tokens")
MAX_PROMPT_LOGPROBS_BYTES = 32 << 20
"""Of one prompt, with a copy for each sample. They come whole, and rewriting them holds up other requests."""


@dataclass
class _Choice:
    echo: Echo
    offsets: TextOffsets
    unplaced: list[Json] = field(default_factory=list)
    """The logprobs of the tokens whose text has not come yet."""
    has_begun: bool = False
    finished: bool = False


class ChoiceWriter:
    """From the worker's tensors to OpenAI's choices."""

    def __init__(
        self,
        samples: int,
        echoes: Sequence[Echo],
        eos_ids: Collection[int],
        pieces: Sequence[bytes],
        prompt_logprobs: int | None,
    ) -> None:
        """`pieces` are the bytes of each token id, if logprobs are wanted."""
        self._pieces = pieces
        self._prompt_logprobs = prompt_logprobs
        self._samples = samples
        self._eos_ids = eos_ids
        self._choices = [_Choice(echo, TextOffsets(len(echo.text))) for echo in echoes for _ in range(samples)]
        self._counts = dict.fromkeys(COUNTS, 0)

    def choices(self, position: int, response: OutputTensors) -> list[Json]:
        for name in COUNTS if response.final else ("num_output_tokens",):
            self._counts[name] += response.count(name)
        texts, reasons = response.strings("text_output"), response.strings("finish_reason")
        logprobs = response.strings("logprobs") if "logprobs" in response else None
        reports = {name: response.strings(name) for name in REPORTS if name in response}
        scored = self._scored_prompt(response) if "prompt_logprobs" in response else []
        choices = []
        for sample, (text, reason) in enumerate(zip(texts, reasons, strict=True)):
            choice = self._choices[index := position * self._samples + sample]
            if choice.finished:
                continue
            choice.finished = reason != "None"
            choices.append(
                {
                    "index": index,
                    "text": text if choice.has_begun else choice.echo.text + text,
                    "logprobs": logprobs and self._logprobs(choice, scored, json.loads(logprobs[sample]), text, reason),
                    "finish_reason": reason if choice.finished else None,
                    **{name: json.loads(each[sample]) for name, each in reports.items() if each[sample] != "null"},
                }
            )
            if self._prompt_logprobs is not None and not choice.has_begun:
                choices[-1]["prompt_logprobs"] = [None, *(likeliest(each, self._prompt_logprobs) for each in scored)]
            choice.has_begun = True
        return choices

    def usage(self) -> Json:
        return usage_json(Usage(*self._counts.values()))

    def _scored_prompt(self, response: OutputTensors) -> list[Json]:
        """From its second token on."""
        if len(text := response.string("prompt_logprobs")) * self._samples > MAX_PROMPT_LOGPROBS_BYTES:
            raise RequestError(
                f"the prompt's logprobs are over the limit of {MAX_PROMPT_LOGPROBS_BYTES >> 20} MiB; "
                "lower n or the number of alternatives"
            )
        return list(json.loads(text)[1:])

    def _logprobs(self, choice: _Choice, scored: list[Json], positions: list[Json], text: str, reason: str) -> Json:
        """After an echo the EOS stays, since those who score a prompt with `max_tokens` of 1 cut off one position."""
        ends_with_eos = reason == "stop" and positions and int(next(iter(positions[-1]))) in self._eos_ids
        if ends_with_eos and not choice.echo.offsets:
            positions = positions[:-1]
        ids = (int(next(iter(ranked))) for ranked in positions)
        tokens = [self._pieces[token] if token < len(self._pieces) else b"" for token in ids]
        offsets = choice.offsets.add(text, tokens, is_last=choice.finished)
        positions = choice.unplaced + positions
        choice.unplaced = positions[len(offsets) :]
        table = logprobs_table(positions[: len(offsets)]) | {"text_offset": offsets}
        if choice.echo.offsets and not choice.has_begun:
            return {name: column + table[name] for name, column in choice.echo.table(scored).items()}
        return table


class WholeAnswer:
    """Joins the parts of each choice."""

    def __init__(self) -> None:
        self._texts: dict[int, list[str]] = defaultdict(list)
        self._endings: dict[int, Json] = {}
        self._logprobs: dict[int, dict[str, JsonArray]] = defaultdict(lambda: defaultdict(JsonArray))
        self._prompts: dict[int, bytes] = {}
        self._size = 0

    def add(self, choices: Sequence[Json]) -> None:
        for choice in choices:
            self._texts[choice["index"]].append(choice["text"])
            ending: Json = {key: choice[key] for key in ("finish_reason", *REPORTS) if key in choice}
            self._endings[choice["index"]] = ending
            if "prompt_logprobs" in choice:
                self._prompts[choice["index"]] = text = b'"prompt_logprobs":%b,' % encoded(choice["prompt_logprobs"])
                self._size += len(text)
            for name, values in (choice["logprobs"] or {}).items():
                items = [encoded(values)[1:-1]] if values else []
                self._size += self._logprobs[choice["index"]][name].extend(items)
        check_logprobs_size(self._size)

    def pieces(self) -> list[bytes]:
        choices = JsonArray()
        for index in sorted(self._texts):
            choice = {"index": index, "text": "".join(self._texts[index]), **self._endings[index]}
            head, *rest = with_field(choice, "logprobs", _table(self._logprobs.get(index)))
            choices.append([b"{", self._prompts.get(index, b""), head[1:], *rest])
        return choices.pieces()


def _table(columns: dict[str, JsonArray] | None) -> list[bytes]:
    if not columns:
        return [b"null"]
    members = [piece for name, column in columns.items() for piece in (b",", encoded(name), b":", *column.pieces())]
    return [b"{", *members[1:], b"}"]
