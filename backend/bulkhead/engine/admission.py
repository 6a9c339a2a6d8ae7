"""The open requests: the limit on their number, and the one final update of each. Any thread may call it."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Sequence

from bulkhead.engine.generation import Generation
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
        self._open: dict[Request, Sequence[Generation]] = {}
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
        self,
        request: Request,
        generations: Sequence[Generation],
        start: Callable[[], None],
        abort: Callable[[Request], None],
    ) -> None:
        """Calls `abort` for each request that is refused in this one's place, and then `start`. Neither may block."""
        with self._lock:
            self.check(len(generations))
            if request.prompt.images:
                self._check_image_bytes(request)
            for other in self._evictions(generations[0]):
                reason = f"the queue is full ({self.limit} open sequences), mostly this client's; try again later"
                self.emit(other, Update(final=True, error=BusyError(reason)))
                abort(other)
            self._open[request] = generations
            self._held[request.tenant] += len(generations)
            start()

    def emit(self, request: Request, update: Update) -> None:
        """Nothing follows a request's final update."""
        with self._lock:
            if request not in self._open:
                return
            if update.final:
                self._held[request.tenant] -= len(self._open.pop(request))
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
            for request in list(self._open):
                self.emit(request, Update(final=True, error=StoppedError(self.stop_reason)))

    def _check_image_bytes(self, claimant: Request) -> None:
        held: Counter[str] = Counter()
        for request in (*self._open, claimant):
            held[request.tenant.key] += sum(len(image.data) for image in request.prompt.images)
        if held.total() > MAX_IMAGE_BYTES and held[claimant.tenant.key] > MAX_IMAGE_BYTES // len(+held):
            raise BusyError(f"open requests hold {MAX_IMAGE_BYTES >> 20} MiB of images; try again later")

    def _evictions(self, claimant: Generation) -> list[Request]:
        missing = self._held.total() + claimant.samples - self.limit
        if missing <= 0:
            return []
        held, others, evicted = self._held.copy(), {request: each[0] for request, each in self._open.items()}, []
        while missing > 0:
            if not (victim := _over_its_share(claimant, others, held) or self._much_larger(claimant, others)):
                raise BusyError(f"the queue is full ({self.limit} open sequences); try again later")
            held[victim.tenant] -= victim.params.n
            missing -= victim.params.n
            del others[victim]
            evicted.append(victim)
        return evicted

    def _much_larger(self, claimant: Generation, others: dict[Request, Generation]) -> Request | None:
        """One that has not begun, of the claimant's tenant or, if that has none, of its key. They keep half."""
        alone = claimant.tenant not in self._held
        peers = [
            other
            for other in others.values()
            if other.tenant == claimant.tenant or (alone and other.tenant.key == claimant.tenant.key)
        ]
        larger = [peer for peer in peers if claimant.is_short_beside(peer.request_size)]
        if 2 * sum(peer.samples for peer in larger) <= sum(peer.samples for peer in peers):
            return None
        unbegun = (peer for peer in reversed(larger) if peer.cached is None)
        return next((peer.request for peer in unbegun if alone or peer.priority >= claimant.priority), None)


def _over_its_share(claimant: Generation, others: dict[Request, Generation], held: Counter[Tenant]) -> Request | None:
    """If possible one that has not begun; then the least urgent, and the newest."""
    if not (excess := find_excess(held, claimant.tenant, claimant.samples)):
        return None
    theirs = (other for other in reversed(others.values()) if other.tenant == excess.tenant)
    victim = max(theirs, key=lambda other: (other.cached is None, other.priority))
    # An answer that is under way is not given up for a request of about its own size.
    if victim.cached is not None and excess.held - excess.claimed < min(victim.samples, excess.claimed):
        return None
    return victim.request
