"""From an image file's bytes to the RGB pixels that a viewer would show."""

import io
import threading

from PIL import Image, UnidentifiedImageError

from bulkhead_render.errors import ImageError

MAX_PIXELS = 1 << 26
"""Above the 50 megapixels of a phone's largest photos."""

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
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

memory_slots = threading.BoundedSemaphore(3)
"""To hold while working on a whole picture, which may take a gigabyte."""


def count_pixels(data: bytes, position: str) -> int:
    """From the header alone."""
    width, height = _open(data, position).size
    return width * height


def decode(data: bytes, position: str, low_detail: bool = False) -> Image.Image:
    """Upright, and with white behind what is transparent. Of an animation it is the first frame."""
    image = _open(data, position)
    try:
        image.load()
    except Exception as error:  # each of Pillow's decoders has errors of its own
        raise ImageError(f"{position} is a {image.format} file that is cut off or damaged ({error})") from None
    try:
        turn = _TURNS.get(image.getexif().get(_ORIENTATION, 1))
    except Exception:  # viewers ignore EXIF data that they cannot read
        turn = None
    image = _in_rgb(image)
    if image.width * image.height > _HALVED_ABOVE:
        image = image.reduce(2)
    if low_detail:
        image.thumbnail(_LOW_DETAIL_SIZE)
    return image if turn is None else image.transpose(turn)


def _open(data: bytes, position: str) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
    except Image.DecompressionBombError:
        raise ImageError(f"{position} has too many pixels; {_PIXEL_LIMIT}") from None
    except UnidentifiedImageError:
        raise ImageError(f"{position} is not a PNG, JPEG, WebP or GIF image, or its header is damaged") from None
    except Exception as error:
        raise ImageError(f"{position} is an image file that is cut off or damaged ({error})") from None
    if image.width * image.height > MAX_PIXELS:
        raise ImageError(f"{position} has {image.width} by {image.height} pixels; {_PIXEL_LIMIT}")
    return image


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16 bits of grey, which a conversion would clip to white
        image = image.point(lambda value: value / 257).convert("L")
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    page, image = Image.new("RGB", image.size, "white"), image.convert("RGBA")
    page.paste(image, mask=image)
    return page
