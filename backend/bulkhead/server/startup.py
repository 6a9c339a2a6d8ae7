"""What every model of the repository does in `initialize`."""

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import triton_python_backend_utils as pb_utils

from bulkhead.errors import LOAD_ERROR_PREFIX, ConfigError
from bulkhead.settings import Settings, load_settings


def model_settings(args: Mapping[str, str]) -> Settings:
    """From `model.json` in the version's folder, or wherever the config's `settings` parameter points from there."""
    parameters = json.loads(args["model_config"]).get("parameters", {})
    name = parameters.get("settings", {}).get("string_value", "model.json")
    return load_settings(Path(args["model_repository"], args["model_version"], name).resolve())


@contextmanager
def loading() -> Iterator[None]:
    """Sets up logging, and gives Triton a ConfigError as its one line."""
    logger = logging.getLogger("bulkhead")
    if not logger.handlers:
        # To stderr, which the stub shares with Triton: pb_utils.Logger would make the engine's thread wait.
        logger.addHandler(handler := logging.StreamHandler())
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
        logger.setLevel(logging.INFO)
    try:
        yield
    except ConfigError as error:
        logger.error("%s%s", LOAD_ERROR_PREFIX, error)
        raise pb_utils.TritonModelException(f"{LOAD_ERROR_PREFIX}{error}") from None
