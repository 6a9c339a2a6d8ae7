"""What a family puts around its reasoning and its content."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Frame:
    think: tuple[str, str] | None = None
    """What opens and closes the reasoning."""
    lead: str = ""
    """Whitespace with which the family begins an answer."""
    text_opens: tuple[str, ...] = ()
    """For a family whose turn is a series of messages: the headers of one with content."""
    text_close: str = ""
    between: str = ""
    """Between two such messages."""
    header_marker: str = ""
    """The part of a call's header that content never holds."""

    @property
    def punctuation(self) -> tuple[str, ...]:
        return *(self.think or ()), *self.text_opens, self.text_close, self.between
