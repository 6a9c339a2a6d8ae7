import io
import zipfile
from contextlib import closing

import docx
import pytest
from PIL import Image
from reportlab.platypus import Paragraph, SimpleDocTemplate, Table

from bulkhead.documents.content import DocumentError, Limits
from bulkhead.documents.helper import DocumentReader
from support.documents import mail, pdf, word_file
from support.pictures import file_of, plain

LIMITS = Limits(pages=3, characters=1000, scans=0, seconds=60)
WITH_VISION = LIMITS._replace(scans=2)
TEXT = "Café Brühl\nTotal: £4.50"


@pytest.fixture(scope="module")
def reader():
    with closing(DocumentReader()) as reader:
        yield reader


FILES = {
    "plain.txt": TEXT.encode(),
    "windows.md": b"\xef\xbb\xbf" + TEXT.replace("\n", "\r\n").encode() + b"\r\n",
    "undeclared.html": "<style>p{}</style><script>x()</script><div>Café Brühl<br>Total: <b>&pound;4.50</b>".encode(),
    "declared.html": '<meta charset="latin-1"><div>Café Brühl</div><div>Total: £4.50</div>'.encode("latin-1"),
    "word.docx": word_file(TEXT),
    "text.pdf": pdf(TEXT),
}


@pytest.mark.parametrize("name", FILES)
def test_each_format_gives_the_same_text(reader, name):
    assert reader.read(FILES[name], name[name.index(".") :], LIMITS).text == TEXT


def test_a_tables_rows_stay_on_their_lines(reader):
    word = reader.read(word_file("Hi", header="Acme", table=[["tea", "2"], ["jam", "3"]]), ".docx", LIMITS)
    assert word.text.split("\n") == ["Acme", "", "Hi", "", "tea | 2", "jam | 3"]
    html = reader.read(b"<table><tr><td>tea<td>2<td><tr><td>jam<td><td>3</table>", ".html", LIMITS)
    assert html.text == "tea | 2 |\njam | | 3"


def test_a_pdfs_rows_stay_whole_and_show_an_empty_cell(reader):
    rows = [["Item", "Debit", "Credit"], *([f"Rent{n}", "500", ""] for n in range(60)), ["Refund", "", "500"]]
    SimpleDocTemplate(file := io.BytesIO()).build([Table(rows, colWidths=90)])
    lines = list(filter(None, reader.read(file.getvalue(), ".pdf", LIMITS._replace(characters=9999)).text.split("\n")))
    assert [line.split() for line in lines] == [list(filter(None, row)) for row in rows]
    for line, column in ((lines[1], "Debit"), (lines[-1], "Credit")):
        assert abs(line.index("500") - lines[0].index(column)) <= 3


def test_a_values_look_is_kept_where_it_changes_the_value(reader):
    html = b"<dl><dt>Was<dd><s>20</s><dt>Now<dd>12<sup>50</sup></dl>PO<input value=7><input type=hidden value=8>"
    assert reader.read(html, ".html", LIMITS).text == "Was\n~~20~~\nNow\n12^50\nPO 7"

    paragraph = (document := docx.Document()).add_paragraph("a<b & 12")
    paragraph.add_run("50").font.superscript = True
    document.save(file := io.BytesIO())
    assert reader.read(file.getvalue(), ".docx", LIMITS).text == "a<b & 12^50"

    text = Paragraph("12<super>50</super>")
    SimpleDocTemplate(file := io.BytesIO()).build([text])
    assert reader.read(file.getvalue(), ".pdf", LIMITS).text == "12^50"


def test_a_mail_has_its_headers_one_body_and_its_attachments(reader):
    data = mail("Grüße", "<p>Grüße</p>", {"bill.pdf": pdf(TEXT), "meeting.ics": b"BEGIN"})
    head = "From: Zoë <zoe@example.com>\nSubject: Your order\n\nGrüße"
    assert (
        reader.read(data, ".eml", LIMITS).text == f"{head}\n\nAttachment: bill.pdf\n{TEXT}\n\nAttachment: meeting.ics"
    )


def test_a_pdf_knows_its_pages_and_its_filled_fields(reader):
    def form(canvas):
        canvas.drawString(40, 700, "Name:")
        canvas.acroForm.textfield("Ada", x=90, y=690)

    content = reader.read(pdf("one", "", form), ".pdf", LIMITS)
    assert [content.page_at(content.text.index(word)) for word in ("one", "Name", "Ada")] == [1, 3, 3]


def test_scans_are_for_a_vision_model(reader):
    content = reader.read(pdf(TEXT, plain("red")), ".pdf", WITH_VISION)
    assert content.text.strip() == TEXT and [scan.page for scan in content.scans] == [2]
    Image.new("L", (9, 9)).save(tiff := io.BytesIO(), "TIFF", save_all=True, append_images=[Image.new("1", (9, 9))])
    assert [scan.page for scan in reader.read(tiff.getvalue(), ".tif", WITH_VISION).scans] == [1, 2]


def bomb():
    original = zipfile.ZipFile(io.BytesIO(word_file("a")))
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as packed:
        for name in original.namelist():
            packed.writestr(name, original.read(name).replace(b">a<", b">" + b"a" * 5_000_000 + b"<"))
    return file.getvalue()


BAD = {
    "locked.pdf": (pdf(TEXT, password="secret"), "it is encrypted"),
    "cut.pdf": (pdf(TEXT)[:300], "it is damaged"),
    "long.pdf": (pdf(*"abcd"), "4 pages; the limit is 3"),
    "blank.pdf": (pdf(""), "it has no text"),
    "scan.pdf": (pdf(TEXT, plain("red")), "page 2 is an image or a scan.*vision model"),
    "outlines.pdf": (pdf(lambda canvas: [canvas.circle(x, 400, 3) for x in range(99)]), "an image or a scan"),
    "photo.png": (file_of(plain("red")), "vision model"),
    "scan.eml": (mail("See", attachments={"a.pdf": pdf(plain("red"))}), "attachment 'a.pdf': page 1 is an image"),
    "false.png": (b"text", "is not a .png file"),
    "false.docx": (b"text", "is not a .docx file"),
    "locked.docx": (b"\xd0\xcf\x11\xe0 and so on", "encrypted"),
    "bomb.docx": (bomb(), "limit of 1,000 characters"),
    "latin.txt": (TEXT.encode("latin-1"), "not UTF-8"),
    "wide.txt": ("Total".encode("utf-16-le"), "not UTF-8"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_fails_alone_with_its_cause(reader, name):
    data, cause = BAD[name]
    with pytest.raises(DocumentError, match=cause):
        reader.read(data, name[name.index(".") :], LIMITS)
    assert reader.read(b"fine", ".txt", LIMITS).text == "fine"


def test_a_reader_that_takes_too_long_is_ended(reader):
    with pytest.raises(DocumentError, match="took over 0 s"):
        reader.read(b"<p>a" * 200_000, ".html", LIMITS._replace(seconds=0.001))
    assert reader.read(b"fine", ".txt", LIMITS).text == "fine"
