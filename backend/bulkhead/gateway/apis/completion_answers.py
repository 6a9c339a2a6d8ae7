"""A worker's tensors as the choices of an OpenAI text completion."""

import json
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from bulkhead.gateway.http.failures import Json
from bulkhead.gateway.routing.tensors import OutputTensors
from bulkhead.protocol.answer import Usage
from bulkhead.protocol.json_text import JsonArray, check_logprobs_size, encoded, with_field
from bulkhead.protocol.openai import usage_json

_REPORTS = ("confidence", "adjusted")
COUNTS = ("num_input_tokens", "num_output_tokens", "num_cached_tokens")


@dataclass
class _Choice:
    echo: str
    offset: int = 0
    finished: bool = False


class ChoiceWriter:
    """From the worker's tensors to OpenAI's choices."""

    def __init__(self, samples: int, echoes: Sequence[str], eos_ids: Collection[int]) -> None:
        self._samples = samples
        self._eos_ids = eos_ids
        self._choices = [_Choice(echo) for echo in echoes for _ in range(samples)]
        self._counts = dict.fromkeys(COUNTS, 0)

    def choices(self, position: int, response: OutputTensors) -> list[Json]:
        for name in COUNTS if response.final else ("num_output_tokens",):
            self._counts[name] += response.count(name)
        texts, reasons = response.strings("text_output"), response.strings("finish_reason")
        logprobs = response.strings("logprobs") if "logprobs" in response else None
        reports = {name: response.strings(name) for name in _REPORTS if name in response}
        choices = []
        for sample, (text, reason) in enumerate(zip(texts, reasons, strict=True)):
            choice = self._choices[index := position * self._samples + sample]
            if choice.finished:
                continue
            choice.finished = reason != "None"
            choices.append(
                {
                    "index": index,
                    "text": choice.echo + text,
                    "logprobs": logprobs and self._logprobs(choice, json.loads(logprobs[sample]), reason),
                    "finish_reason": reason if choice.finished else None,
                    **{name: json.loads(each[sample]) for name, each in reports.items() if each[sample] != "null"},
                }
            )
            choice.echo = ""
        return choices

    def usage(self) -> Json:
        return usage_json(Usage(*self._counts.values()))

    def _logprobs(self, choice: _Choice, positions: list[Json], reason: str) -> Json:
        """At each position the worker lists the chosen token first."""
        if reason == "stop" and positions and int(next(iter(positions[-1]))) in self._eos_ids:
            positions.pop()
        table: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for ranked in positions:
            chosen = next(iter(ranked.values()))
            table["tokens"].append(chosen["decoded_token"])
            table["token_logprobs"].append(chosen["logprob"])
            table["top_logprobs"].append({each["decoded_token"]: each["logprob"] for each in ranked.values()})
            table["text_offset"].append(choice.offset)
            choice.offset += len(chosen["decoded_token"])
        return table


class WholeAnswer:
    """Joins the parts of each choice."""

    def __init__(self) -> None:
        self._texts: dict[int, list[str]] = defaultdict(list)
        self._endings: dict[int, Json] = {}
        self._logprobs: dict[int, dict[str, JsonArray]] = defaultdict(lambda: defaultdict(JsonArray))
        self._size = 0

    def add(self, choices: Sequence[Json]) -> None:
        for choice in choices:
            self._texts[choice["index"]].append(choice["text"])
            ending: Json = {key: choice[key] for key in ("finish_reason", *_REPORTS) if key in choice}
            self._endings[choice["index"]] = ending
            for name, values in (choice["logprobs"] or {}).items():
                items = [encoded(values)[1:-1]] if values else []
                self._size += self._logprobs[choice["index"]][name].extend(items)
        check_logprobs_size(self._size)

    def pieces(self) -> list[bytes]:
        choices = JsonArray()
        for index in sorted(self._texts):
            choice = {"index": index, "text": "".join(self._texts[index]), **self._endings[index]}
            choices.append(with_field(choice, "logprobs", _table(self._logprobs.get(index))))
        return choices.pieces()


def _table(columns: dict[str, JsonArray] | None) -> list[bytes]:
    if not columns:
        return [b"null"]
    members = [piece for name, column in columns.items() for piece in (b",", encoded(name), b":", *column.pieces())]
    return [b"{", *members[1:], b"}"]
