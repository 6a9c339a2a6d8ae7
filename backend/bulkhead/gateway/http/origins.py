"""Keeps web pages from using the gateway through their visitors' browsers, unless the operator names them."""

import ipaddress
import logging
from collections.abc import Sequence
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from bulkhead.errors import ConfigError
from bulkhead.gateway.http.failures import HttpError
from bulkhead_render.inputs import shown

log = logging.getLogger(__name__)

_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def normal_origin(text: str) -> str:
    """The origin in the form that a browser sends."""
    origin = text.strip().lower()
    scheme, _, address = origin.partition("://")
    address = address.removesuffix("/")
    if origin != "*" and (not scheme or not address or set(address) & set("/*?#@, ")):
        raise ConfigError(f"--allow-origin takes one origin, such as https://app.example.com, or *; not {shown(text)}")
    return origin if origin == "*" else f"{scheme}://{address.removesuffix(_DEFAULT_PORTS.get(scheme, ''))}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


class OriginGuard:
    def __init__(self, app: ASGIApp, origins: Sequence[str], local_only: bool) -> None:
        """`local_only`: the gateway is on loopback without a key, where only a browser can bring a stranger in."""
        self._origins = origins
        self._hosts = {_host_name(origin.partition("://")[2]) for origin in origins}
        self._checks_host = local_only and "*" not in origins
        self._app = app
        if origins:
            exposed = ["x-request-id", "request-id", "retry-after", "server-timing"]
            methods = ["GET", "POST", "DELETE"]
            self._app = CORSMiddleware(
                app, origins, methods, allow_headers=["*"], expose_headers=exposed, allow_private_network=True
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if problem := self._problem(Headers(scope=scope)):
            log.info("403 %s", problem)
            error = HttpError(403, "origin_not_allowed", f"{problem}; name the page's origin with --allow-origin")
            await error.response(scope["path"])(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _problem(self, headers: Headers) -> str | None:
        if (origin := headers.get("origin")) is not None:
            allowed = origin in self._origins or "*" in self._origins
            return None if allowed else f"Requests from the origin {shown(origin)} are not allowed"
        is_embedded = headers.get("sec-fetch-site") == "cross-site" and headers.get("sec-fetch-dest") != "document"
        if is_embedded and "*" not in self._origins:  # as an image or a script, for which a browser names no origin
            return "Requests that another site's page makes are not allowed"
        # A page can point its own name at loopback, and then needs no Origin. A proxy also brings a foreign Host, so
        # only what looks like a page's request is refused.
        from_page = (
            "sec-fetch-site" in headers
            or "referer" in headers
            or headers.get("user-agent", "").startswith("Mozilla/")
            or headers.get("content-type", "").lower().startswith("text/plain")
        )
        host = _host_name(headers.get("host", "localhost"))
        if self._checks_host and from_page and not is_loopback(host) and host not in self._hosts:
            return f"A browser's requests for the host {shown(host)} are not allowed"
        return None


def _host_name(address: str) -> str:
    try:
        return urlsplit(f"//{address}").hostname or address
    except ValueError:
        return address
