"""Finished responses, for `previous_response_id`, item references and retrieval, whichever storage holds them."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from bulkhead.errors import RequestError
from bulkhead.gateway.apis.responses.storage import Extent, Sizes, Storage, Stored, StoredTurn
from bulkhead.gateway.http.bodies import MAX_VALUES
from bulkhead.gateway.http.failures import HttpError, Json
from bulkhead_render.inputs import MAX_JSON_LENGTH, shown

_RESPONSE_ID = re.compile(r"resp_[0-9a-z]{1,32}")
"""Nothing else is looked up."""
_TOO_MANY_ITEMS = f"the items that input refers to are larger than {MAX_JSON_LENGTH >> 20} MiB"


def item_id(prefix: str, response_id: str, index: int) -> str:
    """It says where the item is stored."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


@dataclass(frozen=True)
class Recalled:
    """What one request has read from the store. Parsing it is left for a thread."""

    turns: Sequence[StoredTurn] = ()
    """The first one first."""
    extent: Extent = field(default_factory=Extent)
    outputs: Mapping[str, bytes] = field(default_factory=dict)
    """Of the responses whose items it refers to, by their ids."""

    def conversation(self) -> Iterator[Json]:
        for turn in self.turns:
            yield from json.loads(turn.input)
            yield from json.loads(turn.output)

    def item_reader(self) -> Callable[[str], Json]:
        """Gives the output item of an id. Each use of an item counts against the limit."""
        items = {
            item["id"]: (item, len(json.dumps(item))) for text in self.outputs.values() for item in json.loads(text)
        }
        total = 0

        def read(wanted: str) -> Json:
            nonlocal total
            if wanted not in items:
                raise HttpError(404, "item_not_found", _missing("The item", wanted))
            item, size = items[wanted]
            if (total := total + size) > MAX_JSON_LENGTH:
                raise RequestError(_TOO_MANY_ITEMS)
            return item

        return read


class ResponseStore:
    def __init__(self, storage: Storage, quota: Callable[[], int]) -> None:
        """`quota` gives each key's bytes. It changes with the number of keys."""
        self._storage = storage
        self._quota = quota

    async def check(self, key: str) -> None:
        """Fails a request before its answer is generated, if that could not be stored."""
        if self._quota():
            await self._storage.sizes(key, ())

    async def put(self, key: str, user: str, stored: Stored) -> bool:
        """Whether it was kept."""
        quota = self._quota()
        return stored.size <= quota and await self._storage.put(key, user, stored, quota)

    async def response(self, key: str, response_id: str, charge: Callable[[int], None]) -> bytes:
        found = await self._storage.read(key, [response_id], "response") if _is_id(response_id) else [None]
        if not (response := found[0]):
            raise _not_found(response_id)
        charge(len(response))
        return response

    async def delete(self, key: str, response_id: str) -> None:
        if not _is_id(response_id) or not await self._storage.remove(key, response_id):
            raise _not_found(response_id)

    async def recall(
        self, key: str, previous_id: str | None, item_ids: Iterable[str], charge: Callable[[int], None]
    ) -> Recalled:
        """A conversation, and the outputs that hold some items. `charge` is told their size before they are read."""
        referred = set(map(_response_of, item_ids))
        sizes = await self._sizes(key, referred | {previous_id or ""})
        extent = _checked_extent(previous_id, sizes) if previous_id else Extent()
        holders = [response_id for response_id in referred if response_id in sizes]
        if (referred_bytes := sum(sizes[each].output for each in holders)) > MAX_JSON_LENGTH:
            raise RequestError(f"{_TOO_MANY_ITEMS}, with the other output of their responses")
        charge(extent.size + referred_bytes)
        outputs = await self._storage.read(key, holders, "output") if holders else []
        turns = await self._turns(key, previous_id) if previous_id else []
        return Recalled(turns, extent, {each: text for each, text in zip(holders, outputs, strict=True) if text})

    async def conversation(self, key: str, response_id: str, charge: Callable[[int], None]) -> Sequence[StoredTurn]:
        """The turns up to a response, the first one first."""
        if not await self._sizes(key, [response_id]):
            raise _not_found(response_id)
        return (await self.recall(key, response_id, (), charge)).turns

    async def _sizes(self, key: str, response_ids: Iterable[str]) -> dict[str, Sizes]:
        wanted = list(filter(_is_id, response_ids))
        found = await self._storage.sizes(key, wanted) if wanted else []
        return {response_id: sizes for response_id, sizes in zip(wanted, found, strict=True) if sizes}

    async def _turns(self, key: str, last_id: str) -> list[StoredTurn]:
        if not (turns := await self._storage.turns(key, last_id)):
            raise _broken_conversation("The previous response", last_id)
        if lost := turns[-1].previous_id:
            raise _broken_conversation("An earlier response of this conversation,", lost)
        return turns[::-1]


def _not_found(response_id: str) -> HttpError:
    return HttpError(404, "response_not_found", _missing("The response", response_id))


def _checked_extent(previous_id: str, sizes: Mapping[str, Sizes]) -> Extent:
    if previous_id not in sizes:
        raise _broken_conversation("The previous response", previous_id)
    whole = sizes[previous_id].whole
    if whole.size > MAX_JSON_LENGTH:
        raise RequestError(f"the stored conversation is larger than {MAX_JSON_LENGTH >> 20} MiB")
    if whole.values > MAX_VALUES:
        raise RequestError(f"the stored conversation has more than {MAX_VALUES} values")
    return whole


def _is_id(text: str) -> bool:
    return _RESPONSE_ID.fullmatch(text) is not None


def _response_of(item: str) -> str:
    return "resp_" + item.partition("_")[2].partition("_")[0]


def _broken_conversation(subject: str, response_id: str) -> HttpError:
    return HttpError(400, "previous_response_not_found", _missing(subject, response_id))


def _missing(subject: str, name: str) -> str:
    return (
        f"{subject} {shown(name)} was not found. A response is kept for the key that made it, until it is deleted, "
        "goes unused for an hour, or --response-store-mb is full. Gateways share them only with --response-store"
    )
