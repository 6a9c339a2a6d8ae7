"""Downloads from the hosts that the operator lists, and from no other."""

import contextlib
import socket
import threading
import time
from collections.abc import Collection
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from urllib.parse import quote, urljoin, urlsplit

from bulkhead_render.errors import ImageError
from bulkhead_render.inputs import shown

SECONDS = 10
"""For all the images of a request."""
MAX_REDIRECTS = 3

_PORTS = {"http": 80, "https": 443}
_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {"Accept": "image/png, image/jpeg, image/webp, image/gif", "User-Agent": "Bulkhead"}


class _Refused(Exception):
    """Its text completes "POSITION cannot be fetched: "."""


def check_host(entry: str) -> None:
    """An entry is a host, which allows the port of the URL's scheme, or a host and a port."""
    try:
        parts = urlsplit(f"//{entry}")
        if parts.hostname and parts.netloc == entry and parts.port != 0 and not {*"@* ,"} & {*entry}:
            return
    except (ValueError, TypeError):
        pass
    raise ValueError(f"allowed_media_domains takes a list of HOST or HOST:PORT, not {shown(entry)}")


def fetch(url: str, position: str, hosts: Collection[str], most_bytes: int, deadline: float) -> bytes:
    """Reads at most one byte more than `most_bytes`. The deadline is by `time.monotonic`."""
    if not hosts:
        raise ImageError(
            f"{position} is a URL, and this server fetches none (allowed_media_domains); send the image as a data URL"
        )
    try:
        for _ in range(1 + MAX_REDIRECTS):
            response, data = _get(url, hosts, most_bytes, deadline)
            if response.status == 200:
                return data
            if response.status not in _REDIRECTS or not response.headers["Location"]:
                raise _Refused(f"the host answered with status {response.status}")
            url = urljoin(url, response.headers["Location"])
        raise _Refused(f"it redirects more than {MAX_REDIRECTS} times")
    except (_Refused, OSError, HTTPException, ValueError) as error:
        reason = str(error) if isinstance(error, _Refused) else shown(error)
        if time.monotonic() >= deadline:
            reason = f"a request's images must arrive within {SECONDS} s"
        raise ImageError(f"{position} cannot be fetched: {reason}") from None


def _get(url: str, hosts: Collection[str], most_bytes: int, deadline: float) -> tuple[HTTPResponse, bytes]:
    parts = urlsplit(url)
    if parts.scheme not in _PORTS or not parts.hostname or "@" in parts.netloc:
        raise _Refused(f"{shown(url)} is not an http or https URL without a user name")
    usual = _PORTS[parts.scheme]
    port = parts.port or usual
    listed = (urlsplit(f"//{entry}") for entry in hosts)
    if (parts.hostname, port) not in ((entry.hostname, entry.port or usual) for entry in listed):
        raise _Refused(f"the host {shown(parts.netloc)} is not in allowed_media_domains")
    target = quote(f"{parts.path or '/'}?{parts.query}".removesuffix("?"), safe="%/?&=:@!$'()*+,;[]")
    kind = HTTPSConnection if parts.scheme == "https" else HTTPConnection
    with contextlib.closing(kind(parts.hostname, port, timeout=max(0.001, deadline - time.monotonic()))) as connection:
        connection.connect()
        # A socket's timeout is for each read, so a host that sends a byte at a time would never meet it.
        timer = threading.Timer(deadline - time.monotonic(), _hang_up, [connection.sock])
        timer.start()
        try:
            connection.request("GET", target, headers=_HEADERS)
            with connection.getresponse() as response:
                data = response.read(most_bytes + 1) if response.status == 200 else b""
                if response.status == 200 and response.length and len(data) <= most_bytes:
                    raise _Refused(f"the host closed the connection after {len(data)} bytes of the file")
        finally:
            timer.cancel()
    if time.monotonic() >= deadline:
        raise TimeoutError
    return response, data


def _hang_up(sock: socket.socket) -> None:
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
