"""The parts of a message that give an image, in OpenAI's, Anthropic's and transformers' spellings."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from bulkhead_render.errors import ImageError
from bulkhead_render.inputs import shown

IMAGE_TYPES = ("image_url", "input_image", "image")

_DETAILS = ("auto", "low", "high", "original")
_POSITION = re.compile(r"[a-z_0-9.\[\]]{1,100}")


class ImageSource(NamedTuple):
    position: str
    """In the request, for errors."""
    text: str
    """A URL, or base64."""
    low_detail: bool = False

    @property
    def is_remote(self) -> bool:
        return self.text[:8].lower().startswith(("http://", "https://"))


@dataclass(frozen=True)
class ImagePart:
    """Unread, since a model that takes no images counts a request whatever is in these."""

    path: str
    fields: dict[str, Any]
    place: int
    """How many of the message's text parts come before it."""

    def source(self) -> ImageSource:
        """The field `position` is from a gateway that translated the request, and says where its client put it."""
        fields, given = self.fields, self.fields.get("position")
        position = given if isinstance(given, str) and _POSITION.fullmatch(given) else self.path
        value = next(filter(None, map(fields.get, ("image_url", "source", "image"))), None)
        fields = fields | (value if isinstance(value, dict) else {"data": value})
        if not isinstance(text := fields.get("url") or fields.get("data"), str):
            stored = "; stored files are not supported" if fields.get("file_id") else ""
            raise ImageError(f"{position} must give its image as a URL or as base64{stored}")
        if (detail := fields.get("detail") or "auto") not in _DETAILS:
            raise ImageError(f"{position} has the detail {shown(detail)}; it must be one of {', '.join(_DETAILS)}")
        return ImageSource(position, text.strip(), detail == "low")
