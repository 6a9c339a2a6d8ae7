"""How the settings and the model decide the context length and the cache's size."""

import logging

from bulkhead.config.settings import Settings
from bulkhead.errors import ConfigError
from bulkhead.model.checkpoint import ModelDimensions
from bulkhead.protocol.prompt import BLOCK_SIZE

log = logging.getLogger(__name__)


def fit_context(settings: Settings, shape: ModelDimensions, blocks: int) -> int:
    """One sequence of the full length must fit the cache, or it could never finish."""
    room, wanted = blocks * BLOCK_SIZE, settings.max_model_len
    if wanted and wanted > shape.context:
        raise ConfigError(f"max_model_len is {wanted}, but {settings.model!r} has only {shape.context} positions")
    if room < (wanted or BLOCK_SIZE):
        raise ConfigError(f"the KV cache holds only {room} tokens: raise kv_cache_tokens or lower max_model_len")
    if not wanted and room < shape.context:
        log.warning("The context is cut from %d to the %d tokens that the KV cache holds", shape.context, room)
    return wanted or min(room, shape.context)
