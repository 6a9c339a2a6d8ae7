"""From settings to a running engine."""

from bulkhead.config.settings import Settings
from bulkhead.engine.engine import Engine, start_guides
from bulkhead.model import loading
from bulkhead.model.inspection.support import load_architecture
from bulkhead_render import Renderer


def start_engine(settings: Settings, renderer: Renderer, device_id: int = 0) -> Engine:
    architecture = load_architecture(settings.model, settings.revision)
    guides = start_guides(settings, renderer.tokenizer, architecture.vocabulary, renderer.eos_token_ids)
    try:
        runner, draft_runner = loading.load_runner(settings, device_id, architecture), None
        if settings.draft_model:
            draft_runner = loading.load_draft_runner(settings.draft_model, settings, runner.capacity, device_id)
    except BaseException:
        guides.close()
        raise
    return Engine(settings, runner, renderer.tokenizer, renderer.eos_token_ids, draft_runner, guides)
