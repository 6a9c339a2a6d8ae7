"""From settings to a running engine."""

from bulkhead.engine.loop import Engine
from bulkhead.settings import Settings
from bulkhead_render import Renderer


def start_engine(settings: Settings, renderer: Renderer, device_id: int = 0) -> Engine:
    from bulkhead.model import loading  # brings torch, which nothing else in the engine needs

    runner = loading.load_runner(settings, device_id)
    draft_runner = None
    if settings.draft_model:
        draft_runner = loading.load_draft_runner(settings.draft_model, settings, runner.capacity, device_id)
    return Engine(settings, runner, renderer.tokenizer, renderer.eos_token_ids, draft_runner)
