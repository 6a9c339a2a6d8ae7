"""The connection between the leader and another rank. Its messages are pickled, so both ends must know a secret."""

import contextlib
import os
import socket
import struct
from enum import Enum, auto
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import NamedTuple

import psutil

from bulkhead.config.settings import Settings
from bulkhead.errors import ConfigError
from bulkhead.model.batch import Batch

_HANDSHAKE_SECONDS = 5
_UNREACHABLE_SECONDS = 30


class Report(Enum):
    """A follower sends these, a `StepReport`, or else the text of its failure."""

    ALIVE = auto()
    JOINING = auto()
    READY = auto()


class StepReport(NamedTuple):
    """A rank of an earlier stage has run a step, or queued it on its device."""

    error: Exception | None


class Introduction(NamedTuple):
    """From a rank on another machine, as torchrun has numbered it."""

    place: int
    ranks: int
    version: str


class Assignment(NamedTuple):
    settings: Settings
    number: int
    store: str | int
    """Where the ranks meet: a file, or with several machines a port of the leader's."""
    first_device: int
    """Of the leader's machine."""


class Order(NamedTuple):
    copies: list[tuple[int, int]]
    batch: Batch | None


class Channel:
    def __init__(self, link: socket.socket) -> None:
        self._socket = link
        self.connection = Connection(os.dup(link.fileno()))
        if link.family != socket.AF_UNIX:
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * _UNREACHABLE_SECONDS)

    @property
    def interface(self) -> str:
        """The network interface through which it runs."""
        return _interface_with(self._socket.getsockname()[0])

    def authenticate(self, key: bytes, is_leader: bool) -> None:
        """Each end proves that it knows the key. Raises AuthenticationError, EOFError or OSError."""
        self._limit_reads(_HANDSHAKE_SECONDS if is_leader else 0)
        steps = (deliver_challenge, answer_challenge)
        try:
            for step in steps if is_leader else reversed(steps):
                step(self.connection, key)
        except AssertionError as error:  # how Python 3.11 refuses what is no challenge
            raise AuthenticationError("the other end is not one of Bulkhead's ranks") from error
        self._limit_reads(0)

    def cut(self) -> None:
        """It also frees a thread that is reading or sending."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _limit_reads(self, seconds: int) -> None:
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", seconds, 0))


def listen(host: str, port: int) -> socket.socket:
    """On that address alone, whether it is IPv4 or IPv6."""
    return socket.create_server((host, port), family=socket.getaddrinfo(host, port)[0][0])


def interface_of(settings: Settings) -> str:
    """The network interface on which the ranks of the leader's machine listen."""
    return (
        _interface_with(str(socket.getaddrinfo(settings.master_addr, None)[0][4][0])) if settings.nnodes > 1 else "lo"
    )


def _interface_with(address: str) -> str:
    found = (name for name, entries in psutil.net_if_addrs().items() if address in (each.address for each in entries))
    if name := next(found, None):
        return name
    raise ConfigError(f"no network interface has the address {address}: master_addr must be one that the others reach")
