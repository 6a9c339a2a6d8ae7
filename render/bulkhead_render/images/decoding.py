"""From an image file's bytes to the RGB pixels that a viewer would show."""

import io
import re
import threading
from contextlib import AbstractContextManager
from typing import NamedTuple

from PIL import Image, UnidentifiedImageError

from bulkhead_render.errors import ImageError

MAX_PIXELS = 1 << 26
"""Above the 50 megapixels of a phone's largest photos."""
MAX_SIDE = 65_535
"""The limit of the JPEG and GIF formats. Pillow's time and memory go by the rows too."""
MAX_SCANS = 64
"""Encoders write about ten."""
LARGE_PIXELS = 1 << 22

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_MAX_READS = 1 << 16
"""A PNG file of 32 MiB, in the usual chunks of 8 KiB, takes a quarter of these."""
_TOO_MANY_PARTS = "is cut into too many chunks or segments; save it again"
_JPEG_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")
_START_OF_SCAN, _END_OF_IMAGE = b"\xff\xda", b"\xff\xd9"
_USUAL_SCANS = 8
_BAND_ROWS = 256
_HALVED_ABOVE = 1 << 24
"""No served model reads more pixels than these, and the processors copy their input several times."""
_LOW_DETAIL_SIZE = (512, 512)
_ORIENTATION = 0x0112
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""`ImageOps.exif_transpose` also writes the EXIF data back, which fails on some cameras' tags."""
_PIXEL_LIMIT = f"the limit is {MAX_PIXELS:,} pixels"

_large_slot, _small_slots = threading.Lock(), threading.BoundedSemaphore(3)


class _TooManyParts(BaseException):
    """No Exception, which Pillow would take for a sign of another format."""


class _File(io.BytesIO):
    """Pillow walks a file's chunks and segments in Python, holding the GIL, so their number is limited."""

    _reads = 0

    def read(self, size: int | None = -1) -> bytes:
        self._reads += 1
        if self._reads > _MAX_READS:
            raise _TooManyParts
        return super().read(size)


class Measure(NamedTuple):
    pixels: int
    work: int
    """Of decoding it, in pixels. A progressive JPEG's decoder goes over the picture once for each scan."""

    @property
    def is_large(self) -> bool:
        return self.work > LARGE_PIXELS


def measure(data: bytes, position: str) -> Measure:
    """From the headers alone."""
    image = _open(data, position)
    pixels, scans = image.width * image.height, _count_scans(data) if image.format in ("JPEG", "MPO") else 1
    if scans > MAX_SCANS:
        raise ImageError(f"{position} is a progressive JPEG of over {MAX_SCANS} scans, which is the limit")
    return Measure(pixels, pixels * max(1, scans // _USUAL_SCANS))


def memory_slot(size: Measure) -> AbstractContextManager[object]:
    """To hold while working on a picture. Large ones, which may take 400 MB, go one at a time and apart."""
    return _large_slot if size.is_large else _small_slots


def decode(data: bytes, position: str, low_detail: bool = False) -> Image.Image:
    """Upright, and with white behind what is transparent. Of an animation it is the first frame."""
    image = _open(data, position)
    try:
        image.load()
    except _TooManyParts:
        raise ImageError(f"{position} {_TOO_MANY_PARTS}") from None
    except Exception as error:  # each of Pillow's decoders has errors of its own
        raise ImageError(f"{position} is a {image.format} file that is cut off or damaged ({error})") from None
    try:
        turn = _TURNS.get(image.getexif().get(_ORIENTATION, 1))
    except Exception:  # viewers ignore EXIF data that they cannot read
        turn = None
    image = _halved(image) if image.width * image.height > _HALVED_ABOVE else _in_rgb(image)
    if low_detail:
        image.thumbnail(_LOW_DETAIL_SIZE)
    return image if turn is None else image.transpose(turn)


def _open(data: bytes, position: str) -> Image.Image:
    try:
        image = Image.open(_File(data), formats=_FORMATS)
    except _TooManyParts:
        raise ImageError(f"{position} {_TOO_MANY_PARTS}") from None
    except Image.DecompressionBombError:
        raise ImageError(f"{position} has too many pixels; {_PIXEL_LIMIT}") from None
    except UnidentifiedImageError:
        raise ImageError(f"{position} is not a PNG, JPEG, WebP or GIF image, or its header is damaged") from None
    except Exception as error:
        raise ImageError(f"{position} is an image file that is cut off or damaged ({error})") from None
    if image.width * image.height > MAX_PIXELS:
        raise ImageError(f"{position} has {image.width} by {image.height} pixels; {_PIXEL_LIMIT}")
    if max(image.size) > MAX_SIDE:
        raise ImageError(f"{position} has {image.width} by {image.height} pixels; the limit of a side is {MAX_SIDE:,}")
    return image


def _count_scans(jpeg: bytes) -> int:
    """Of its first picture. Thumbnails lie inside segments, and a phone's video after its end."""
    scans, at = 0, 2
    for _ in range(_MAX_READS):
        if scans > MAX_SCANS or not (marker := _JPEG_MARKER.search(jpeg, at)) or marker[0] == _END_OF_IMAGE:
            return scans
        if marker[0] == _START_OF_SCAN:
            scans += 1
        at = marker.end() + int.from_bytes(jpeg[marker.end() : marker.end() + 2])
    return MAX_SCANS + 1  # the rest could hide any number


def _halved(image: Image.Image) -> Image.Image:
    """In RGB. A band at a time, since each conversion of the whole would take as much memory again."""
    half = Image.new("RGB", (-(-image.width // 2), -(-image.height // 2)))
    for top in range(0, image.height, _BAND_ROWS):
        band = image.crop((0, top, image.width, min(top + _BAND_ROWS, image.height)))
        half.paste(_in_rgb(band).reduce(2), (0, top // 2))
    return half


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16 bits of grey, which a conversion would clip to white
        image = image.point(lambda value: value / 257).convert("L")
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    page, image = Image.new("RGB", image.size, "white"), image.convert("RGBA")
    page.paste(image, mask=image)
    return page
