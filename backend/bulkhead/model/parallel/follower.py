"""A rank after the first: it loads its share, and then runs whatever the first rank runs."""

import logging
import signal
import socket
import threading
import time
from enum import Enum, auto
from multiprocessing.connection import Connection

from bulkhead.errors import first_line
from bulkhead.model.batch import Batch
from bulkhead.model.loading import load_runner, load_share
from bulkhead.model.parallel import group

log = logging.getLogger(__name__)

_BEAT_SECONDS = 0.2


class Report(Enum):
    """A follower sends these, or else the text of its failure."""

    ALIVE = auto()
    JOINING = auto()
    READY = auto()


def main(leader: socket.socket) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a service manager sends it to all, but open requests still drain
    logging.disable(logging.WARNING)  # the first rank says the same
    connection, sending = Connection(leader.detach()), threading.Lock()

    def report(message: Report | str) -> None:
        with sending:
            connection.send(message)

    def beat() -> None:
        while True:
            report(Report.ALIVE)
            time.sleep(_BEAT_SECONDS)

    threading.Thread(target=beat, daemon=True).start()
    try:
        settings, ranks, folder = connection.recv()
        architecture = load_share(settings, ranks)
        report(Report.JOINING)
        group.join(ranks, folder)
        runner = load_runner(settings, ranks.device.index or 0, architecture)
        report(Report.READY)
        while True:
            if isinstance(order := connection.recv(), Batch):
                runner.forward(order.without_outputs())
            else:
                runner.copy_block(*order)
    except Exception as error:
        log.exception("A rank failed")
        report(f"{type(error).__name__}: {first_line(error)}")
