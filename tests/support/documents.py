"""Files of each format, written by libraries other than those that read them."""

import io
from email.message import EmailMessage

import docx
from PIL import Image
from reportlab.lib.utils import ImageReader
from reportlab.pdfgen.canvas import Canvas


def pdf(*pages, password=None):
    """A page is a text, an image, or a function that draws on the canvas."""
    canvas = Canvas(file := io.BytesIO(), encrypt=password, invariant=True)
    for page in pages:
        if isinstance(page, Image.Image):
            canvas.drawImage(ImageReader(page), 0, 0, *canvas._pagesize)
        elif callable(page):
            page(canvas)
        else:
            text = canvas.beginText(40, 800)
            text.setFont("Helvetica", 9)
            text.textLines(page)
            canvas.drawText(text)
        canvas.showPage()
    canvas.save()
    return file.getvalue()


def word_file(text, header="", table=()):
    document = docx.Document()
    if header:
        document.sections[0].header.paragraphs[0].text = header
    for line in text.split("\n"):
        document.add_paragraph(line)
    if table:
        rows = document.add_table(len(table), len(table[0])).rows
        for row, texts in zip(rows, table, strict=True):
            for cell, each in zip(row.cells, texts, strict=True):
                cell.text = each
    document.save(file := io.BytesIO())
    return file.getvalue()


def mail(text, html=None, attachments=()):
    message = EmailMessage()
    message["From"], message["Subject"] = "Zoë <zoe@example.com>", "Your order"
    message.set_content(text, charset="latin-1", cte="quoted-printable")
    if html:
        message.add_alternative(html, subtype="html")
    for name, data in dict(attachments).items():
        message.add_attachment(data, "application", "octet-stream", filename=name)
    return message.as_bytes()
