"""API keys. A key's name is its requests' tenant."""

import hmac
import re
from collections.abc import Mapping

from bulkhead.errors import ConfigError
from bulkhead.gateway.http.failures import HttpError
from bulkhead_render.inputs import shown

_NAME = re.compile(r"[\w.@-]{1,64}")


class ApiKeys:
    def __init__(self, keys: Mapping[str, object]) -> None:
        """By name. With none, every request is let in. Raises ConfigError, which never quotes a key."""
        self.replace(keys)

    def replace(self, keys: Mapping[str, object]) -> None:
        """If it raises, the old keys stay. Requests that are open go on."""
        names: dict[bytes, str] = {}
        for position, (name, key) in enumerate(keys.items(), 1):
            if not _NAME.fullmatch(name):
                raise ConfigError(f"the name of API key number {position} must be 1 to 64 letters, digits or _.@-")
            if type(key) not in (str, int):
                raise ConfigError(f"the API key {shown(name)} must be a string")
            if not (secret := str(key).strip().encode()):  # an unset shell variable must not leave the server open
                which = "" if name == "default" else f" {shown(name)}"
                raise ConfigError(f"the API key{which} is empty")
            if names.setdefault(secret, name) != name:
                raise ConfigError(f"the API keys {shown(names[secret])} and {shown(name)} are the same")
        self._names = names

    def __len__(self) -> int:
        return len(self._names)

    def name(self, headers: Mapping[bytes, bytes]) -> str:
        if not self._names:
            return ""
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        for offer in (token.strip() if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")):
            if matches := [name for key, name in self._names.items() if hmac.compare_digest(offer, key)]:
                return matches[0]
        message = "The API key is missing or wrong; send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
        raise HttpError(401, "invalid_api_key", message)
