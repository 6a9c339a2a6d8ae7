"""The faults of a request. A message starts with its tier's prefix, which survives every transport."""

from typing import ClassVar


class RenderError(Exception):
    """The request is at fault. `str(error)` is the prefix and then `reason`."""

    prefix: ClassVar[str] = "Invalid request: "

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return self.prefix + self.reason


class RequestError(RenderError):
    """A malformed body, a value out of range, or media."""


class ContextLengthError(RequestError):
    """The prompt does not fit the context."""

    topic = "the prompt is too long: "
    """Its `reason` starts with this."""


class ImageError(RequestError):
    """An image that cannot be read, or is past a limit. No estimate stands in for its request."""


class TemplateError(RenderError):
    """The chat template failed on this request."""

    prefix = "Chat template error: "


class GuideError(RenderError):
    """The guide cannot be compiled, followed or satisfied."""

    prefix = "Guided decoding error: "


class HarmonyConversionError(RequestError):
    """The messages have no form in Harmony. An estimate may still come from the chat template."""
