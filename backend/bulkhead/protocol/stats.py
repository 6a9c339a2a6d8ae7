"""What a model is doing, for its probe and its metrics. An embedding model leaves most of it at zero."""

from collections.abc import Sequence
from dataclasses import dataclass

from bulkhead.protocol.prompt import BLOCK_SIZE

# The names and descriptions of the gauges that Kubernetes' Gateway API inference extension reads.
LOAD_GAUGES = {
    "waiting": ("vllm:num_requests_waiting", "Requests in the queue. Each sample counts as one."),
    "running": ("vllm:num_requests_running", "Requests in the batch. Each sample counts as one."),
    "cache_usage": ("vllm:kv_cache_usage_perc", "The part of the KV cache that running requests hold, from 0 to 1."),
}
CACHE_INFO = "vllm:cache_config_info", "The size of an instance's KV cache, in its labels."
ADAPTERS_INFO = "vllm:lora_requests_info", "The adapters that requests use, in its labels. The value is a Unix time."


@dataclass(frozen=True)
class Stats:
    waiting: int
    running: int
    blocks_used: int = 0
    blocks: int = 0
    matchers: int = 0
    image_cache_bytes: int = 0
    adapters: int = 0
    max_adapters: int = 0
    """How many stay in memory without a request."""
    running_adapters: Sequence[str] = ()
    waiting_adapters: Sequence[str] = ()
    # Totals since the start:
    preemptions: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    slow_guides: int = 0
    encoded_images: int = 0

    @property
    def cache_usage(self) -> float:
        return self.blocks_used / self.blocks if self.blocks else 0

    def cache_labels(self) -> dict[str, str]:
        return {"block_size": str(BLOCK_SIZE), "num_gpu_blocks": str(self.blocks)}

    def adapter_labels(self) -> dict[str, str]:
        return {
            "max_lora": str(self.max_adapters),
            "running_lora_adapters": ",".join(self.running_adapters),
            "waiting_lora_adapters": ",".join(self.waiting_adapters),
        }
