"""Triton's HTTP and metrics ports."""

import asyncio
import json
import re
from pathlib import Path

import aiohttp
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send
from yarl import URL

from bulkhead.errors import StoppedError
from bulkhead.gateway.http.bodies import UPLOAD_SECONDS, ClientLeft, Upload
from bulkhead.gateway.http.endpoint import skip_rest, while_connected
from bulkhead.gateway.http.failures import HttpError
from bulkhead.gateway.http.keys import ApiKeys
from bulkhead.launch.ports.upstream import Upstream, passed_on

MAX_BODY_BYTES = 64 << 20
"""The default of current Triton releases."""
_OBJECT_START = re.compile(rb"(?:\xef\xbb\xbf)?\s*\{\s*")


class HttpProxy:
    """An ASGI application. Its own errors have Triton's form."""

    def __init__(self, upstream: Upstream, socket: Path, keys: ApiKeys) -> None:
        self._upstream = upstream
        self._keys = keys
        self._session = aiohttp.ClientSession(
            connector=aiohttp.UnixConnector(str(socket), limit=0),
            timeout=aiohttp.ClientTimeout(),
            auto_decompress=False,
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        upload = Upload(receive)
        try:
            key = self._keys.name(dict(scope["headers"]))
            body = await _read(upload)
            with self._upstream.call(key) as caller:
                await while_connected(self._pass_on(scope, body, caller, send), receive)
            await send({"type": "http.response.body", "body": b""})
        except HttpError as error:
            await skip_rest(upload)
            await JSONResponse({"error": str(error)}, error.status)(scope, receive, send)
        except (ClientLeft, aiohttp.ClientError):  # if Triton broke off its response, the client sees the same
            pass

    async def close(self) -> None:
        await self._session.close()

    async def _pass_on(self, scope: Scope, body: bytes, caller: tuple[str, str], send: Send) -> None:
        path, query = scope["raw_path"].decode("latin-1"), scope["query_string"].decode("latin-1")
        url = URL.build(scheme="http", host="triton", path=path, query_string=query, encoded=True)
        given = ((name.decode("latin-1"), value.decode("latin-1")) for name, value in scope["headers"])
        headers = [(name, value) for name, value in passed_on(given) if name != "content-length"]
        if scope["path"].endswith(("/generate", "/generate_stream")):  # where Triton forwards no header
            body = _with_member(body, *caller)
        else:
            headers.append(caller)
        try:
            response = await self._session.request(
                scope["method"], url, headers=headers, data=body or None, allow_redirects=False
            )
        except aiohttp.ClientError:
            raise HttpError(503, "engine_stopped", str(StoppedError("Triton is not running"))) from None
        async with response:
            kept = [(name.encode(), value.encode()) for name, value in passed_on(response.headers.items())]
            await send({"type": "http.response.start", "status": response.status, "headers": kept})
            async for part in response.content.iter_any():
                await send({"type": "http.response.body", "body": part, "more_body": True})


async def _read(upload: Upload) -> bytes:
    body = bytearray()
    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            while not upload.complete and len(body) <= MAX_BODY_BYTES:
                body += await upload.read()
    except TimeoutError:
        raise HttpError(408, "upload_timeout", f"the body did not arrive within {UPLOAD_SECONDS} s") from None
    if len(body) > MAX_BODY_BYTES:
        raise HttpError(413, "request_too_large", f"the body is too large: the limit is {MAX_BODY_BYTES} bytes")
    return bytes(body)


def _with_member(body: bytes, name: str, value: str) -> bytes:
    if not (start := _OBJECT_START.match(body)):
        raise HttpError(400, "invalid_request", "the body must be a JSON object, and not compressed")
    rest = body[start.end() :]
    separator = b"" if rest.startswith(b"}") else b","
    return json.dumps({name: value}).encode().removesuffix(b"}") + separator + rest
