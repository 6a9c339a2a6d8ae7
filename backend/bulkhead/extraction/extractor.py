"""From one document's content to its record: the parts of a long document, and their answers."""

import asyncio
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from bulkhead.batch.client import first_error
from bulkhead.batch.journal import Json
from bulkhead.documents.content import Content, DocumentError, Scan
from bulkhead.errors import ConfigError
from bulkhead.extraction.examples import Examples
from bulkhead.extraction.findings import (
    Finding,
    Tree,
    build_tree,
    fields_of,
    findings_in,
    is_better,
    record_of,
    unplaced_count,
)
from bulkhead.extraction.labels import NOTHING
from bulkhead.extraction.merging import Merger, as_second_reading
from bulkhead.extraction.model import Model
from bulkhead.extraction.pointers import leaves
from bulkhead.extraction.prompts import Style, Task, user_message
from bulkhead.extraction.schemas import Shape
from bulkhead.extraction.splitting import gaps, split

PART_TOKENS, PART_TOKENS_WITH_LISTS = 4000, 1000
"""The defaults. A small model reads a long text for one value far better than it lists all the items in it."""

_PIECE_TOKENS = 150
"""In parts of 500 tokens, granite-4.0-350m overlooks three items in ten amid other text. In these, one in twenty."""
_EXAMPLES: dict[Style, int] = {"brief": 2, "listed": 3, "part": 2}
"""With the brief prompt, granite-4.0-350m was right less often on receipts with four than with two."""
_SAMPLE_LENGTH = 8000
_SMALLEST_PART_TOKENS = 64
_ANSWER_TOKENS = 512
"""An answer may have this many, and twice those of its text."""
_OPEN_PARTS = 32
_UNPLACED_TRUST = 0.5
"""The confidence of a value without a span is multiplied by this. Of such values on receipts, half were wrong."""


@dataclass(frozen=True)
class _Reading:
    """One document, while its parts are read."""

    content: Content
    characters_per_token: float
    on_progress: Callable[[float], None]
    """It is given the share of the document that a part adds."""


class Extractor:
    def __init__(self, task: Task, model: Model, part_tokens: int, examples: Examples) -> None:
        self._task = task
        self._model = model
        self._part_tokens = part_tokens
        self._examples = examples

    @classmethod
    async def sized(cls, task: Task, model: Model) -> "Extractor":
        """A part gets at most a third of the context. The rest is for its answer and its examples."""
        try:
            used = await model.count(task.request("", (), "part", model.is_adapter))
        except DocumentError as error:
            raise ConfigError(f"the gateway refuses the schema or the instructions: {error}") from None
        if (room := (model.context - used) // 3) < _SMALLEST_PART_TOKENS:
            raise ConfigError(f"the schema and the instructions take {used} of the context's {model.context} tokens")
        wanted = task.part_tokens or (PART_TOKENS_WITH_LISTS if task.schema.shape.has_lists() else PART_TOKENS)
        return cls(task, model, min(room, wanted), Examples(task.examples))

    async def extract(self, content: Content, on_progress: Callable[[float], None]) -> Json:
        """Its `record`, `fields` and `warnings`."""
        text, schema = content.text, self._task.schema
        reading = _Reading(content, await self._characters_per_token(text), on_progress)
        size = int(self._part_tokens * reading.characters_per_token)
        parts: list[range | Scan] = [*(split(text, range(len(text)), size) if text.strip() else ()), *content.scans]
        if len(parts) > 1:
            trees = await self._read_all(reading, parts, 0.5 if schema.shape.has_lists() else 1, "part")
        elif len(trees := await self._read(reading, parts[0], 1, "brief")) == 1:
            tree = await self._with_second_opinion(reading, trees[0]) if isinstance(parts[0], range) else trees[0]
            return {"record": record_of(tree), "fields": fields_of(tree, text), "warnings": []}
        if schema.shape.has_lists():
            trees += await self._overlooked(reading, trees)
        merger = Merger(text)
        tree = merger.merge(trees, schema.shape)
        if fault := schema.fault(record_of(tree)):
            raise DocumentError(_unfit(tree, fault))
        dropped = list(dict.fromkeys(json.dumps(item, ensure_ascii=False) for item in merger.dropped))
        warning = f"items left out as invented, since the text lacks their values: {len(dropped)}"
        warnings = [f"{warning}, such as {dropped[0][:200]}"] if dropped else []
        return {"record": record_of(tree), "fields": fields_of(tree, text), "warnings": warnings}

    async def _with_second_opinion(self, reading: _Reading, tree: Tree) -> Tree:
        """A field that the examples copy from their texts, and that this text lacks, is asked for in another way."""
        text, schema = reading.content.text, self._task.schema
        if not isinstance(tree, dict) or not (examples := self._examples.nearest(text, text, _EXAMPLES["brief"])):
            return tree
        doubted = [name for name in tree if unplaced_count(tree[name]) and all(each.quotes(name) for each in examples)]
        if not doubted:
            return tree
        whole = range(len(text))
        body = await self._fitted(text, whole, int(len(text) / reading.characters_per_token), "listed")
        if not body or (choice := await self._model.answer(body))["finish_reason"] != "stop":
            return tree
        other = _tree(choice, len(body["messages"]) - 1, schema.shape, reading.content, whole)
        better = dict(tree)
        for name in doubted:
            if isinstance(other, dict) and name in other and is_better(other[name], tree[name]):
                better[name] = other[name]
        return tree if schema.fault(record_of(better)) else better

    async def _overlooked(self, reading: _Reading, trees: list[Tree]) -> list[Tree]:
        """Reads again, in small pieces, the text that has given no sound item so far."""
        text, merger = reading.content.text, Merger(reading.content.text)
        merger.merge(trees, self._task.schema.shape)
        size = int(min(_PIECE_TOKENS, self._part_tokens) * reading.characters_per_token)
        pieces = [piece for gap in gaps(text, merger.settled) for piece in split(text, gap, size)]
        return [as_second_reading(tree, text) for tree in await self._read_all(reading, pieces, 0.5, "part")]

    async def _characters_per_token(self, text: str) -> float:
        """A text that would fit even at three tokens a character needs no count."""
        if 3 * len(text) <= self._part_tokens:
            return 2
        step = max(1, len(text) // _SAMPLE_LENGTH) * 1000
        sample = "".join(text[at : at + 1000] for at in range(0, len(text), step))
        whole, empty = [await self._model.count({"messages": [user_message(each)]}) for each in (sample, ".")]
        return len(sample) / max(1, whole - empty)

    async def _read_all(
        self, reading: _Reading, parts: Sequence[range | Scan], share: float, style: Style
    ) -> list[Tree]:
        found: dict[int, list[Tree]] = {}
        numbered = iter(enumerate(parts))

        async def work() -> None:
            for number, part in numbered:
                found[number] = await self._read(reading, part, share / len(parts), style)

        with first_error():
            async with asyncio.TaskGroup() as group:
                for _ in parts[:_OPEN_PARTS]:
                    group.create_task(work())
        return [tree for number in sorted(found) for tree in found[number]]

    async def _read(self, reading: _Reading, part: range | Scan, share: float, style: Style) -> list[Tree]:
        """A text whose answer has no room is split again."""
        if isinstance(part, Scan):
            body: Json = self._task.request(part, (), style, self._model.is_adapter) | {
                "max_tokens": 4 * _ANSWER_TOKENS
            }
            tokens = 0
        else:
            tokens = int(len(part) / reading.characters_per_token)
            body = await self._fitted(reading.content.text, part, tokens, style)
        choice = await self._model.answer(body) if body else None
        if choice and choice["finish_reason"] == "stop":
            reading.on_progress(share)
            return [_tree(choice, len(body["messages"]) - 1, self._task.schema.shape, reading.content, part)]
        if isinstance(part, Scan) or tokens < 2 * _SMALLEST_PART_TOKENS:
            raise DocumentError("the model's answer did not end; it may be repeating itself, which examples often mend")
        halves = list(split(reading.content.text, part, len(part) * 2 // 3))
        return await self._read_all(reading, halves, share, "part")

    async def _fitted(self, document: str, part: range, tokens: int, style: Style) -> Json:
        """With as many examples as leave room for the answer. Empty if there is no room even without."""
        text = document[part.start : part.stop]
        examples = self._examples.nearest(text, document, _EXAMPLES[style])
        examples = [each for each in examples if len(each.text) <= max(4 * self._part_tokens, 2 * len(text))]
        while True:
            body = self._task.request(text, examples, style, self._model.is_adapter)
            room = self._model.context - await self._model.count(body)
            if room >= max(tokens, _SMALLEST_PART_TOKENS):
                return body | {"max_tokens": min(room, _ANSWER_TOKENS + 2 * tokens)}
            if not examples:
                return {}
            examples.pop()


def _tree(choice: Json, message: int, shape: Shape, content: Content, part: range | Scan) -> Tree:
    """`message` is the index of the one that holds the part."""
    record, findings = json.loads(choice["message"]["content"]), {}
    for pointer, value in leaves(record):
        confidence, adjusted = choice["confidence"].get(pointer, 0), choice.get("adjusted", {}).get(pointer)
        span, place, page = choice["spans"].get(pointer), None, None
        if isinstance(part, Scan):
            page = part.page
        elif span and span.get("message") == message and span["end"] <= len(part):
            place = range(part.start + span["start"], part.start + span["end"])
            page = content.page_at(place.start)
        is_quotable = isinstance(value, str | int | float) and not isinstance(value, bool) and value != ""
        is_unplaced = (
            is_quotable and not place and isinstance(part, range) and not shape.at(pointer).has("enum", "const")
        )
        if is_unplaced:
            confidence = round(_UNPLACED_TRUST * confidence, 4)
            if str(value).casefold() in NOTHING and "null" in shape.at(pointer).types:
                value, adjusted, is_unplaced = None, {"written": value, "action": "converted"}, False
        findings[pointer] = Finding(value, confidence, place, page, adjusted, isinstance(part, Scan), is_unplaced)
    return build_tree(record, findings)


def _unfit(tree: Tree, fault: str) -> str:
    if "None is not" in fault and any(finding.value is None for _, finding in findings_in(tree)):
        return f"no part of it has a value that the schema requires ({fault}); allow null there"
    return f"the record of its parts together breaks the schema: {fault}"
