"""Reading a batch's input, a line at a time."""

import codecs
import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from bulkhead.errors import ConfigError, RequestError
from bulkhead.protocol.json_text import encoded
from bulkhead_render.inputs import MAX_JSON_LENGTH, as_bool, as_object, shown

ROUTES = ("/v1/chat/completions", "/v1/responses", "/v1/completions", "/v1/messages", "/v1/embeddings", "/v1/classify")
ROW_PREFIX = "batch_req_"
MAX_ID_LENGTH = 1024


@dataclass(frozen=True)
class BatchRequest:
    row_id: str
    """A digest of the request, by which a later run knows its row."""
    custom_id: str | int | None
    route: str = ""
    body: bytes = b""
    fault: str = ""
    """Why it cannot be sent."""


def read_requests(path: Path) -> Iterator[BatchRequest]:
    """They are numbered without the blank lines, so that those change no row."""
    seen: set[str] = set()
    with path.open("rb") as file:
        for number, line in enumerate(filter(None, bounded_lines(file)), 1):
            custom_id = None
            try:
                fields = as_object(line, "the line")
                custom_id = _custom_id(fields, seen)
                route, body = _route(fields), _body(fields)
            except RequestError as error:
                fault = f"Request {number} of the file: {error.reason}"
                yield BatchRequest(_row_id(b"%d %b" % (number, line)), custom_id, fault=fault)
            else:
                yield BatchRequest(_row_id(encoded([str(custom_id), route]) + body), custom_id, route, body)


def row_ids(path: Path) -> set[str]:
    """Raises ConfigError for a file that is not a batch at all."""
    if not path.is_file():
        raise ConfigError(f"{path} is not a file" if path.exists() else f"{path} does not exist")
    ids, fault, any_valid = set(), "", False
    for request in read_requests(path):
        ids.add(request.row_id)
        fault, any_valid = fault or request.fault, any_valid or not request.fault
    if not any_valid:
        example = json.dumps({"custom_id": "a", "method": "POST", "url": ROUTES[0], "body": {"messages": []}})
        raise ConfigError(f"{path} has no request: it must be UTF-8, with lines such as {example}. {fault}".strip())
    return ids


def bounded_lines(file: BinaryIO) -> Iterator[bytes]:
    """Of a line past the limit, only enough is kept to refuse it."""
    while line := file.readline(MAX_JSON_LENGTH + 1):
        if len(line) <= MAX_JSON_LENGTH:
            yield line.removeprefix(codecs.BOM_UTF8).strip()
            continue
        yield (rest := line)
        while rest and not rest.endswith(b"\n"):
            rest = file.readline(MAX_JSON_LENGTH)


def _row_id(content: bytes) -> str:
    return ROW_PREFIX + hashlib.blake2b(content, digest_size=16).hexdigest()


def _custom_id(fields: dict[str, Any], seen: set[str]) -> str | int:
    """A repeated one is refused before it is returned, so that no id has two rows."""
    given = fields.get("custom_id")
    if not isinstance(given, str | int) or isinstance(given, bool) or not 0 < len(str(given)) <= MAX_ID_LENGTH:
        raise RequestError(f"custom_id must be a string of 1 to {MAX_ID_LENGTH} characters, not {shown(given)}")
    if str(given) in seen:
        raise RequestError(f"an earlier request has the custom_id {shown(given)}")
    seen.add(str(given))
    return given


def _route(fields: dict[str, Any]) -> str:
    if str(method := fields.get("method") or "POST").upper() != "POST":
        raise RequestError(f"method must be POST, not {shown(method)}")
    url = fields.get("url") or ROUTES[0]
    if (route := "/v1/" + str(url).strip("/").removeprefix("v1/")) not in ROUTES:
        raise RequestError(f"url must be one of {', '.join(ROUTES)}, not {shown(url)}")
    return route


def _body(fields: dict[str, Any]) -> bytes:
    body = as_object(fields.get("body"), "body")
    if as_bool(body.get("stream") or False, "body.stream"):
        raise RequestError("body.stream must be false in a batch")
    return encoded(body)
