"""A prompt as the prefix cache knows it: its tokens, and all else that decides whether a block can be reused."""

import hashlib
import json
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from bulkhead_render import PromptImage

BLOCK_SIZE = 16
"""Tokens in a block of the KV cache. The CPU kernels rely on this value."""


@dataclass(frozen=True)
class TokenPrompt:
    token_ids: Sequence[int]
    salt: bytes = b""
    """Stands before the first block in the chain of hashes, so prompts with different salts share nothing."""
    images: Sequence[PromptImage] = ()

    def block(self, tokens: Sequence[int], index: int) -> list[int]:
        """What tells a block of `tokens` from others: its ids, with an image's digest in place of its first token."""
        block = list(tokens[index * BLOCK_SIZE : (index + 1) * BLOCK_SIZE])
        for offset, digest in self._digests.get(index, ()):
            block[offset] = -int.from_bytes(digest)
        return block

    @cached_property
    def _digests(self) -> dict[int, list[tuple[int, bytes]]]:
        """By block, with their offsets. The chain of hashes carries a digest on to all later blocks."""
        digests: dict[int, list[tuple[int, bytes]]] = {}
        for image in self.images:
            index, offset = divmod(image.runs[0].start, BLOCK_SIZE)
            digests.setdefault(index, []).append((offset, image.digest))
        return digests

    def extend_hashes(self, hashes: list[bytes], tokens: Sequence[int], salt: bytes) -> list[bytes]:
        """Add the hash of each further full block of `tokens`, which are this prompt and its answer so far.

        A hash covers all earlier blocks, and no client can forge a collision.
        """
        for start in range(len(hashes) * BLOCK_SIZE, len(tokens) - BLOCK_SIZE + 1, BLOCK_SIZE):
            content = array("i", tokens[start : start + BLOCK_SIZE]).tobytes()
            for offset, digest in self._digests.get(len(hashes), ()):
                content += bytes([offset]) + digest
            hashes.append(hashlib.blake2b((hashes[-1] if hashes else salt) + content, digest_size=16).digest())
        return hashes

    def block_hashes(self) -> list[bytes]:
        return self.extend_hashes([], self.token_ids, self.salt)


def prefix_salt(key: str, cache_salt: str | None) -> bytes:
    """From the name of the tenant's key, and the request's own `cache_salt`."""
    return hashlib.blake2b(json.dumps([key, cache_salt]).encode(), digest_size=16, person=b"salt").digest()
