"""What every model of the repository does in `initialize`."""

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import triton_python_backend_utils as pb_utils

from bulkhead.errors import LOAD_ERROR_PREFIX, ConfigError
from bulkhead.server.region import secure_region
from bulkhead.system import exit_with_parent


def config_parameters(args: Mapping[str, str]) -> dict[str, str]:
    parameters = json.loads(args["model_config"]).get("parameters", {})
    return {key: value["string_value"] for key, value in parameters.items()}


def settings_file(args: Mapping[str, str]) -> Path:
    """`model.json` in the version's folder, or wherever the config's `settings` parameter points from there."""
    name = config_parameters(args).get("settings", "model.json")
    return Path(args["model_repository"], args["model_version"], name).resolve()


@contextmanager
def loading() -> Iterator[None]:
    """Sets up the stub's process and its log, and gives Triton a ConfigError as its one line."""
    secure_region()
    exit_with_parent()  # a stub whose server was killed in mid-request would go on generating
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
