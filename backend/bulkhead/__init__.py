"""Structured LLM output on Triton Inference Server."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bulkhead.errors import ConfigError, GuideError
    from bulkhead.extraction.api import extract
    from bulkhead.guides.checking import check_schema

__all__ = ["ConfigError", "GuideError", "check_schema", "extract"]

# Lazy, so that importing one part of the package does not load the others.
_HOMES = {
    "ConfigError": "bulkhead.errors",
    "GuideError": "bulkhead.errors",
    "check_schema": "bulkhead.guides.checking",
    "extract": "bulkhead.extraction.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
