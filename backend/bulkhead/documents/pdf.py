"""PDFs, by PDFium."""

from contextlib import closing

import pypdfium2 as pdfium
import pypdfium2.raw as pdfium_c

from bulkhead.documents.content import PAGE_BREAK, Content, DocumentError, Limits, Scan, clean_lines
from bulkhead.documents.pdf_text import page_text
from bulkhead.documents.scans import LONGEST_SIDE, as_scan

_STAMP_LENGTH = 100
"""A scan may have this much text: a page number, or the scanner's name."""


def read_pdf(data: bytes, limits: Limits) -> Content:
    try:
        document = pdfium.PdfDocument(data)
    except pdfium.PdfiumError as error:
        if error.err_code in (pdfium_c.FPDF_ERR_PASSWORD, pdfium_c.FPDF_ERR_SECURITY):
            raise DocumentError("it is encrypted; save a copy without the password") from None
        raise DocumentError("it is damaged, or is not a PDF") from None
    with closing(document):
        if len(document) > limits.pages:
            raise DocumentError(f"it has {len(document):,} pages; the limit is {limits.pages:,}")
        document.init_forms()
        texts, starts, scans, length = [], [], list[Scan](), 0
        for index in range(len(document)):
            with closing(document[index]) as page:  # filled fields and typed notes become the page's own text
                pdfium_c.FPDFPage_Flatten(page, pdfium_c.FLAT_NORMALDISPLAY)
            with closing(document[index]) as page:
                text = clean_lines(page_text(page.get_textpage()).splitlines())
                if _is_scanned(page, text):
                    limits.check(length, len(scans) + 1, f"page {index + 1}")
                    scans.append(as_scan(page.render(LONGEST_SIDE / max(page.get_size())).to_pil(), index + 1))
                    text = ""
            texts.append(text)
            starts.append(length)
            length += len(text) + len(PAGE_BREAK)
            limits.check(length, 0)
    return Content(PAGE_BREAK.join(texts), tuple(starts), tuple(scans))


def _is_scanned(page: pdfium.PdfPage, text: str) -> bool:
    """Or drawn: letters that were turned into outlines are no text either. A blank page is neither."""
    if len(text) > _STAMP_LENGTH:
        return False
    images = [each.get_bounds() for each in page.get_objects([pdfium_c.FPDF_PAGEOBJ_IMAGE])]
    covered = sum((right - left) * (top - bottom) for left, bottom, right, top in images)
    share = covered / (page.get_width() * page.get_height())
    if text:
        return share > 0.5
    outlines = sum(pdfium_c.FPDFPath_CountSegments(each) for each in page.get_objects([pdfium_c.FPDF_PAGEOBJ_PATH]))
    return share > 0.05 or outlines > 500
