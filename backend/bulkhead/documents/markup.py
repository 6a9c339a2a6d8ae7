"""HTML and DOCX. The text keeps a look that changes a value: a raised 50 is `^50`, and a struck one `~~50~~`."""

import html
import io
import re
from collections.abc import Iterator

from bs4 import BeautifulSoup, UnicodeDammit
from docx2python import docx2python
from inscriptis import get_text
from inscriptis.css_profiles import CSS_PROFILES
from inscriptis.model.config import ParserConfig

from bulkhead.documents.content import DocumentError, clean_lines

_CELL_GAP = " | "
_OLE_SIGNATURE = b"\xd0\xcf\x11\xe0"
_MORE_BLOCKS = (
    "section",
    "dl",
    "dt",
    "dd",
    "details",
    "summary",
    "form",
    "fieldset",
    "legend",
    "center",
    "caption",
    "hr",
)
_CSS = CSS_PROFILES["strict"] | dict.fromkeys(_MORE_BLOCKS, CSS_PROFILES["strict"]["div"])
_UNSHOWN_INPUTS = ("hidden", "password", "submit", "button", "reset", "image")
_RAISED = re.compile(r"<su[pb]>(?=(?:<[^<>]*>)*\d)")
_STRUCK = re.compile(r"</?s>")


def read_html(data: bytes) -> str:
    return html_text(UnicodeDammit(data, is_html=True, user_encodings=["utf-8"]).unicode_markup or "")


def html_text(markup: str) -> str:
    """The cells of a table's row stay on one line, the empty ones too."""
    page = BeautifulSoup(markup, "lxml")
    for tag in page.select("template, [hidden], select:has(option[selected]) option:not([selected])"):
        tag.decompose()
    for tag in page.select("sup, sub"):
        if tag.get_text()[:1].isdecimal():
            tag.insert(0, "^")
    for tag in page.select("s, del, strike"):
        tag.insert(0, "~~")
        tag.append("~~")
    for tag in page.select("input"):
        if (kind := str(tag.get("type")).lower()) in ("checkbox", "radio"):
            tag.replace_with(" [x] " if tag.has_attr("checked") else " [ ] ")
        elif kind not in _UNSHOWN_INPUTS:
            tag.replace_with(f" {tag.get('value', '')} ")
    lines = get_text(str(page), ParserConfig(css=_CSS, table_cell_separator=_CELL_GAP)).splitlines()
    return clean_lines(" ".join(line.split()) for line in lines if line.strip(" |") or not line.strip())


def read_docx(data: bytes) -> str:
    """With its headers, footers, notes and text boxes."""
    if data.startswith(_OLE_SIGNATURE):
        raise DocumentError("it is encrypted, or is an old .doc file; save it as .docx without a password")
    with docx2python(io.BytesIO(data), html=True, duplicate_merged_cells=False) as document:
        lines = [line for table in document.document for line in _table_lines(table)]
    marked = (_STRUCK.sub("~~", _RAISED.sub("^", line)) for line in lines)
    return clean_lines(html.unescape(re.sub("<[^<>]*>", "", line)) for line in marked)


def _table_lines(table: list[list[list[str]]]) -> Iterator[str]:
    """What is outside tables comes as a table of one cell."""
    for row in table:
        yield from row[0] if len(row) == 1 else [_CELL_GAP.join(" ".join(cell) for cell in row)]
    yield ""
