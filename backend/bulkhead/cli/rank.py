"""`bulkhead rank`: one of a model's ranks on another machine than the server's."""

import argparse
import logging
import os

from bulkhead.errors import ConfigError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("address", metavar="HOST:PORT", help="the server's master_addr and master_port")


def run(args: argparse.Namespace) -> int:
    host, _, port = args.address.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 1 << 16):
        raise ConfigError(f"the server's address must be HOST:PORT, not {args.address!r}")
    try:
        index, count, device_id = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
    except (KeyError, ValueError):
        raise ConfigError(
            f"start it with torchrun: torchrun --nproc-per-node N -m bulkhead rank {args.address}"
        ) from None
    from bulkhead.model.parallel.follower import Follower
    from bulkhead.model.parallel.remote import reach_leader

    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    logging.getLogger("bulkhead").setLevel(logging.INFO)
    host = host.strip("[]")
    Follower(reach_leader(host, int(port), index, count), host, device_id).serve()
