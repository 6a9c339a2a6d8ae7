"""Memory for open requests, shared among tenants."""

from collections import Counter

from bulkhead.errors import BusyError
from bulkhead.fairness.tenant import Tenant

SMALL_BYTES = 1 << 20


class MemoryBudget:
    """A request that is larger than `SMALL_BYTES` is refused while its user or its key holds more than a fair part.

    A key's part is what it would get if all that hold some, and one more, shared alike; and a user's part of that
    likewise. So a newcomer always finds room. Only one thread may call it.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._keys: dict[str, Counter[str]] = {}

    def take(self, tenant: Tenant, size: int) -> None:
        """Raises BusyError. A tenant may always hold one request."""
        if size <= SMALL_BYTES:
            return
        users = self._keys.get(tenant.key, Counter())
        keys_part = self._capacity // (len(self._keys.keys() | {tenant.key}) + 1)
        users_part = keys_part // (len(users.keys() | {tenant.user}) + 1)
        if users.total() >= keys_part or users[tenant.user] >= max(users_part, 1):
            raise BusyError("too many large requests of this client are open; try again later")
        self._keys.setdefault(tenant.key, users)[tenant.user] += size

    def release(self, tenant: Tenant, size: int) -> None:
        if size <= SMALL_BYTES:
            return
        users = self._keys[tenant.key]
        users[tenant.user] -= size
        if not users[tenant.user]:
            del users[tenant.user]
        if not users:
            del self._keys[tenant.key]
