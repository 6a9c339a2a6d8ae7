"""How far a run is, and the time left: a bar on a terminal, and otherwise a line now and then."""

import asyncio
import sys
import time
from collections.abc import Callable

from tqdm import tqdm

_BAR_SECONDS = 0.5
_LINE_SECONDS = 10
_LINE = "{n:.0f} of {total} {unit}, {elapsed} so far, {remaining} left{postfix}"
_BAR = "{percentage:3.0f}%|{bar}| " + _LINE


async def show_progress(unit: str, total: int, counts: Callable[[], tuple[float, int]]) -> None:
    """Until it is cancelled. `counts` gives how many are done, and how many of those have failed."""
    before, started = counts()[0], time.monotonic()
    with tqdm(total=total, initial=before, unit=unit, bar_format=_BAR, smoothing=0, disable=None, leave=False) as bar:
        while True:
            await asyncio.sleep(_LINE_SECONDS if bar.disable else _BAR_SECONDS)
            done, failed = counts()
            postfix = f"{failed} failed" if failed else ""
            if bar.disable:
                elapsed = time.monotonic() - started
                line = tqdm.format_meter(
                    done, total, elapsed, unit=unit, bar_format=_LINE, postfix=postfix, initial=before
                )
                print(line, file=sys.stderr, flush=True)
            else:
                bar.n = done
                bar.set_postfix_str(postfix)
