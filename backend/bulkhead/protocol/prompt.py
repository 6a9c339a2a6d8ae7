"""A prompt's blocks and their hashes."""

import hashlib
from array import array
from collections.abc import Sequence

BLOCK_SIZE = 16
"""Tokens in a block of the KV cache. The CPU kernels rely on this value."""


def extend_hashes(hashes: list[bytes], tokens: Sequence[int]) -> list[bytes]:
    """Add the hash of each further full block. It covers all earlier blocks, and no client can forge a collision."""
    for start in range(len(hashes) * BLOCK_SIZE, len(tokens) - BLOCK_SIZE + 1, BLOCK_SIZE):
        content = array("i", tokens[start : start + BLOCK_SIZE]).tobytes()
        hashes.append(hashlib.blake2b((hashes[-1] if hashes else b"") + content, digest_size=16).digest())
    return hashes
