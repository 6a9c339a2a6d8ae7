"""The flags for TLS. Those for clients have vLLM's names."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bulkhead.errors import ConfigError

if TYPE_CHECKING:
    from bulkhead.gateway.http.tls import ServerTls, WorkerTls


def add_server_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("TLS", "The files are in PEM format.")
    _add_files(group, "ssl", "the server's certificate, which turns TLS on", "of clients' certificates")
    group.add_argument(
        "--ssl-cert-reqs",
        type=int,
        choices=(0, 1, 2),
        help="a client's certificate is 0 not asked for, 1 optional, 2 required (default: 2 with --ssl-ca-certs)",
    )
    group.add_argument("--ssl-ciphers", metavar="LIST", help="the ciphers of HTTPS under TLS 1.2, in OpenSSL's format")
    group.add_argument(
        "--enable-ssl-refresh",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="use certificates that are replaced without a restart (default: on)",
    )


def add_worker_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("TLS to workers", "Any of these turns it on.")
    group.add_argument("--worker-ssl", action="store_true", help="trust the public authorities")
    _add_files(group, "worker-ssl", "the certificate to show to workers", "of the workers' certificates")


def _add_files(group: Any, prefix: str, certificate: str, whose: str) -> None:
    meanings = {"certfile": certificate, "keyfile": "its private key", "ca-certs": f"the authorities {whose}"}
    for name, meaning in meanings.items():
        group.add_argument(f"--{prefix}-{name}", type=Path, metavar="FILE", help=meaning)


def server_tls(args: argparse.Namespace) -> "ServerTls | None":
    import ssl

    from bulkhead.gateway.http.tls import ServerTls, TlsFiles

    if not args.ssl_certfile:
        if given := [name for name in ("keyfile", "ca_certs", "cert_reqs", "ciphers") if getattr(args, f"ssl_{name}")]:
            raise ConfigError(f"--ssl-{given[0].replace('_', '-')} needs --ssl-certfile")
        return None
    if args.ssl_cert_reqs and not args.ssl_ca_certs:
        raise ConfigError("--ssl-cert-reqs needs --ssl-ca-certs")
    usual = ssl.CERT_REQUIRED if args.ssl_ca_certs else ssl.CERT_NONE
    verify_mode = usual if args.ssl_cert_reqs is None else ssl.VerifyMode(args.ssl_cert_reqs)
    return ServerTls(TlsFiles(args.ssl_certfile, args.ssl_keyfile, args.ssl_ca_certs), verify_mode, args.ssl_ciphers)


def worker_tls(args: argparse.Namespace) -> "WorkerTls | None":
    from bulkhead.gateway.http.tls import TlsFiles, WorkerTls

    if args.worker_ssl_keyfile and not args.worker_ssl_certfile:
        raise ConfigError("--worker-ssl-keyfile needs --worker-ssl-certfile")
    files = TlsFiles(args.worker_ssl_certfile, args.worker_ssl_keyfile, args.worker_ssl_ca_certs)
    return WorkerTls(files) if args.worker_ssl or files.paths else None
