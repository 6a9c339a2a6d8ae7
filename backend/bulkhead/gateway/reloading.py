"""Files that an operator replaces under a running server: API keys and certificates."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from bulkhead.errors import ConfigError

log = logging.getLogger(__name__)

LOOK_SECONDS = 1.0


class WatchedFiles:
    """It compares their contents, since Kubernetes replaces a secret's files by moving a link above them."""

    def __init__(self, paths: Sequence[Path], reload: Callable[[], None]) -> None:
        """`reload` raises ConfigError, and then changes nothing."""
        self._paths = [path for path in paths if path.is_file()]  # a pipe can be read only once
        self._reload = reload
        self._seen = self._contents()

    async def watch(self) -> NoReturn:
        names = " and ".join(map(str, self._paths))
        while True:
            await asyncio.sleep(LOOK_SECONDS)
            if (contents := await asyncio.to_thread(self._contents)) == self._seen:
                continue
            self._seen = contents
            try:
                self._reload()
            except (ConfigError, OSError) as error:
                log.error("Keeping what %s held before: %s", names, error)
            else:
                log.warning("Reloaded %s", names)

    def _contents(self) -> list[bytes] | None:
        try:
            return [path.read_bytes() for path in self._paths]
        except OSError:
            return None
