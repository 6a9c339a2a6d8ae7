"""A PDF page's text, in the order of the file.

PDFium's guesses at the gaps between pieces of text are measured again. It breaks a table's rows at random, gives any
gap one space, so that an empty cell vanishes, and joins a raised digit to the number before it.
"""

from typing import NamedTuple

import pypdfium2 as pdfium
import pypdfium2.raw as pdfium_c

from bulkhead_render.inputs import clean_text

_LINE_END_HYPHENS = ("\ufffe", "\x02")
_SPACE_WIDTH = 0.5
"""As a share of a line's height."""
_WIDEST_GAP = 60


class _Box(NamedTuple):
    left: float
    bottom: float
    right: float
    top: float

    @property
    def height(self) -> float:
        return self.top - self.bottom


def page_text(page: pdfium.PdfTextPage) -> str:
    def box(index: int) -> _Box:
        return _Box(*page.get_charbox(index, loose=True))

    pieces: list[str] = []
    last, gap = -1, ""
    for index in range(page.count_chars()):
        character = chr(min(pdfium_c.FPDFText_GetUnicode(page, index), 0x10FFFF))
        if character.isspace() and pdfium_c.FPDFText_IsGenerated(page, index):
            gap += character
            continue
        if gap and last >= 0:
            pieces.append(_gap(box(last), box(index), gap))
        elif character.isdecimal() and pieces and pieces[-1].isdecimal() and _is_raised(box(last), box(index)):
            pieces.append("^")
        pieces.append("-\n" if character in _LINE_END_HYPHENS else character.replace("\0", ""))
        last, gap = index, ""
    return clean_text("".join(pieces))


def _gap(before: _Box, after: _Box, guess: str) -> str:
    """A wide one keeps about its width, so that columns line up."""
    height = max(before.height, after.height)
    if height <= 0 or abs(after.bottom - before.bottom) > height / 4 or after.left < before.left:
        return guess
    spaces = round((after.left - before.right) / (_SPACE_WIDTH * height))
    return " " * min(spaces, _WIDEST_GAP) if spaces > 2 else " "


def _is_raised(before: _Box, after: _Box) -> bool:
    return after.height < 0.9 * before.height and after.bottom > before.bottom + 0.2 * before.height
