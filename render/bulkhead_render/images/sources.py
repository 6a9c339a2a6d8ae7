"""From an image as a request gives it to its file's bytes. No local file is ever read."""

import base64
import time
from collections.abc import Collection, Iterator, Sequence
from urllib.parse import unquote

from bulkhead_render.errors import ImageError
from bulkhead_render.images import fetching
from bulkhead_render.inputs import shown
from bulkhead_render.request.images import ImageSource

MAX_BYTES = 32 << 20
"""Of all the images of a request."""

_FROM_URL_SAFE = str.maketrans("-_", "+/", " \t\r\n=")


def read_files(sources: Sequence[ImageSource], hosts: Collection[str]) -> Iterator[bytes]:
    room, deadline = MAX_BYTES, time.monotonic() + fetching.SECONDS
    for source in sources:
        if source.is_remote:
            data = fetching.fetch(source.text, source.position, hosts, room, deadline)
        else:
            data = from_base64(source)
        if (room := room - len(data)) < 0:
            raise ImageError(f"{source.position} takes the request's images past {MAX_BYTES >> 20} MiB")
        yield data


def from_base64(source: ImageSource) -> bytes:
    """Either alphabet, in lines or not, padded or not."""
    text = source.text
    if is_data_url := text[:5].lower() == "data:":
        text = unquote(text.partition(",")[2])
    # Spaces that do not come at the ends of lines of one length are what a form's decoding has left of each "+".
    if " " in text and "+" not in text and "\n" not in text and len({*map(len, text.split(" ")[:-1])}) > 1:
        text = text.replace(" ", "+")
    digits = text.translate(_FROM_URL_SAFE)
    try:
        return base64.b64decode(digits + "=" * (-len(digits) % 4), validate=True)
    except ValueError:
        if is_data_url:
            raise ImageError(f"{source.position} is a data URL whose data is not base64: {shown(text)}") from None
        raise ImageError(
            f"{source.position} must be a data URL with base64, or base64 alone, not {shown(source.text)}; "
            "local files are never read"
        ) from None
