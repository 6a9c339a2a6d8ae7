"""The operator's choices. All of them are in the fingerprint."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator

from bulkhead_render.errors import TemplateError
from bulkhead_render.families.profiles import PROFILES
from bulkhead_render.images.fetching import check_host
from bulkhead_render.parsing.call_formats import FORMAT_NAMES

ShowSchema = Literal["auto", "always", "never"]


class PromptOptions(BaseModel):
    """Those that are keys of a server's `model.json` too."""

    model_config = ConfigDict(frozen=True, extra="forbid")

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
    allowed_media_domains: tuple[str, ...] = ()
    """The hosts from which an image's URL is fetched."""
    mm_processor_kwargs: dict[str, Any] = {}
    """In place of those of the checkpoint's image processor."""

    @field_validator("family", "tool_call_format")
    @classmethod
    def _known_name(cls, name: str | None, info: ValidationInfo) -> str | None:
        choices = tuple(PROFILES) if info.field_name == "family" else FORMAT_NAMES
        if name is not None and name not in choices:
            raise ValueError(f"it must be one of {', '.join(choices)}")
        return name

    @field_validator("allowed_media_domains")
    @classmethod
    def _only_hosts(cls, hosts: tuple[str, ...]) -> tuple[str, ...]:
        for host in hosts:
            check_host(host)
        return hosts

    def check_request_template(self) -> None:
        if not self.trust_request_chat_template:
            raise TemplateError(
                "a request may bring its own chat_template only if the server runs with "
                "--trust-request-chat-template (the option trust_request_chat_template)"
            )


class RenderOptions(PromptOptions):
    show_schema: ShowSchema = "auto"
    """For requests that do not say."""
    max_model_len: int | None = None
    """The server's context, if that is less than the model's. A schema is shown unasked only where it fits."""
