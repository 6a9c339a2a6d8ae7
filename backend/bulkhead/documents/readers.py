"""The reader of each format. Each imports its own library, so that one file loads only what it needs."""

import email
import email.policy
import mimetypes
import re
from collections.abc import Iterator
from email.message import EmailMessage
from pathlib import PurePath
from typing import Any, cast

from bulkhead.documents.content import (
    IMAGE_SUFFIXES,
    SUFFIXES,
    TEXT_SUFFIXES,
    Content,
    DocumentError,
    Limits,
    clean_lines,
)

_HEADERS = ("From", "To", "Cc", "Date", "Subject")
_MAX_MAIL_DEPTH = 8


def read_content(data: bytes, suffix: str, limits: Limits) -> Content:
    content = _read(data, suffix, limits, depth=0)
    limits.check(len(content.text), len(content.scans))
    if not content.text.strip() and not content.scans:
        raise DocumentError("it has no text")
    return content


def _read(data: bytes, suffix: str, limits: Limits, depth: int) -> Content:
    if suffix == ".pdf":
        from bulkhead.documents.pdf import read_pdf

        return read_pdf(data, limits)
    if suffix in IMAGE_SUFFIXES:
        from bulkhead.documents.scans import read_image

        return read_image(data, limits)
    if suffix == ".eml":
        return _mail(_parsed_mail(data), limits, depth)
    if suffix in TEXT_SUFFIXES:
        return Content(_text(data))
    from bulkhead.documents.markup import read_docx, read_html

    return Content(read_docx(data) if suffix == ".docx" else read_html(data))


def _text(data: bytes) -> str:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise DocumentError(f"it is not UTF-8 (at byte {error.start}); save it in that encoding") from None
    if "\0" in text:
        raise DocumentError("it is not UTF-8 text, since it has a null byte; save it in that encoding")
    return re.sub(r"\r\n?", "\n", text).rstrip()


def _parsed_mail(data: bytes) -> EmailMessage:
    message = email.message_from_bytes(data.removeprefix(b"\xef\xbb\xbf"), policy=email.policy.default)
    return cast(EmailMessage, message)


def _mail(message: EmailMessage, limits: Limits, depth: int) -> Content:
    """With its attachments. Those of other formats are only named."""
    if depth > _MAX_MAIL_DEPTH:
        raise DocumentError(f"it has mails within mails, over {_MAX_MAIL_DEPTH} deep")
    texts, scans = ["\n".join(f"{name}: {message[name]}" for name in _HEADERS if message[name])], []
    if body := message.get_body(("plain", "html")):
        from bulkhead.documents.markup import html_text

        text = _decoded(body)
        texts.append(html_text(text) if body.get_content_subtype() == "html" else clean_lines(text.splitlines()))
    for part in _attachments(message, body):
        name = part.get_filename() or part.get_content_type()
        try:
            content = _attachment(part, limits, depth + 1)
        except DocumentError as error:
            raise DocumentError(f"in its attachment {name!r}: {error}") from None
        texts.append(f"Attachment: {name}\n{content.text}".strip())
        scans += [scan._replace(page=None) for scan in content.scans]
    return Content("\n\n".join(filter(None, texts)), scans=tuple(scans))


def _attachments(part: Any, body: Any) -> Iterator[Any]:
    """Not the other versions of the body, nor the pictures that it shows, which are mostly logos."""
    kind = part.get_content_type()
    if part.get_content_maintype() == "multipart":
        for inner in part.iter_parts():
            is_version = kind == "multipart/alternative" and inner.get_content_maintype() == "text"
            if not is_version and not (kind == "multipart/related" and not inner.is_attachment()):
                yield from _attachments(inner, body)
    elif part is not body:
        yield part


def _attachment(part: Any, limits: Limits, depth: int) -> Content:
    if part.get_content_type() == "message/rfc822":
        return _mail(part.get_content(), limits, depth)
    if part.get_content_type() == "text/plain":
        return Content(clean_lines(_decoded(part).splitlines()))
    suffix = PurePath(part.get_filename() or "").suffix.lower() or mimetypes.guess_extension(part.get_content_type())
    return _read(part.get_payload(decode=True), suffix, limits, depth) if suffix in SUFFIXES else Content("")


def _decoded(part: Any) -> str:
    """The standard's default is ASCII, of which UTF-8 is the usual extension."""
    return str(part.get_payload(decode=True).decode(part.get_content_charset("utf-8"), "replace"))
