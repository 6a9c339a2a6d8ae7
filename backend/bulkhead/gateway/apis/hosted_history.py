"""What a hosted tool did earlier in a conversation, as text that any chat template can show."""

import json
from typing import Any

from bulkhead.gateway.http.failures import Json

_BOOKKEEPING = {"type", "id", "call_id", "tool_use_id", "caller", "created_by", "cache_control", "fingerprint"}
_BINARY = "(binary data)"


def as_history_text(item: Json) -> str:
    """Of a Responses item or an Anthropic block."""
    details = {name: value for name, value in item.items() if name not in _BOOKKEEPING}
    if item["type"] == "image_generation_call" and details.get("result"):
        details["result"] = _BINARY
    return f"[{item['type']}] {json.dumps(_readable(details), ensure_ascii=False)}"


def _readable(value: Any) -> Any:
    """Without what only its provider can decrypt, and without files."""
    if isinstance(value, list):
        return list(map(_readable, value))
    if isinstance(value, str) and value.startswith("data:") and ";base64," in value[:128]:
        return _BINARY
    if not isinstance(value, dict):
        return value
    if value.get("type") == "base64":
        return _BINARY
    return {
        name: _readable(each) for name, each in value.items() if each is not None and not name.startswith("encrypted_")
    }
