"""Tools that a provider runs on its own servers. None is served, but agents offer them by default."""

import re
from typing import Any

from bulkhead_render.errors import RequestError
from bulkhead_render.inputs import shown

_HOSTED_TYPE = re.compile(
    r"(web_search(_preview)?|web_fetch|file_search|x_search|browser_search|code_interpreter|code_execution"
    r"|image_generation|video_read|mcp|mcp_toolset|tool_search|tool_search_tool_(regex|bm25)"
    r"|programmatic_tool_calling|advisor|clock|wait)(_[0-9_]{8,10})?"
)
"""In OpenAI's and Anthropic's words. A version is a date at the end."""


def is_hosted(tool_type: Any) -> bool:
    return isinstance(tool_type, str) and _HOSTED_TYPE.fullmatch(tool_type) is not None


def forcing_error(tool_type: str) -> RequestError:
    return RequestError(
        f"tool_choice forces the hosted tool {shown(tool_type)}, which this server does not run; "
        "use auto, or offer it as a function that the client runs"
    )
