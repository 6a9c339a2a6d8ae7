"""While a prompt is built, an image is a numbered mark in a text. So it keeps its place however the text is moved."""

import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import count

from bulkhead_render.inputs import map_strings
from bulkhead_render.request.chat import ChatRequest, parse_request
from bulkhead_render.request.messages import Message

_EDGE = "\ufdd1"
MARK = re.compile(f"{_EDGE}([0-9]+){_EDGE}")


def mark(number: int) -> str:
    return f"{_EDGE}{number}{_EDGE}"


def without_edges(text: str) -> str:
    """So that a request cannot spell a mark."""
    return text.replace(_EDGE, "\ufffd")


def with_marks(request: ChatRequest) -> ChatRequest:
    """A mark joins the text parts on either side of it, since nothing is to be put between them."""
    numbers, clean = count(), parse_request(map_strings(dict(request.body), without_edges))

    def marked(message: Message) -> Message:
        texts = () if isinstance(message.content, str) else message.content
        seams = [""] * (len(texts) + 1)
        for image in message.images:
            seams[image.place] += mark(next(numbers))
        parts = [seams[0]]
        for place, text in enumerate(texts):
            if place and not seams[place]:
                parts.append("")
            parts[-1] += text + seams[place + 1]
        return replace(message, content=tuple(parts))

    return replace(clean, messages=tuple(marked(each) if each.images else each for each in clean.messages))


def numbers_in(texts: Iterable[str]) -> list[int]:
    return [int(number) for text in texts for number in MARK.findall(text)]
