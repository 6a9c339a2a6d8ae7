"""What can be found wrong before Triton starts, where it can still be said in one line."""

import json
import logging
import re
import socket
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from huggingface_hub.utils import disable_progress_bars, enable_progress_bars

from bulkhead.config.settings import Settings
from bulkhead.errors import ConfigError, first_line
from bulkhead.gateway.http.listener import listen
from bulkhead.launch.installation import TRITON_VARIABLE
from bulkhead_render.child import PythonChild
from bulkhead_render.hub import cached_folder, model_files, model_folder

log = logging.getLogger(__name__)

_PROCESS_BYTES = 1 << 30
_OUR_TRITON_FLAGS = {
    r"(http|grpc|metrics)-port|model-repository|model-store": "give it before the --",
    r"(http|grpc|metrics)-address": "use --triton-host",
    r"grpc-(use-ssl|use-ssl-mutual|server-cert|server-key|root-cert)": "use --ssl-certfile and its kin",
    r"backend-directory": f"put the backends in a Triton, and name that with {TRITON_VARIABLE}",
    r"allow-(http|grpc)|(http|grpc)-header-forward-pattern": "`serve` needs it as it is",
}
"""`serve` stands between Triton and its clients, and these would break that."""


def check_ports(places: Mapping[str, tuple[str, int]]) -> None:
    """`places` has a host and a port for each flag that sets a port."""
    flags: dict[int, str] = {}
    for flag, (host, port) in places.items():
        if not 0 < port < 65536:
            raise ConfigError(f"{flag} must be between 1 and 65535, not {port}")
        if flags.setdefault(port, flag) != flag:
            raise ConfigError(f"{flags[port]} and {flag} are both {port}")
        listen(host, port, flag).close()


def check_triton_flags(flags: Sequence[str]) -> None:
    for flag in (each.partition("=")[0] for each in flags):
        for names, advice in _OUR_TRITON_FLAGS.items():
            if re.fullmatch(f"--({names})", flag):
                raise ConfigError(f"{flag} cannot be passed on to Triton; {advice}")


def free_ports(count: int) -> list[int]:
    """On loopback."""
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def fetch_models(settings: Settings) -> None:
    """Download here, where the progress can be seen, and only what can be served."""
    disable_progress_bars()
    models = [(settings.model, settings.revision), *([(settings.draft_model, None)] if settings.draft_model else [])]
    for name, revision in models:
        _check_config(name, _fetch(name, revision, weights=False), may_be_head=name != settings.model)
    missing = [model for model in models if not cached_folder(*model, weights=True)]
    if not settings.embeds() and missing:
        print(f"Checking that {settings.model} can be served", file=sys.stderr)
        _check_in_child(settings)  # otherwise the engine's own check comes soon enough
    for name, folder in settings.lora_modules.items():
        if not Path(folder, "adapter_config.json").is_file():
            log.warning("Requests for the adapter %r will fail, since there is no %s/adapter_config.json", name, folder)
    for name, revision in missing:
        print(f"Downloading {name}", file=sys.stderr)
        enable_progress_bars()
        _fetch(name, revision, weights=True)
        disable_progress_bars()


def memory_shares(models: Sequence[Settings]) -> list[float]:
    """For models that share a device: in proportion to their weights, and a little more for the small ones."""
    sizes = []
    for settings in models:
        folder = model_folder(settings.model, settings.revision, weights=True)
        sizes.append(_PROCESS_BYTES + sum(Path(folder, name).stat().st_size for name in model_files(folder)))
    return [size / sum(sizes) for size in sizes]


def _fetch(name: str, revision: str | None, weights: bool) -> str:
    try:
        return model_folder(name, revision, weights)
    except OSError as error:
        raise ConfigError(str(error)) from None


def _check_config(name: str, folder: str, may_be_head: bool) -> None:
    if Path(folder, "adapter_config.json").exists() and not Path(folder, "config.json").exists():
        raise ConfigError(
            f"{name!r} is a LoRA adapter; serve it with --model ITS_BASE_MODEL --lora-modules NAME=FOLDER"
        )
    if Path(folder, "modules.json").exists():  # an embedding model may keep its config in a module's folder
        return
    try:
        config = json.loads(Path(folder, "config.json").read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"the model {name!r} has no usable config.json: {first_line(error)}") from None
    if not may_be_head and isinstance(config, dict) and "speculators_model_type" in config:
        raise ConfigError(f"{name!r} is a draft head; serve it with --model ITS_MODEL --draft-model HEAD")


def _check_in_child(settings: Settings) -> None:
    """The check imports torch, whose memory the launcher would keep for good."""
    child = PythonChild(__name__)
    try:
        with child.socket.makefile("rw") as stream:
            print(settings.model_dump_json(), file=stream, flush=True)
            if refusal := stream.read():
                raise ConfigError(refusal)
    finally:
        child.kill()


def main(parent: socket.socket) -> None:
    from bulkhead.model.loading import check_models

    logging.disable()  # the engine says the same again
    with parent.makefile("rw") as stream:
        try:
            check_models(Settings.model_validate_json(stream.readline()))
        except ConfigError as error:
            stream.write(str(error))
