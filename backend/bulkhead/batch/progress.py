"""How far a batch is, and the time left: a bar on a terminal, and otherwise a line now and then."""

import asyncio
import sys
import time

from tqdm import tqdm

from bulkhead.batch.results import Results

_BAR_SECONDS = 0.5
_LINE_SECONDS = 10
_LINE = "{n_fmt} of {total_fmt} requests, {elapsed} so far, {remaining} left{postfix}"


async def show_progress(results: Results) -> None:
    """Until it is cancelled."""
    before, started = len(results.done), time.monotonic()
    with tqdm(total=results.total, initial=before, unit=" requests", smoothing=0, disable=None, leave=False) as bar:
        while True:
            await asyncio.sleep(_LINE_SECONDS if bar.disable else _BAR_SECONDS)
            failed = f"{results.outcomes['failed']} failed" if results.outcomes["failed"] else ""
            if bar.disable:
                elapsed, done = time.monotonic() - started, len(results.done)
                line = tqdm.format_meter(done, results.total, elapsed, bar_format=_LINE, postfix=failed, initial=before)
                print(line, file=sys.stderr, flush=True)
            else:
                bar.n = len(results.done)
                bar.set_postfix_str(failed)
