"""What can be found wrong before Triton starts, where it can still be said in one line."""

import json
import logging
import os
import socket
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import DryRunError, GatedRepoError, HfHubHTTPError
from huggingface_hub.utils import disable_progress_bars, enable_progress_bars

from bulkhead.config.settings import Settings
from bulkhead.errors import ConfigError, first_line
from bulkhead.gateway.http.listener import listen
from bulkhead_render.child import PythonChild

_WANTED = ["*.json", "*.safetensors", "*.jinja", "*.txt", "*.model"]
_UNWANTED = ["original/*", "onnx/*", "metal/*", "runs/*", "consolidated*"]  # other runtimes' copies of the weights
_FILES: dict[str, Any] = {"allow_patterns": _WANTED, "ignore_patterns": _UNWANTED}


def check_ports(places: Mapping[str, tuple[str, int]]) -> None:
    """`places` has a host and a port for each flag that sets a port."""
    flags: dict[int, str] = {}
    for flag, (host, port) in places.items():
        if not 0 < port < 65536:
            raise ConfigError(f"{flag} must be between 1 and 65535, not {port}")
        if flags.setdefault(port, flag) != flag:
            raise ConfigError(f"{flags[port]} and {flag} are both {port}")
        listen(host, port, flag).close()


def free_ports(count: int) -> list[int]:
    """On loopback."""
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def fetch_models(settings: Settings) -> None:
    """Download here, where the progress can be seen, and only what can be served."""
    disable_progress_bars()
    models = [(settings.model, settings.revision), *([(settings.draft_model, None)] if settings.draft_model else [])]
    sizes = {model: _bytes_missing(*model) for model in models}
    if any(size is None or size for size in sizes.values()):
        print(f"Checking that {settings.model} can be served", file=sys.stderr)
        _check_in_child(settings)  # otherwise the engine's own check comes soon enough
    for (name, revision), size in sizes.items():
        if size:
            print(f"Downloading {name} ({size / 1e6:,.0f} MB)", file=sys.stderr)
            enable_progress_bars()
            with _hub_errors(name):
                huggingface_hub.snapshot_download(name, revision=revision, **_FILES)
            disable_progress_bars()


def _bytes_missing(name: str, revision: str | None) -> int | None:
    """None where the Hub does not say, and the weights are not in the cache either."""
    if os.path.isdir(name):
        try:
            json.loads(Path(name, "config.json").read_bytes())
        except (OSError, ValueError) as error:
            raise ConfigError(f"the folder {name!r} has no usable config.json: {first_line(error)}") from None
        return 0
    with _hub_errors(name):
        config = Path(huggingface_hub.hf_hub_download(name, "config.json", revision=revision))
        try:
            files = huggingface_hub.snapshot_download(name, revision=revision, dry_run=True, **_FILES)
        except DryRunError:
            return 0 if any(config.parent.glob("*.safetensors")) else None
        return sum(file.file_size for file in files if file.will_download)


@contextmanager
def _hub_errors(name: str) -> Iterator[None]:
    try:
        yield
    except GatedRepoError:
        raise ConfigError(f"{name!r} is gated: accept its terms on the Hugging Face Hub and set HF_TOKEN") from None
    except (HfHubHTTPError, OSError, ValueError) as error:
        reason = f"{name!r} is not a folder, and not a model that the Hugging Face Hub lets us download"
        if "/" not in name:
            raise ConfigError(f"{reason}; a model's name there usually has the form OWNER/NAME") from None
        raise ConfigError(f"{reason} ({first_line(error)}); check its name, the network and HF_TOKEN") from None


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
