"""A request's PDFs, in each API's spelling. They become text, and images of scanned pages, before all else reads it."""

import re
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from bulkhead.documents.content import Content, DocumentError, Limits
from bulkhead.documents.helper import DocumentReader
from bulkhead.errors import RequestError
from bulkhead.gateway.apis.context import Context
from bulkhead.gateway.http.failures import Json
from bulkhead.gateway.http.request import HttpRequest
from bulkhead.gateway.routing.models import ChosenModel
from bulkhead_render.images.reader import MAX_IMAGES
from bulkhead_render.images.sources import from_base64
from bulkhead_render.inputs import as_list, as_object, as_text
from bulkhead_render.request.images import ImageSource
from bulkhead_render.request.messages import MAX_PARTS

MAX_DOCUMENTS = 32
MAX_PAGES = 1000
MAX_CHARACTERS = 4 << 20
MAX_SECONDS = 20
"""The last two are of all a request's documents."""

_TYPES = ("file", "input_file", "document")
_MENTION = re.compile(b'"(?:%b)"' % "|".join(_TYPES).encode())


async def read_documents(
    context: Context, request: HttpRequest, model: ChosenModel, fields: Json, key: str, counting: bool = False
) -> bool:
    """Replaces them in `fields[key]`, the list of messages or items. Returns whether there were any.

    When `counting`, one that cannot be read stays, to count as nothing like other media.
    """
    if not _MENTION.search(request.body):
        return False
    holders = await context.read(request, lambda: list(_lists_with_documents(fields.get(key), key)))
    if not holders:
        return False
    if (count := sum(_is_document(part) for _, parts in holders for part in parts)) > MAX_DOCUMENTS:
        raise RequestError(f"the request has {count} documents; the limit is {MAX_DOCUMENTS}")
    reading = _Reading(context.documents, takes_images=model.renderer.images is not None, counting=counting)
    await context.render(request, partial(reading.replace_all, holders), "documents")
    request.charge(reading.size)
    return True


def refuse_citations(block: Json, path: str) -> None:
    if as_object(block.get("citations") or {}, f"{path}.citations").get("enabled"):
        raise RequestError(f"{path}.citations is not supported; for a JSON answer, set structured_outputs.spans")


def _is_document(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _TYPES


def _lists_with_documents(items: Any, path: str) -> Iterator[tuple[str, list[Any]]]:
    """A tool's result may hold them too."""
    for index, item in enumerate(items if isinstance(items, list) else ()):
        for key in ("content", "output") if isinstance(item, dict) else ():
            if isinstance(parts := item.get(key), list):
                yield from _lists_with_documents(parts, where := f"{path}[{index}].{key}")
                if any(map(_is_document, parts)):
                    yield where, parts


class _Reading:
    def __init__(self, reader: DocumentReader, takes_images: bool, counting: bool) -> None:
        self._counting = counting
        self.size = 0
        """Of all that took the documents' places."""
        self._reader = reader
        self._deadline = 0.0
        self._limits = Limits(MAX_PAGES, MAX_CHARACTERS, MAX_IMAGES if takes_images else 0, MAX_SECONDS)

    def replace_all(self, holders: list[tuple[str, list[Any]]]) -> None:
        for path, parts in holders:
            parts[:] = [new for index, part in enumerate(parts) for new in self._replacement(part, f"{path}[{index}]")]

    def _replacement(self, part: Any, path: str) -> list[Any]:
        try:
            return self._parts(part, path) if _is_document(part) else [part]
        except RequestError:
            if self._counting:
                return [part]
            raise

    def _parts(self, part: Json, path: str) -> list[Json]:
        refuse_citations(part, path)
        given = as_object(part.get("source") or part.get("file") or part, path)
        title = part.get("title") or given.get("filename")
        heading = [as_text(each, f"{path}'s title and context") for each in (title, part.get("context")) if each]
        if given.get("type") == "content":  # Anthropic's, of text and image blocks
            blocks = given.get("content")
            if isinstance(blocks, str):
                blocks = [{"type": "text", "text": blocks}]
            headings = [{"type": "text", "text": each} for each in heading]
            return [*headings, *as_list(blocks, f"{path}.source.content", MAX_PARTS)]
        if given.get("type") == "text":
            content = Content(as_text(given.get("data"), f"{path}.source.data"))
        elif isinstance(data := given.get("file_data") or given.get("data"), str):
            content = self._read(data, path)
        else:
            raise RequestError(f"{path} must give its document as base64; URLs and stored files are not supported")
        parts: list[Json] = [{"type": "text", "text": "\n\n".join([*heading, content.text]).strip()}]
        for scan in content.scans:
            kind = "image" if part["type"] == "document" else "image_url"
            parts.append({"type": kind, "image_url": {"url": scan.url}})
        self.size += len(content.text) + sum(len(scan.url) for scan in content.scans)
        return parts

    def _read(self, text: str, path: str) -> Content:
        data = from_base64(ImageSource(path, text.strip()))
        suffix = ".txt" if text.lstrip().startswith("data:text/plain") else ".pdf"
        self._deadline = self._deadline or time.monotonic() + MAX_SECONDS
        if (seconds := self._deadline - time.monotonic()) <= 0:
            raise RequestError(f"{path} cannot be read: the request's documents took over {MAX_SECONDS} s, the limit")
        try:
            content = self._reader.read(data, suffix, self._limits._replace(seconds=seconds))
        except DocumentError as error:
            raise RequestError(f"{path} cannot be read: {error}") from None
        self._limits = self._limits._replace(characters=self._limits.characters - len(content.text))
        return content
