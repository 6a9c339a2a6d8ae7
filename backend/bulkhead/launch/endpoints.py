"""Where a local Triton listens: on TCP ports that anyone can reach, or on sockets that only its owner can."""

import secrets
import socket
from contextlib import closing
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from urllib.parse import quote

from bulkhead.errors import ConfigError, first_line
from bulkhead.protocol.caller import CALLER_PREFIX, CALLER_VARIABLE

_KINDS = ("http", "grpc", "metrics")
_LONGEST_SOCKET_PATH = 107
_RESTRICTED_HEADER = "bulkhead-restricted"


@dataclass(frozen=True)
class Endpoints:
    host: str = "127.0.0.1"
    http: int = 8000
    grpc: int = 8001
    metrics: int = 8002

    @property
    def local_host(self) -> str:
        """How this machine reaches the server."""
        return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)

    def prepare(self) -> tuple[list[str], dict[str, str]]:
        """Triton's flags, and its environment variables."""
        is_ipv6 = ":" in self.host
        addresses = {"http": f"ipv6:{self.host}", "grpc": f"[{self.host}]"} if is_ipv6 else {}
        flags = [f"--{kind}-address={addresses.get(kind, self.host)}" for kind in ("http", "grpc")]
        return flags + [f"--{kind}-port={getattr(self, kind)}" for kind in _KINDS], {}

    def http_connection(self) -> HTTPConnection:
        return HTTPConnection(self.local_host, self.http, timeout=1)


@dataclass(frozen=True)
class PrivateSockets:
    folder: Path
    restricted: tuple[str, ...] = ()
    """Triton's names for the groups of its calls that no client may make."""
    caller_header: str = field(default_factory=lambda: CALLER_PREFIX + secrets.token_hex(16), repr=False)
    restricted_key: str = field(default_factory=lambda: secrets.token_hex(16), repr=False)

    def __post_init__(self) -> None:
        if len(bytes(self.path("metrics"))) > _LONGEST_SOCKET_PATH:
            raise ConfigError(f"the path of {self.folder} is too long for a socket; set TMPDIR to a shorter one")

    def path(self, kind: str) -> Path:
        return self.folder / ("grpc.sock:1" if kind == "grpc" else f"{kind}.sock")  # Triton appends gRPC's port

    @property
    def grpc_target(self) -> str:
        return f"unix:{self.path('grpc')}"

    def prepare(self) -> tuple[list[str], dict[str, str]]:
        """Triton's flags, and its environment variables. It removes the sockets of a Triton that has ended."""
        for kind in _KINDS:
            self.path(kind).unlink(missing_ok=True)
        flags = [f"--{kind}-address=unix:{self.path(kind)}" for kind in ("http", "metrics")]
        flags += [f"--grpc-address={self.grpc_target.removesuffix(':1')}", "--grpc-port=1"]
        flags += [f"--{kind}-header-forward-pattern={CALLER_PREFIX}.*" for kind in ("http", "grpc")]
        if self.restricted:  # to those who send a header that no proxy of ours passes on
            rule = f"{','.join(self.restricted)}:{_RESTRICTED_HEADER}={self.restricted_key}"
            flags += [f"--http-restricted-api={rule}", f"--grpc-restricted-protocol={rule}"]
        return flags, {CALLER_VARIABLE: self.caller_header}

    def http_connection(self) -> HTTPConnection:
        return _UnixConnection(self.path("http"), timeout=1)

    def control(self, model: str, action: str) -> None:
        """Have Triton load or unload a model, however long that takes. Raises ConfigError."""
        path = f"/v2/repository/models/{quote(model)}/{action}"
        with closing(_UnixConnection(self.path("http"), timeout=None)) as server:
            try:
                server.request("POST", path, headers={_RESTRICTED_HEADER: self.restricted_key})
                if (response := server.getresponse()).status != 200:
                    raise ConfigError(response.read().decode(errors="replace"))
            except (OSError, HTTPException) as error:
                raise ConfigError(f"Triton does not answer ({first_line(error)})") from None


class _UnixConnection(HTTPConnection):
    def __init__(self, path: Path, timeout: float | None) -> None:
        super().__init__("localhost", timeout=timeout)
        self._path = path

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(self.timeout)
        self.sock.connect(str(self._path))
