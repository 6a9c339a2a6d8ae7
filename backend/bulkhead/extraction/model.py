"""The model behind a gateway, with its earlier answers remembered."""

import asyncio
import re

from bulkhead.batch.client import Client
from bulkhead.batch.journal import Json
from bulkhead.documents.content import DocumentError
from bulkhead.errors import ConfigError
from bulkhead.extraction.store import Store, row_id
from bulkhead.protocol.json_text import encoded

_ROUTE = "/v1/chat/completions"
_REQUEST_ID = re.compile(r" \(request id '.*'\)$")


class Model:
    """Its methods raise DocumentError for a fault of one request, and ConfigError for one of the gateway."""

    def __init__(self, client: Client, card: Json, store: Store, concurrency: int) -> None:
        self.fingerprint: str = card["system_fingerprints"][0]
        self.context: int = card["max_model_len"]
        self.takes_images = "image" in card["input_modalities"]
        self.is_adapter = bool(card["parent"])
        self.answered = 0
        """How many requests this run has had to send."""
        self._name = card["id"]
        self._client = client
        self._store = store
        self._places = asyncio.Semaphore(concurrency)

    @classmethod
    async def named(cls, name: str | None, client: Client, store: Store, concurrency: int) -> "Model":
        """By default, the gateway's first language model."""
        listed = await client.models() or []
        if any("input_modalities" not in card for card in listed):
            raise ConfigError(f"{client.url} is not a gateway of this release of Bulkhead, so it gives no spans")
        cards = {card["id"]: card for card in listed if card["task"] == "generate"}
        if not (card := cards.get(name or next(iter(cards), ""))):
            wanted = f"language model {name!r}; it has {', '.join(cards) or 'none'}" if name else "language model"
            raise ConfigError(f"{client.url} has no {wanted}")
        if len(card["system_fingerprints"]) != 1:
            trouble = "workers with different settings" if card["system_fingerprints"] else "no worker that is ready"
            raise ConfigError(f"{client.url} has {trouble} for {card['id']}")
        return cls(client, card, store, concurrency)

    async def count(self, body: Json) -> int:
        """The tokens of its prompt."""
        return int((await self._post(f"{_ROUTE}/render", body))["num_input_tokens"])

    async def answer(self, body: Json) -> Json:
        """Its choice."""
        if not (choice := self._store.get(id := row_id("answer", self.fingerprint, body))):
            async with self._places:
                choice = (await self._post(_ROUTE, body))["choices"][0]
            self._store.put(id, choice)
            self.answered += 1
        return dict(choice)

    async def _post(self, route: str, body: Json) -> Json:
        reply = await self._client.post(route, encoded({"model": self._name, **body}))
        if reply.error:
            raise DocumentError(_REQUEST_ID.sub("", reply.error["message"]))
        if reply.fingerprint not in (None, self.fingerprint):
            raise ConfigError("the gateway's model or its settings changed during the run; run the command again")
        return reply.body or {}
