"""The gateway's listening socket."""

import errno
import socket

from bulkhead.errors import ConfigError


def listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise ConfigError(f"port {port} is in use; choose another with {flag}") from None
        raise ConfigError(f"cannot listen on {host}:{port}: {error.strerror}") from None
