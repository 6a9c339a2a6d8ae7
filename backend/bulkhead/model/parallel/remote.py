"""How the leader and the ranks on other machines find each other."""

import logging
import socket
import time
from importlib.metadata import version
from multiprocessing import AuthenticationError

from bulkhead.config.settings import RANK_SECRET_VARIABLE, Settings, rank_secret
from bulkhead.errors import RANKS_PREFIX, ConfigError, first_line
from bulkhead.model.parallel.channel import Channel, Introduction, listen

log = logging.getLogger(__name__)

_WAIT_SECONDS = 600
_RETRY_SECONDS = 1


def accept_ranks(settings: Settings, count: int) -> list[Channel]:
    """In torchrun's order. The port is open only until all have come."""
    key, address = rank_secret(), (settings.master_addr, settings.master_port)
    channels: dict[int, Channel] = {}
    deadline, place = time.monotonic() + _WAIT_SECONDS, "{}:{}".format(*address)
    try:
        with listen(*address) as server:
            log.info("%swaiting for %d, which `torchrun ... -m bulkhead rank %s` starts", RANKS_PREFIX, count, place)
            while len(channels) < count:
                server.settimeout(max(0.001, deadline - time.monotonic()))
                channel = Channel(server.accept()[0])
                if (index := _admit(channel, key, count)) is None:
                    channel.cut()
                else:
                    channels[index] = channel
    except TimeoutError:
        raise ConfigError(f"only {len(channels)} of {count} ranks came to {place} in {_WAIT_SECONDS} s") from None
    except OSError as error:
        raise ConfigError(f"cannot listen for ranks on {place} (master_addr, master_port): {error}") from None
    return [channels[index] for index in range(count)]


def _admit(channel: Channel, key: bytes, count: int) -> int | None:
    try:
        channel.authenticate(key, is_leader=True)
        index, started, their_version = channel.connection.recv()
        if started != count:
            refusal = f"torchrun started {started} ranks, but the server's settings leave {count} to other machines"
        elif their_version != _version():
            refusal = f"this rank has Bulkhead {their_version}, but the server has {_version()}"
        else:
            return int(index)
        channel.connection.send(refusal)
    except (AuthenticationError, EOFError, OSError):
        refusal = f"it did not show that it has the same {RANK_SECRET_VARIABLE}"
    log.warning("%sone was refused: %s", RANKS_PREFIX, refusal)
    return None


def reach_leader(host: str, port: int, index: int, count: int) -> Channel:
    """It waits for the server however long that takes to start."""
    key, has_said = rank_secret(), False
    while True:
        try:
            channel = Channel(socket.create_connection((host, port)))
            channel.authenticate(key, is_leader=False)
            channel.connection.send(Introduction(index, count, _version()))
            return channel
        except AuthenticationError as error:
            raise ConfigError(f"{host}:{port} does not have the same {RANK_SECRET_VARIABLE} ({error})") from None
        except (EOFError, OSError) as error:
            if not has_said:
                log.warning("Waiting for the server at %s:%d (%s)", host, port, first_line(error))
            has_said = True
            time.sleep(_RETRY_SECONDS)


def _version() -> str:
    return version("triton-bulkhead")
