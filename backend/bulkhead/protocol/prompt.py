"""A prompt as the prefix cache knows it: its tokens, and all else that decides whether a block can be reused."""

import hashlib
import json
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from bulkhead.fairness.tenant import Tenant
from bulkhead_render import PromptImage

BLOCK_SIZE = 16
"""Tokens in a block of the KV cache. The CPU kernels rely on this value."""


@dataclass(frozen=True)
class TokenPrompt:
    token_ids: Sequence[int]
    salt: bytes = b""
    """Stands before the first block in the chain of hashes, so prompts with different salts share nothing."""
    images: Sequence[PromptImage] = ()
    user: str = ""
    shared_length: int = 0
    """How many tokens the user shares with the other users of its key. The user's name enters the hashes after them."""

    def block(self, tokens: memoryview, index: int) -> Sequence[int]:
        """What tells a block of `tokens` from others: its ids, with each digest mixed into the token at its place."""
        ids = tokens[index * BLOCK_SIZE : (index + 1) * BLOCK_SIZE]
        if index not in self._digests:
            return array("i", ids.tobytes())  # the prefix cache keeps it, and a list would take five times the memory
        block = ids.tolist()
        for offset, digest in self._digests[index]:
            if offset < len(block):
                block[offset] = -abs(block[offset]) - int.from_bytes(digest)
        return block

    @cached_property
    def _digests(self) -> dict[int, list[tuple[int, bytes]]]:
        """By block, with their offsets. The chain of hashes carries a digest on to all later blocks."""
        places = [(image.runs[0].start, image.digest) for image in self.images]
        if self.user:
            places.append((self.shared_length, hashlib.sha256(self.user.encode()).digest()))
        digests: dict[int, list[tuple[int, bytes]]] = {}
        for position, digest in places:
            index, offset = divmod(position, BLOCK_SIZE)
            digests.setdefault(index, []).append((offset, digest))
        return digests

    def extend_hashes(self, hashes: list[bytes], tokens: memoryview, salt: bytes) -> list[bytes]:
        """Add the hash of each further full block of `tokens`, which are this prompt and its answer so far.

        A hash covers all earlier blocks, and no client can forge a collision.
        """
        for start in range(len(hashes) * BLOCK_SIZE, len(tokens) - BLOCK_SIZE + 1, BLOCK_SIZE):
            content = tokens[start : start + BLOCK_SIZE].tobytes()
            for offset, digest in self._digests.get(len(hashes), ()):
                content += bytes([offset]) + digest
            hashes.append(hashlib.blake2b((hashes[-1] if hashes else salt) + content, digest_size=16).digest())
        return hashes

    def precompute(self) -> None:
        """Fill the cached properties, so that a thread that must not wait finds them ready."""
        _ = self.packed, self.block_hashes

    @cached_property
    def packed(self) -> "array[int]":
        """Its ids in a form that is copied quickly."""
        return array("i", self.token_ids)

    @cached_property
    def block_hashes(self) -> list[bytes]:
        return self.extend_hashes([], memoryview(self.packed), self.salt)


def prefix_salt(key: str, cache_salt: object, adapter: bytes = b"") -> bytes:
    """From the name of the tenant's key, the request's `cache_salt`, which need not be checked yet, and its adapter."""
    salt = str(cache_salt) if isinstance(cache_salt, str | int) else None
    return hashlib.blake2b(json.dumps([key, salt]).encode() + adapter, digest_size=16, person=b"salt").digest()


def cache_scope(tenant: Tenant, cache_salt: object = None) -> bytes:
    """Requests find each other's images and guides in a cache only if this is the same."""
    return prefix_salt(tenant.key, cache_salt) + tenant.user.encode()
