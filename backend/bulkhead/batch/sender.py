"""Sending a batch's requests to a gateway, enough at once to keep it full."""

import asyncio
import itertools
import json
import logging
import random
import time
from collections.abc import Iterable
from dataclasses import dataclass

import aiohttp

from bulkhead.batch.progress import show_progress
from bulkhead.batch.requests import BatchRequest
from bulkhead.batch.results import Json, Results
from bulkhead.errors import ConfigError, first_line
from bulkhead.protocol.identity import FINGERPRINT_HEADER

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 300
"""The run ends once the gateway has turned requests away for this long, has answered none, and is working on none."""
_OPEN_BYTES = 64 << 20
_RETRIED = (408, 429, 502, 503, 504)
_DENIED = (401, 403)
_LONGEST_PAUSE_SECONDS = 8
_CONNECT_SECONDS = 30


@dataclass(frozen=True)
class Gateway:
    url: str
    """Without `/v1`."""
    api_key: str | None


async def run_batch(requests: Iterable[BatchRequest], results: Results, gateway: Gateway, concurrency: int) -> None:
    """Raises ConfigError when the fault is the gateway's. The requests that are left then have no row."""
    headers = {"Content-Type": "application/json"}
    headers |= {"Authorization": f"Bearer {gateway.api_key}"} if gateway.api_key else {}
    timeout = aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), headers=headers, timeout=timeout) as http:
        sender = _Sender(http, gateway.url, results)
        await sender.check()
        try:
            async with asyncio.TaskGroup() as group:
                progress = group.create_task(show_progress(results))
                await sender.send_all(requests, concurrency)
                progress.cancel()
        except* (ConfigError, OSError) as errors:
            error: BaseException = errors
            while isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]
            raise error from None


class _Sender:
    def __init__(self, http: aiohttp.ClientSession, url: str, results: Results) -> None:
        self._http = http
        self._url = url
        self._results = results
        self._answered_at = time.monotonic()
        self._warned_at = float("-inf")
        self._open = self._open_bytes = self._in_flight = 0
        self._ended = asyncio.Event()

    async def check(self) -> None:
        """A wrong address, key or model is said at once."""
        try:
            async with self._http.get(f"{self._url}/v1/models", allow_redirects=False) as response:
                status, listing = response.status, _parsed(await response.read())
        except (aiohttp.ClientError, TimeoutError) as error:
            advice = "start one with bulkhead serve, or give --model"
            raise ConfigError(f"no gateway answers at {self._url} ({first_line(error)}); {advice}") from None
        self._check_access(status)
        if status != 200 and status not in _RETRIED:
            raise ConfigError(f"{self._url} is not a gateway: /v1/models has the status {status}")
        if status == 200:
            models = (listing or {}).get("data", ())
            self._results.check_server({model["id"]: model.get("system_fingerprints", ()) for model in models})

    async def send_all(self, requests: Iterable[BatchRequest], concurrency: int) -> None:
        async with asyncio.TaskGroup() as group:
            for request in requests:
                if request.row_id not in self._results.wanted:
                    break  # the input has changed, which the command reports
                if request.row_id in self._results.done:
                    continue
                if request.fault:
                    self._results.write(request, None, {"code": "invalid_line", "message": request.fault})
                    continue
                while self._open >= concurrency or self._open_bytes > _OPEN_BYTES:
                    self._ended.clear()
                    await self._ended.wait()
                self._open, self._open_bytes = self._open + 1, self._open_bytes + len(request.body)
                group.create_task(self._send(request))
                await asyncio.sleep(0)  # so that the first are under way while the rest are read

    async def _send(self, request: BatchRequest) -> None:
        refused_at = 0.0
        for attempt in itertools.count():
            self._in_flight += 1
            trouble = await self._try(request)
            self._in_flight -= 1
            if not trouble:
                break
            now = time.monotonic()
            refused_at = refused_at or now
            if now - max(self._answered_at, refused_at) > PATIENCE_SECONDS and not self._in_flight:
                raise ConfigError(f"the gateway has answered nothing for {PATIENCE_SECONDS} s: {trouble}")
            if now - self._warned_at > PATIENCE_SECONDS / 10:
                self._warned_at = now
                log.warning("Trying again: %s", trouble)
            await asyncio.sleep(min(2**attempt, _LONGEST_PAUSE_SECONDS) * random.uniform(0.5, 1))
        self._answered_at = time.monotonic()
        self._open, self._open_bytes = self._open - 1, self._open_bytes - len(request.body)
        self._ended.set()

    async def _try(self, request: BatchRequest) -> str | None:
        """Writes its row, or returns why it should be sent again."""
        try:
            async with self._http.post(self._url + request.route, data=request.body, allow_redirects=False) as response:
                status, headers, text = response.status, response.headers, await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            return first_line(error)
        self._check_access(status)
        body = _parsed(text)
        error_row = None if status == 200 and body else _error(status, body)
        if error_row and status in _RETRIED:
            return str(error_row["message"])
        answer = {"status_code": status, "request_id": headers.get("x-request-id"), "body": body}
        self._results.write(request, answer, error_row, headers.get(FINGERPRINT_HEADER))
        return None

    def _check_access(self, status: int) -> None:
        if status in _DENIED:
            raise ConfigError(f"{self._url} refuses the API key (status {status}); give it with --api-key")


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
