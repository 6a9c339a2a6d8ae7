"""How marked images pass through a chat template.

A user's go in as parts, so that the template writes them in its own way. Many templates have no place for an image in
any other turn, so there the mark passes as text, and then gets what the template writes around a user's image.
"""

import re
from collections.abc import Callable
from typing import Any

from bulkhead_render.errors import TemplateError
from bulkhead_render.images.marks import MARK, mark, numbers_in

Variables = dict[str, Any]
Write = Callable[[Variables], str]


def written_with_images(variables: Variables, write: Write, write_whole: Write, placeholder: str) -> str:
    """The prompt, with an image's mark in place of each of the template's placeholders. `write` may cut it short."""
    numbers: list[int] = []
    messages = [_with_image_parts(each, numbers) if each["role"] == "user" else each for each in variables["messages"]]
    text = write(variables | {"messages": messages})
    if MARK.search(text):
        text = _with_spelling(text, _spelling(variables, write_whole, placeholder), placeholder)
    first, *pieces = text.split(placeholder)
    if len(pieces) != len(numbers):
        raise TemplateError(
            f"the template wrote {placeholder} {len(pieces)} times for the user's {len(numbers)} images"
        )
    return first + "".join(mark(number) + piece for number, piece in zip(numbers, pieces, strict=True))


def _with_image_parts(message: dict[str, Any], numbers: list[int]) -> dict[str, Any]:
    content = message["content"]
    texts = [content] if isinstance(content, str) else [part["text"] for part in content]
    if not (own := numbers_in(texts)):
        return message
    numbers += own
    pieces = [piece for text in texts for piece in enumerate(MARK.split(text))]
    parts = [{"type": "image"} if index % 2 else {"type": "text", "text": piece} for index, piece in pieces if piece]
    return message | {"content": parts}


def _spelling(variables: Variables, write: Write, placeholder: str) -> str:
    parts = [{"type": "text", "text": mark(0)}, {"type": "image"}, {"type": "text", "text": mark(1)}]
    text = write(variables | {"messages": [{"role": "user", "content": parts}]})
    found = re.search(f"{mark(0)}(.*){mark(1)}", text, re.DOTALL)
    if not found or found[1].count(placeholder) != 1:
        raise TemplateError("the template has no place for an image")
    return found[1]


def _with_spelling(text: str, spelling: str, placeholder: str) -> str:
    return MARK.sub(lambda found: spelling.replace(placeholder, found[0]), text)
