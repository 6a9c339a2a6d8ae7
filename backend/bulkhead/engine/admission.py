"""The open requests: the limit on their number, and the one final update of each. Any thread may call it."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterable

from bulkhead.engine.sequence import Sequence
from bulkhead.errors import BusyError, StoppedError, too_many_sequences
from bulkhead.fairness.tenant import Tenant, find_excess
from bulkhead.protocol.request import Request, Update

log = logging.getLogger(__name__)

MAX_IMAGE_BYTES = 1 << 30
"""Of the files that open requests hold. Past it, a key that holds more than its share is refused."""


class Admission:
    def __init__(self, limit: int) -> None:
        """`limit` counts sequences, running and waiting."""
        self.limit = limit
        self.stop_reason: str | None = None
        self._lock = threading.RLock()
        self._open: dict[Request, Sequence] = {}
        self._held: Counter[Tenant] = Counter()

    def __len__(self) -> int:
        return len(self._open)

    def check(self, sequences: int) -> None:
        """Raises unless that many sequences could ever be admitted together."""
        if self.stop_reason:
            raise StoppedError(self.stop_reason)
        if sequences > self.limit:
            raise too_many_sequences(sequences, self.limit)

    def admit(
        self, request: Request, first: Sequence, start: Callable[[], None], abort: Callable[[Request], None]
    ) -> None:
        """`first` is the request's first sequence, which stands for all of them.

        It calls `abort` for each request that is evicted to make room, and then `start`. Neither may block.
        """
        with self._lock:
            self.check(first.request_n)
            if request.prompt.images:
                self._check_image_bytes(request)
            for other in self._evictions(first):
                reason = f"the queue is full ({self.limit} open sequences), mostly this client's; try again later"
                self.emit([(other, Update(final=True, error=BusyError(reason)))])
                abort(other)
            self._open[request] = first
            self._held[request.tenant] += first.request_n
            start()

    def emit(self, updates: Iterable[tuple[Request, Update]]) -> None:
        """Nothing follows a request's final update."""
        with self._lock:
            for request, update in updates:
                if request not in self._open:
                    continue
                if update.final:
                    self._held[request.tenant] -= self._open.pop(request).request_n
                    if not self._held[request.tenant]:
                        del self._held[request.tenant]
                try:
                    request.emit(update)
                except Exception:
                    log.exception("A request's listener failed")

    def stop(self, reason: str) -> None:
        """Fail every open request and every later one. It needs nothing of the engine's thread, which may hang."""
        with self._lock:
            self.stop_reason = self.stop_reason or reason
            self.emit([(request, Update(final=True, error=StoppedError(self.stop_reason))) for request in self._open])

    def _check_image_bytes(self, claimant: Request) -> None:
        held: Counter[str] = Counter()
        for request in (*self._open, claimant):
            held[request.tenant.key] += sum(len(image.data) for image in request.prompt.images)
        if held.total() > MAX_IMAGE_BYTES and held[claimant.tenant.key] > MAX_IMAGE_BYTES // len(+held):
            raise BusyError(f"open requests hold {MAX_IMAGE_BYTES >> 20} MiB of images; try again later")

    def _evictions(self, claimant: Sequence) -> list[Request]:
        """The requests that must go for `claimant` to fit. Raises BusyError if the rules do not allow enough."""
        missing = self._held.total() + claimant.request_n - self.limit
        if missing <= 0:
            return []
        held, evicted = self._held.copy(), []
        others = {sequence: request for request, sequence in self._open.items()}
        while missing > 0:
            if not (victim := _over_its_share(claimant, list(others), held) or self._much_larger(claimant, others)):
                raise BusyError(f"the queue is full ({self.limit} open sequences); try again later")
            held[victim.tenant] -= victim.request_n
            missing -= victim.request_n
            evicted.append(others.pop(victim))
        return evicted

    def _much_larger(self, claimant: Sequence, others: Iterable[Sequence]) -> Sequence | None:
        """Choose a queued request that is much larger than the claimant. Large requests keep half of the queue.

        Look in the claimant's tenant or, if that has no open request, in its key.
        """
        is_newcomer = claimant.tenant not in self._held
        if is_newcomer:
            peers = [other for other in others if other.tenant.key == claimant.tenant.key]
        else:
            peers = [other for other in others if other.tenant == claimant.tenant]
        larger = [peer for peer in peers if claimant.is_short_beside(peer.request_size)]
        if 2 * sum(peer.request_n for peer in larger) <= sum(peer.request_n for peer in peers):
            return None
        queued = (peer for peer in reversed(larger) if not peer.has_begun)
        return next((peer for peer in queued if is_newcomer or peer.priority >= claimant.priority), None)


def _over_its_share(claimant: Sequence, others: list[Sequence], held: Counter[Tenant]) -> Sequence | None:
    """Choose a request of a tenant that holds more than its share: a queued one first, then the least urgent."""
    if not (excess := find_excess(held, claimant.tenant, claimant.request_n)):
        return None
    newest_first = (other for other in reversed(others) if other.tenant == excess.tenant)
    victim = max(newest_first, key=lambda other: (not other.has_begun, other.priority))
    # An answer that is under way is not given up for a request of about its own size.
    if victim.has_begun and excess.held - excess.claimed < min(victim.request_n, excess.claimed):
        return None
    return victim
