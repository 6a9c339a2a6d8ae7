"""A patient client of a gateway: it sends a request again until that has an answer or an error of its own."""

import asyncio
import contextlib
import itertools
import json
import logging
import os
import random
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import urlsplit

import aiohttp

from bulkhead.batch import DEFAULT_URL, KEY_VARIABLE
from bulkhead.batch.journal import Json
from bulkhead.errors import ConfigError, first_line
from bulkhead.protocol.identity import FINGERPRINT_HEADER

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 300
"""The run ends once the gateway has turned requests away for this long, has answered none, and is working on none."""
_RETRIED = (408, 429, 502, 503, 504)
_DENIED = (401, 403)
_LONGEST_PAUSE_SECONDS = 8
_CONNECT_SECONDS = 30


@dataclass(frozen=True)
class Gateway:
    url: str
    """Without `/v1`."""
    api_key: str | None


def client_key(given: str | None) -> str:
    return (given or os.environ.get(KEY_VARIABLE, "")).strip()


def gateway_url(given: str | None) -> str:
    given = given or DEFAULT_URL
    url = (given if "://" in given else f"http://{given}").strip().rstrip("/").removesuffix("/v1")
    with contextlib.suppress(ValueError):
        if (parts := urlsplit(url)).scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url
    raise ConfigError(f"--url takes a gateway's address, such as {DEFAULT_URL}, not {given!r}")


class Reply(NamedTuple):
    status: int
    body: Json | None
    error: Json | None
    """With `code` and `message`."""
    request_id: str | None
    fingerprint: str | None
    """Of the engine that answered."""


class Client:
    """Its methods raise ConfigError when the fault is the gateway's."""

    def __init__(self, http: aiohttp.ClientSession, url: str) -> None:
        self.url = url
        self._http = http
        self._answered_at = time.monotonic()
        self._warned_at = float("-inf")
        self._in_flight = 0

    async def models(self) -> list[Json] | None:
        """None while the gateway is busy. A wrong address or key is said at once."""
        try:
            async with self._http.get(f"{self.url}/v1/models", allow_redirects=False) as response:
                status, listing = response.status, _parsed(await response.read())
        except (aiohttp.ClientError, TimeoutError) as error:
            advice = "start one with bulkhead serve, or give --model"
            if isinstance(error, aiohttp.ClientConnectorCertificateError):
                advice = "to trust an authority of your own, put its certificate's path in SSL_CERT_FILE"
            elif isinstance(error, aiohttp.ClientSSLError | aiohttp.ServerDisconnectedError):
                advice = "check whether its URL begins with http or with https"
            raise ConfigError(f"no gateway answers at {self.url} ({first_line(error)}); {advice}") from None
        self._check_access(status)
        if status != 200 and status not in _RETRIED:
            raise ConfigError(f"{self.url} is not a gateway: /v1/models has the status {status}")
        return list((listing or {}).get("data", ())) if status == 200 else None

    async def post(self, route: str, body: bytes) -> Reply:
        refused_at, attempts = 0.0, itertools.count()
        while isinstance(outcome := await self._try(route, body), str):
            now = time.monotonic()
            refused_at = refused_at or now
            if now - max(self._answered_at, refused_at) > PATIENCE_SECONDS and not self._in_flight:
                raise ConfigError(f"the gateway has answered nothing for {PATIENCE_SECONDS} s: {outcome}")
            if now - self._warned_at > PATIENCE_SECONDS / 10:
                self._warned_at = now
                log.warning("Trying again: %s", outcome)
            await asyncio.sleep(min(2 ** next(attempts), _LONGEST_PAUSE_SECONDS) * random.uniform(0.5, 1))
        self._answered_at = time.monotonic()
        return outcome

    async def _try(self, route: str, data: bytes) -> Reply | str:
        """Or why it should be sent again."""
        self._in_flight += 1
        try:
            async with self._http.post(self.url + route, data=data, allow_redirects=False) as response:
                status, headers, text = response.status, response.headers, await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            return first_line(error)
        finally:
            self._in_flight -= 1
        self._check_access(status)
        body = _parsed(text)
        failure = None if status == 200 and body else _error(status, body)
        if failure and status in _RETRIED:
            return str(failure["message"])
        return Reply(status, body, failure, headers.get("x-request-id"), headers.get(FINGERPRINT_HEADER))

    def _check_access(self, status: int) -> None:
        if status in _DENIED:
            raise ConfigError(f"{self.url} refuses the API key (status {status}); give it with --api-key")


@contextlib.asynccontextmanager
async def connected(gateway: Gateway) -> AsyncIterator[Client]:
    headers = {"Content-Type": "application/json"}
    headers |= {"Authorization": f"Bearer {gateway.api_key}"} if gateway.api_key else {}
    timeout = aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), headers=headers, timeout=timeout) as http:
        yield Client(http, gateway.url)


@contextlib.contextmanager
def first_error() -> Iterator[None]:
    """Around a task group, to raise what failed first in place of the group."""
    try:
        yield
    except ExceptionGroup as errors:
        error: Exception = errors
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        raise error from None


def _parsed(text: bytes) -> Json | None:
    """A proxy's errors are not JSON."""
    try:
        body = json.loads(text)
    except ValueError:
        return None
    return body if isinstance(body, dict) else None


def _error(status: int, body: Json | None) -> Json:
    error = body["error"] if body and isinstance(body.get("error"), dict) else {}
    code = error.get("code") or error.get("type") or "http_error"
    return {"code": code, "message": error.get("message") or f"the status is {status}, without a JSON answer"}
