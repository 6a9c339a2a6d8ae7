"""Low-priority helpers, one for each guide that proved slow or is suspected of a crash."""

import asyncio

from bulkhead.guides.pool.process import Helper, Zygote

MAX_HELPERS = 8
CPU_SECONDS = 10.0
"""For one compilation, mask or validation."""


class SlowHelpers:
    def __init__(self, zygote: Zygote) -> None:
        self._zygote = zygote
        self._helpers: dict[bytes, Helper] = {}
        self._forking = asyncio.Lock()

    def holds(self, key: bytes) -> bool:
        return key in self._helpers and self._helpers[key].alive

    def adopt(self, key: bytes, helper: Helper) -> bool:
        """Take over a helper in the middle of its work, if there is room."""
        if self.holds(key) or not self._make_room():
            return False
        helper.demote()
        helper.cpu_limit = CPU_SECONDS
        self._helpers[key] = helper
        return True

    async def helper(self, key: bytes) -> Helper:
        """The guide's own helper, once there is room for it. Give it work at once, or it may be taken for idle."""
        while not self.holds(key):
            async with self._forking:
                if not self.holds(key) and self._make_room():
                    helper = await self._zygote.fork()
                    if not self.adopt(key, helper):
                        helper.end()
                    continue
            await asyncio.sleep(0.05)
        return self._helpers[key]

    def release(self, key: bytes) -> None:
        if (helper := self._helpers.get(key)) and helper.idle:
            self._helpers.pop(key).end()

    def _make_room(self) -> bool:
        """Idle helpers stay, with their compiled guides, until their place is needed."""
        self._helpers = {key: helper for key, helper in self._helpers.items() if helper.alive}
        for key in list(self._helpers):
            if len(self._helpers) >= MAX_HELPERS:
                self.release(key)
        return len(self._helpers) < MAX_HELPERS
