"""What a model is doing, for its probe and its metrics. An embedding model leaves most of it at zero."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Stats:
    waiting: int
    running: int
    blocks_used: int = 0
    blocks: int = 0
    matchers: int = 0
    image_cache_bytes: int = 0
    adapters: int = 0
    # Totals since the start:
    preemptions: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    slow_guides: int = 0
    encoded_images: int = 0
