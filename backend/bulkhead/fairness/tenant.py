"""Who a request belongs to, and who holds more than a fair share."""

import hashlib
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple


class Tenant(NamedTuple):
    """Keys share a resource equally, and a key's users share its part. An empty name is that of all who give none."""

    key: str = ""
    user: str = ""


def user_name(value: Any) -> str:
    """A digest of whatever a client calls its user, which may be long, private, or not text at all."""
    if value is None or value == "":
        return ""
    return hashlib.blake2b(str(value).encode(errors="backslashreplace"), digest_size=12).hexdigest()


def openai_user(body: Mapping[str, Any]) -> str:
    return user_name(body.get("user") or body.get("safety_identifier"))


class Excess(NamedTuple):
    """A tenant that should give some of a resource up. The amounts are those of the keys, where those differ."""

    tenant: Tenant
    held: int
    claimed: int
    """What the claimant would hold once it had what it needs."""


def find_excess(held: Mapping[Tenant, int], claimant: Tenant, need: int) -> Excess | None:
    """Who holds more than `claimant` would with `need` more: another key, or else another user of the same key."""
    keys = _by_key(held)
    if keys and (most := keys.most_common(1)[0])[1] > keys[claimant.key] + need:
        return Excess(_largest_user(held, most[0]), most[1], keys[claimant.key] + need)
    claimed = held.get(claimant, 0) + need
    if keys[claimant.key] and held[user := _largest_user(held, claimant.key)] > claimed:
        return Excess(user, held[user], claimed)
    return None


def largest_holder(held: Mapping[Tenant, int]) -> Tenant:
    return _largest_user(held, _by_key(held).most_common(1)[0][0])


def _by_key(held: Mapping[Tenant, int]) -> Counter[str]:
    keys: Counter[str] = Counter()
    for tenant, amount in held.items():
        keys[tenant.key] += amount
    return keys


def _largest_user(held: Mapping[Tenant, int], key: str) -> Tenant:
    """The newest of equals."""
    return max((tenant for tenant in reversed(list(held)) if tenant.key == key), key=held.__getitem__)
