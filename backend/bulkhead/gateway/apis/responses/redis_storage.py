"""Stored responses in Valkey or Redis, which several gateways can share. The logic is in `redis_storage.lua`."""

import asyncio
import logging
import re
from collections.abc import Sequence
from importlib.resources import files
from typing import Any
from urllib.parse import urlsplit

from redis import exceptions
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from bulkhead.errors import ConfigError
from bulkhead.gateway.apis.responses.storage import KEPT_SECONDS, Extent, Part, Sizes, Stored, StoredTurn
from bulkhead.gateway.http.failures import HttpError

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 3
_CONNECTIONS = 64
_SCHEMES = {"redis": "redis", "rediss": "rediss", "valkey": "redis", "valkeys": "rediss"}
_URL_FORM = (
    "--response-store must be a URL such as redis://[USER:PASSWORD@]HOST[:PORT][/DATABASE], "
    "with the scheme redis, rediss, valkey or valkeys and a percent-encoded password"
)


def connection_pool(url: str) -> BlockingConnectionPool:
    """It connects on first use. Raises ConfigError, which never quotes the URL."""
    try:
        parts = urlsplit(url.strip())
        # A password with a bare /, ? or # would end up in the host's name.
        if not parts.hostname or parts.fragment or "@" in parts.query or not re.fullmatch(r"/?\d*", parts.path):
            raise ConfigError(_URL_FORM)
        # One more try at once, for a connection that the server has closed since its last use.
        retry = Retry(NoBackoff(), 1, (exceptions.ConnectionError,))
        known = parts._replace(scheme=_SCHEMES[parts.scheme]).geturl()
        pool = BlockingConnectionPool.from_url(known, max_connections=_CONNECTIONS, retry=retry, protocol=2)
        pool.make_connection()  # which checks the names in the URL's query
    except (KeyError, TypeError, ValueError, exceptions.RedisError):
        raise ConfigError(_URL_FORM) from None
    return pool


class RedisStorage:
    """A `Storage`."""

    def __init__(self, url: str) -> None:
        self._client = Redis.from_pool(connection_pool(url))
        self._script = self._client.register_script(files(__package__).joinpath("redis_storage.lua").read_text())
        self._trouble = ""

    async def put(self, key: str, user: str, stored: Stored, quota: int) -> bool:
        turn = stored.turn
        fields: list[bytes | str | int] = ["previous_id", turn.previous_id or "", "response", stored.response]
        fields += ["input", turn.input, "output", turn.output]
        fields += ["whole_size", stored.whole.size, "whole_values", stored.whole.values]
        return bool(await self._run(key, "put", turn.id, user, stored.size, quota, *fields))

    async def sizes(self, key: str, response_ids: Sequence[str]) -> list[Sizes | None]:
        rows = await self._run(key, "sizes", *response_ids)
        return [Sizes(Extent(int(row[0]), int(row[1])), row[2]) if row else None for row in rows]

    async def read(self, key: str, response_ids: Sequence[str], part: Part) -> list[bytes | None]:
        return list(await self._run(key, "read", part, *response_ids))

    async def turns(self, key: str, last_id: str) -> list[StoredTurn]:
        rows = await self._run(key, "turns", last_id)
        return [StoredTurn(own.decode(), previous.decode() or None, *items) for own, previous, *items in rows]

    async def remove(self, key: str, response_id: str) -> bool:
        return bool(await self._run(key, "remove", response_id))

    async def close(self) -> None:
        await self._client.aclose()

    async def _run(self, key: str, operation: str, *arguments: bytes | str | int) -> Any:
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                result = await self._script([f"bulkhead:{{{key}}}:"], [operation, KEPT_SECONDS, *arguments])
        except (exceptions.RedisError, OSError) as error:
            if (trouble := _trouble(error)) != self._trouble:
                log.warning("The response store is unavailable: %s", trouble)
            self._trouble = trouble
            message = f"The response store is unavailable: {trouble}. Try again, or send the whole conversation"
            raise HttpError(503, "response_store_unavailable", f"{message} with store: false") from None
        if self._trouble:
            log.warning("The response store is available again")
            self._trouble = ""
        return result


def _trouble(error: Exception) -> str:
    """In our own words, since the server's may quote a command with its password or its prompt."""
    match error:
        case TimeoutError() | exceptions.TimeoutError():
            return f"it did not answer within {TIMEOUT_SECONDS} s"
        case exceptions.AuthenticationError() | exceptions.NoPermissionError():
            return "it refused the gateway's user or password"
        case exceptions.OutOfMemoryError():
            return "it is out of memory"
        case exceptions.ReadOnlyError():
            return "it is a read-only replica"
        case exceptions.ConnectionError() | OSError():
            return f"the connection failed ({type(error.__context__ or error).__name__})"
    return f"it refused a command ({type(error).__name__})"
