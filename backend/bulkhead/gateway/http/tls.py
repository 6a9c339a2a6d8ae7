"""TLS to clients and to workers."""

import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import grpc

from bulkhead.errors import ConfigError


@dataclass(frozen=True)
class TlsFiles:
    """All are PEM. `certfile` is our own chain, and `ca_certs` are those that the other side's must lead to."""

    certfile: Path | None
    keyfile: Path | None
    """None if the key is in `certfile`."""
    ca_certs: Path | None

    @property
    def paths(self) -> list[Path]:
        return [path for path in (self.certfile, self.keyfile, self.ca_certs) if path]

    def load_into(self, context: ssl.SSLContext) -> None:
        """Raises ConfigError."""
        for path in self.paths:
            try:
                path.read_bytes()
            except OSError as error:
                raise ConfigError(f"cannot read {path}: {error.strerror}") from None
        try:
            if self.ca_certs:
                context.load_verify_locations(self.ca_certs)
        except ssl.SSLError:
            raise ConfigError(f"{self.ca_certs} holds no certificate in PEM format") from None
        try:
            if self.certfile:
                context.load_cert_chain(self.certfile, self.keyfile, password=self._refuse_password)
        except ssl.SSLError:
            names = " and ".join(str(path) for path in (self.certfile, self.keyfile) if path)
            raise ConfigError(f"{names} must hold a certificate and its own private key, in PEM format") from None

    def check(self) -> None:
        self.load_into(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))

    def for_grpc(self) -> tuple[bytes | None, bytes | None, bytes | None]:
        """The authorities, the key and the chain."""
        authorities, key, chain = (
            path.read_bytes() if path else None
            for path in (self.ca_certs, self.keyfile or self.certfile, self.certfile)
        )
        return authorities, key, chain

    def _refuse_password(self) -> NoReturn:
        raise ConfigError(f"the key in {self.keyfile or self.certfile} has a password; give a copy without one")


class ServerTls:
    """For every port of one command."""

    def __init__(self, files: TlsFiles, verify_mode: ssl.VerifyMode, ciphers: str | None) -> None:
        """`verify_mode` is for clients' certificates. Raises ConfigError."""
        self.files = files
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.context.verify_mode = verify_mode
        try:
            if ciphers:
                self.context.set_ciphers(ciphers)
        except ssl.SSLError:
            raise ConfigError(f"--ssl-ciphers names no cipher that OpenSSL has: {ciphers!r}") from None
        self.reload()

    def reload(self) -> None:
        """New connections get what the files now hold. If that raises ConfigError, nothing has changed."""
        self.files.check()  # a failed load would leave the context without a key
        self.files.load_into(self.context)
        authorities, key, chain = self.files.for_grpc()
        self._for_grpc = grpc.ssl_server_certificate_configuration([(key, chain)], authorities)

    def grpc_credentials(self) -> grpc.ServerCredentials:
        requires_certificate = self.context.verify_mode == ssl.CERT_REQUIRED
        return grpc.dynamic_ssl_server_credentials(self._for_grpc, lambda: self._for_grpc, requires_certificate)


class WorkerTls:
    def __init__(self, files: TlsFiles) -> None:
        """Without `ca_certs`, gRPC trusts the public authorities. Raises ConfigError."""
        self.files = files
        self.reload()

    def reload(self) -> None:
        """For the channels that are made from now on."""
        self.files.check()
        self.credentials = grpc.ssl_channel_credentials(*self.files.for_grpc())
