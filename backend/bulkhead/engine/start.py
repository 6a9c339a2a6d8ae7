"""From settings to a running engine."""

from contextlib import ExitStack
from functools import partial

from bulkhead.config.settings import Settings
from bulkhead.engine.adapters import AdapterStore
from bulkhead.engine.engine import Engine, start_guides
from bulkhead.errors import ConfigError, first_line
from bulkhead.model import loading
from bulkhead.model.adapters.checkpoint import load_adapter
from bulkhead.model.parallel.leader import ParallelRunner
from bulkhead_render import Renderer
from bulkhead_render.child import PythonChild
from bulkhead_render.images.reader import ImageReader


def start_engine(settings: Settings, renderer: Renderer, device_id: int, zygote: PythonChild) -> Engine:
    """`zygote` is from `start_zygote`."""
    prepare_image = renderer.images.tower_inputs if renderer.images else None
    if renderer.images:
        _check_processor(settings, renderer.images)
    architecture = loading.load_whole(settings)
    guides = start_guides(settings, renderer.tokenizer, architecture.vocabulary, renderer.eos_token_ids, zygote=zygote)
    with ExitStack() as on_failure:
        on_failure.callback(guides.close)
        parallel = ParallelRunner(settings, device_id, architecture) if settings.world_size > 1 else None
        if parallel:
            on_failure.callback(parallel.close)
        runner = parallel or loading.load_runner(settings, device_id, architecture)
        draft_runner = loading.load_draft_runner(settings, architecture, runner.capacity, device_id)
        on_failure.pop_all()
    engine = Engine(settings, runner, renderer.tokenizer, renderer.eos_token_ids, draft_runner, guides, prepare_image)
    if settings.lora_modules and runner.adapters:
        load = partial(load_adapter, model_names=[settings.model, *settings.served_model_name], host=runner.adapters)
        engine.adapters = AdapterStore(settings.lora_modules, settings.max_cpu_loras, load)
    if parallel:
        parallel.on_lost, engine.on_stop = engine.stop, parallel.close
    return engine


def _check_processor(settings: Settings, images: ImageReader) -> None:
    try:
        images.processor.layout((640, 480), False)
    except Exception as error:  # transformers has no error type of its own for a broken processor
        raise ConfigError(f"cannot load the image processor of {settings.model!r}: {first_line(error)}") from error
