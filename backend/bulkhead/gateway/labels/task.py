"""What a request to `/v1/classify` asks for."""

import hashlib
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from bulkhead.errors import RequestError
from bulkhead.protocol.json_text import encoded
from bulkhead_render.inputs import as_list, as_object, as_text, shown

MAX_INPUTS = 2048
MAX_LABELS = 1000
MAX_LABEL_LENGTH = 256
MAX_EXAMPLES = 10_000

Label = str | int | float | bool
"""As the request wrote it, and as the answer does."""


class Text(NamedTuple):
    text: str
    place: str
    """In the request, for errors."""


class Example(NamedTuple):
    text: Text
    label: int


@dataclass(frozen=True)
class Task:
    """All but the inputs."""

    labels: list[Label]
    descriptions: list[str]
    instructions: str
    examples: list[Example]
    embedding_options: dict[str, Any]

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> "Task":
        labels, descriptions = _labels(fields.get("labels"))
        options = {key: fields.get(key) for key in ("prompt_name", "truncate_prompt_tokens", "truncate")}
        return cls(
            labels,
            descriptions,
            as_text(fields.get("instructions") or "", "instructions").strip(),
            _examples(as_list(fields.get("examples"), "examples", MAX_EXAMPLES), labels),
            {key: value for key, value in options.items() if value is not None},
        )

    @property
    def names(self) -> list[str]:
        return list(map(_name, self.labels))

    @property
    def has_codes(self) -> bool:
        """Whether some labels, such as `1` or `A`, mean nothing to a model, and the descriptions can stand for them."""
        are_distinct = all(self.descriptions) and len(set(self.descriptions)) == len(self.descriptions)
        return are_distinct and any(sum(map(str.isalpha, name)) < 2 for name in self.names)

    def digest(self) -> bytes:
        examples = [(each.text.text, each.label) for each in self.examples]
        parts = [self.labels, self.descriptions, self.instructions, examples, self.embedding_options]
        return hashlib.sha256(encoded(parts)).digest()


def read_inputs(value: Any) -> list[Text]:
    if not isinstance(value, list) or not value:
        return [Text(as_text(value, "input"), "input")]
    texts = enumerate(as_list(value, "input", MAX_INPUTS))
    return [Text(as_text(text, f"input[{index}]"), f"input[{index}]") for index, text in texts]


def words_of(name: str) -> str:
    """`card_arrival`, `CARD_ARRIVAL` and `cardArrival` are all `card arrival`."""
    return " ".join(re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])|_", " ", name).lower().split()) or name


def _name(label: Label) -> str:
    """The same for spellings that differ only as files and spreadsheets make them differ."""
    if isinstance(label, str):
        return unicodedata.normalize("NFC", label.removeprefix("\ufeff").strip())
    return encoded(int(label) if isinstance(label, float) and label.is_integer() else label).decode()


def _labels(value: Any) -> tuple[list[Label], list[str]]:
    if not isinstance(value, list | dict):
        raise RequestError(f"labels must be a list, or an object that maps each to its description, not {shown(value)}")
    labels = as_list(list(value), "labels", MAX_LABELS)
    if len(labels) < 2:
        raise RequestError(f"labels must have at least two, not {len(labels)}")
    seen = set()
    for label in labels:
        if not isinstance(label, Label) or not 0 < len(_name(label)) <= MAX_LABEL_LENGTH:
            raise RequestError(f"a label must be a text of 1 to {MAX_LABEL_LENGTH} characters, not {shown(label)}")
        if _name(label) in seen:
            raise RequestError(f"labels has {shown(label)} twice")
        seen.add(_name(label))
    described = value if isinstance(value, dict) else {}
    return labels, [as_text(described.get(label) or "", f"labels[{shown(label)}]").strip() for label in labels]


def _examples(items: list[Any], labels: list[Label]) -> list[Example]:
    """A repeated example counts once, or each copy would vouch for the other in the calibration."""
    numbers = {_name(label): number for number, label in enumerate(labels)}
    examples: dict[tuple[str, int], Example] = {}
    for index, item in enumerate(items):
        fields = as_object(item, place := f"examples[{index}]")
        text, label = as_text(fields.get("text"), f"{place}.text"), fields.get("label")
        if not isinstance(label, Label) or (number := numbers.get(_name(label))) is None:
            raise RequestError(f"{place}.label is {shown(label)}, which is not among the labels")
        examples.setdefault((text, number), Example(Text(text, f"{place}.text"), number))
    return list(examples.values())
