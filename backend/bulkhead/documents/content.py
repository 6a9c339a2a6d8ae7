"""What reading a file gives, and what it may cost."""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

INSTALL_ADVICE = "pip install 'triton-bulkhead[documents]'"
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff")
TEXT_SUFFIXES = (".txt", ".text", ".md", ".markdown")
SUFFIXES = (*TEXT_SUFFIXES, ".html", ".htm", ".xhtml", ".eml", ".docx", ".pdf", *IMAGE_SUFFIXES)
PAGE_BREAK = "\n\n"


class DocumentError(Exception):
    """One document has failed. The message goes on from its name, as in "it is encrypted"."""


class Limits(NamedTuple):
    pages: int
    characters: int
    scans: int
    """0 for a model that takes no images."""
    seconds: float

    def check(self, characters: int, scans: int, what: str = "it") -> None:
        """`what` is the last scan."""
        if characters > self.characters:
            raise DocumentError(f"it takes the text past the limit of {self.characters:,} characters")
        if scans and not self.scans:
            raise DocumentError(f"{what} is an image or a scan, and this model takes only text; use a vision model")
        if scans > self.scans:
            raise DocumentError(f"it has over {self.scans} scanned pages, which is the limit")


class Scan(NamedTuple):
    page: int | None
    """From 1."""
    url: str
    """A JPEG, as a data URL."""


@dataclass(frozen=True)
class Content:
    text: str
    page_starts: tuple[int, ...] = ()
    """Where each page begins in the text, for a format that has pages."""
    scans: tuple[Scan, ...] = ()

    def page_at(self, offset: int) -> int | None:
        return bisect_right(self.page_starts, offset) or None


def clean_lines(lines: Iterable[str]) -> str:
    """Without spaces at their ends, and with no two blank ones in a row."""
    kept: list[str] = []
    for line in map(str.rstrip, lines):
        if line or (kept and kept[-1]):
            kept.append(line)
    return "\n".join(kept).rstrip()
