"""Images and scanned pages, made small enough for a vision model."""

import base64
import io

from PIL import Image, ImageOps, ImageSequence

from bulkhead.documents.content import Content, Limits, Scan

LONGEST_SIDE = 2048
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")


def read_image(data: bytes, limits: Limits) -> Content:
    """Each frame of a TIFF is a page."""
    scans = []
    with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
        for page, frame in enumerate(ImageSequence.Iterator(image) if image.format == "TIFF" else [image], 1):
            limits.check(0, page)
            scans.append(as_scan(ImageOps.exif_transpose(frame), page))
    return Content("", scans=tuple(scans))


def as_scan(image: Image.Image, page: int) -> Scan:
    if image.mode.startswith("I;16"):  # converting would clip it to white
        image = image.point(lambda level: level / 256)
    image = image.convert("RGBA")
    image.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    on_paper = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    on_paper.convert("RGB").save(file := io.BytesIO(), "JPEG", quality=90)
    return Scan(page, "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode())
