"""A page of the items that a stored response was generated from."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bulkhead.errors import RequestError
from bulkhead.gateway.apis.responses.storage import StoredTurn
from bulkhead.gateway.apis.responses.store import item_id
from bulkhead.gateway.http.failures import HttpError, Json
from bulkhead.protocol.sampling_params import within
from bulkhead_render.inputs import as_int, shown

_DEFAULT_LIMIT, _MAX_LIMIT = 20, 100
_TEXT_TYPES = ("text", "input_text", "output_text")


@dataclass(frozen=True)
class Page:
    limit: int
    is_ascending: bool
    after: str | None
    before: str | None

    @classmethod
    def of(cls, query: Mapping[str, str]) -> "Page":
        if (order := query.get("order", "desc")) not in ("asc", "desc"):
            raise RequestError(f"order must be asc or desc, not {shown(order)}")
        limit = within(as_int(query.get("limit", _DEFAULT_LIMIT), "limit"), "limit", 1, _MAX_LIMIT)
        return cls(limit, order == "asc", query.get("after"), query.get("before"))

    def listing(self, turns: Sequence[StoredTurn]) -> Json:
        """Of the conversation that ends with these turns' last input."""
        items = dict(_identified(turns))
        ids = list(items) if self.is_ascending else list(reversed(items))
        start = _position(ids, self.after) + 1 if self.after else 0
        rest = ids[start : _position(ids, self.before) if self.before else None]
        page = rest[: self.limit]
        ends = {"first_id": page[0] if page else None, "last_id": page[-1] if page else None}
        data = [_in_full(items[each]) | {"id": each} for each in page]
        return {"object": "list", "data": data, **ends, "has_more": len(rest) > len(page)}


def _identified(turns: Sequence[StoredTurn]) -> Iterator[tuple[str, Json]]:
    """An item keeps its own id unless an earlier one has that, since the ids are the pages' cursors."""
    taken: set[str] = set()
    for turn in turns:
        items = json.loads(turn.input) + ([] if turn is turns[-1] else json.loads(turn.output))
        for index, item in enumerate(items):
            own = item.get("id")
            if not own or not isinstance(own, str) or own in taken:
                own = item_id("in", turn.id, index)
            taken.add(own)
            yield own, item


def _position(ids: list[str], cursor: str) -> int:
    if cursor not in ids:
        raise HttpError(404, "item_not_found", f"The item {shown(cursor)} is not among this response's input items")
    return ids.index(cursor)


def _in_full(item: Json) -> Json:
    """With what a request may leave out, but a listed item has."""
    full = item | {"type": item.get("type") or "message", "status": item.get("status") or "completed"}
    if full["type"] == "message":
        content = item.get("content") or []
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        full["content"] = [_part(part, item["role"] == "assistant") for part in parts]
    elif isinstance(item.get("output"), list) and full["type"] in ("function_call_output", "custom_tool_call_output"):
        full["output"] = [_part(part, is_output=False) for part in item["output"]]
    elif full["type"] == "function_call" and not isinstance(item.get("arguments"), str):
        full["arguments"] = json.dumps(item.get("arguments") or {}, ensure_ascii=False)
    elif full["type"] == "reasoning":
        full["summary"] = item.get("summary") or []
    return full


def _part(part: Any, is_output: bool) -> Any:
    kind = part.get("type") if isinstance(part, dict) else None
    if kind in _TEXT_TYPES:
        return {"annotations": [], **part, "type": "output_text"} if is_output else part | {"type": "input_text"}
    if kind in ("input_image", "image_url"):
        url = part.get("image_url")
        url = url.get("url") if isinstance(url, dict) else url
        return part | {"type": "input_image", "image_url": url, "detail": part.get("detail") or "auto"}
    return part
