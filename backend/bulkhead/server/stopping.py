"""Which requests a `stop` ends."""

import threading
from typing import NamedTuple

from bulkhead.errors import RequestError
from bulkhead.fairness.tenant import Tenant
from bulkhead.server.tensors import RequestInputs


class StopOrder(NamedTuple):
    id: str
    dialect: str
    tenant: Tenant
    left_call: str
    """The call whose client has left. If there is one, it alone says which requests end."""

    @classmethod
    def of(cls, inputs: RequestInputs) -> "StopOrder":
        left_call = inputs.caller.call if inputs.caller.has_left else ""
        if not inputs.id and not left_call:
            raise RequestError("stop needs the id of the request to stop")
        return cls(inputs.id, inputs.dialect, inputs.tenant, left_call)


class Owner:
    """Who may stop a request. A chat's user is known only once its body is parsed, which an order may precede."""

    def __init__(self, inputs: RequestInputs) -> None:
        self._name = inputs.id, inputs.dialect, inputs.tenant.key
        self._call = inputs.caller.call
        self._user: str | None = None
        self._early_orders: set[str] = set()
        self._lock = threading.Lock()

    def gave(self, order: StopOrder) -> bool:
        if order.left_call:
            return order.left_call == self._call
        if (order.id, order.dialect, order.tenant.key) != self._name:
            return False
        with self._lock:
            if self._user is None:
                self._early_orders.add(order.tenant.user)
            return order.tenant.user == self._user

    def identify(self, user: str) -> bool:
        """Returns whether that user has already ordered a stop."""
        with self._lock:
            self._user = user
            return user in self._early_orders
