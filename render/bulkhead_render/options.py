"""The operator's choices. All of them are in the fingerprint."""

from dataclasses import dataclass, field
from typing import Any

from bulkhead_render.errors import TemplateError
from bulkhead_render.families.profiles import PROFILES
from bulkhead_render.images.fetching import check_host
from bulkhead_render.inputs import shown
from bulkhead_render.parsing.call_formats import FORMAT_NAMES
from bulkhead_render.request.guide_fields import SHOW_SCHEMA

_FLAGS = ("trust_request_chat_template", "strict_template_kwargs", "allow_text_tool_arguments", "escape_control_tokens")


@dataclass(frozen=True)
class RenderOptions:
    chat_template: str | None = None
    """The text of a template that replaces the tokenizer's."""
    trust_request_chat_template: bool = False
    family: str | None = None
    """A profile in place of the one that the model's type selects."""
    tool_call_format: str | None = None
    """A format in place of the one that the template writes."""
    strict_template_kwargs: bool = True
    """If false, a kwarg that the template never reads is logged, not refused."""
    allow_text_tool_arguments: bool = False
    escape_control_tokens: bool = True
    show_schema: str = "auto"
    """For requests that do not say."""
    allowed_media_domains: tuple[str, ...] = ()
    """The hosts from which an image's URL is fetched."""
    mm_processor_kwargs: dict[str, Any] = field(default_factory=dict, hash=False)
    """In place of those of the checkpoint's image processor."""

    def __post_init__(self) -> None:
        if not isinstance(self.chat_template, str | None):
            raise ValueError(f"chat_template must be the text of a template, not {shown(self.chat_template)}")
        for name, choices in (("family", tuple(PROFILES)), ("tool_call_format", FORMAT_NAMES)):
            if (value := getattr(self, name)) not in (None, *choices):
                raise ValueError(f"{name} must be one of {', '.join(choices)}, not {shown(value)}")
        if self.show_schema not in SHOW_SCHEMA:
            raise ValueError(f"show_schema must be one of {', '.join(SHOW_SCHEMA)}, not {shown(self.show_schema)}")
        if isinstance(self.allowed_media_domains, str):
            raise ValueError("allowed_media_domains must be a list of hosts, not one string")
        for host in self.allowed_media_domains:
            check_host(host)
        for name in _FLAGS:
            if not isinstance(value := getattr(self, name), bool):
                raise ValueError(f"{name} must be true or false, not {shown(value)}")

    def check_request_template(self) -> None:
        if not self.trust_request_chat_template:
            raise TemplateError(
                "a request may bring its own chat_template only if the server runs with "
                "--trust-request-chat-template (the option trust_request_chat_template)"
            )
