"""What can be found wrong before Triton starts, where it can still be said in one line."""

import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import DryRunError, GatedRepoError, HfHubHTTPError
from huggingface_hub.utils import disable_progress_bars, enable_progress_bars

from bulkhead.config.settings import Settings
from bulkhead.errors import ConfigError, first_line
from bulkhead.gateway.http.listener import listen
from bulkhead.model.support import check_support

_WANTED = ["*.json", "*.safetensors", "*.jinja", "*.txt", "*.model"]
_UNWANTED = ["original/*", "onnx/*", "metal/*", "runs/*", "consolidated*"]  # other runtimes' copies of the weights


def check_ports(places: Mapping[str, tuple[str, int]]) -> None:
    """`places` has a host and a port for each flag that sets a port."""
    flags: dict[int, str] = {}
    for flag, (host, port) in places.items():
        if not 0 < port < 65536:
            raise ConfigError(f"{flag} must be between 1 and 65535, not {port}")
        if flags.setdefault(port, flag) != flag:
            raise ConfigError(f"{flags[port]} and {flag} are both {port}")
        listen(host, port, flag).close()


def fetch_models(settings: Settings) -> None:
    """Download here, where the progress can be seen, and only what can be served."""
    disable_progress_bars()
    _fetch(settings.model, settings.revision)
    if settings.draft_model:
        _fetch(settings.draft_model, None)


def _fetch(name: str, revision: str | None) -> None:
    try:
        local = os.path.isdir(name)
        config = (
            Path(name, "config.json")
            if local
            else huggingface_hub.hf_hub_download(name, "config.json", revision=revision)
        )
        check_support(name, json.loads(Path(config).read_bytes()))
        if not local:
            _download(name, revision)
    except GatedRepoError:
        raise ConfigError(f"{name!r} is gated: accept its terms on the Hugging Face Hub and set HF_TOKEN") from None
    except (HfHubHTTPError, OSError, ValueError) as error:
        if os.path.isdir(name):
            raise ConfigError(f"the folder {name!r} has no usable config.json: {first_line(error)}") from None
        reason = f"{name!r} is not a folder, and not a model that the Hugging Face Hub lets us download"
        raise ConfigError(f"{reason} ({first_line(error)})") from None


def _download(name: str, revision: str | None) -> None:
    """Silent where everything is in the cache."""
    files: dict[str, Any] = {"revision": revision, "allow_patterns": _WANTED, "ignore_patterns": _UNWANTED}
    try:
        missing = [
            file for file in huggingface_hub.snapshot_download(name, dry_run=True, **files) if file.will_download
        ]
    except DryRunError:
        return  # the Hub cannot be reached, so the cache has to do
    if missing:
        print(f"Downloading {name} ({sum(file.file_size for file in missing) / 1e6:,.0f} MB)", file=sys.stderr)
        enable_progress_bars()
        huggingface_hub.snapshot_download(name, **files)
        disable_progress_bars()
