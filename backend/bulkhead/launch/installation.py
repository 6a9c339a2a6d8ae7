"""Finds the `tritonserver` in NVIDIA's nvidia-pytriton wheel, and what its Python stub needs."""

import ctypes
import importlib.util
import os
import sys
import sysconfig
from pathlib import Path

import numpy as np

import bulkhead
import bulkhead_render
from bulkhead.errors import ConfigError

_VERSION = sysconfig.get_python_version()
_INSTALL = "install the extra: pip install 'triton-bulkhead[local]'"


class Installation:
    def __init__(self) -> None:
        specs = {name: importlib.util.find_spec(name) for name in ("pytriton", "torch", "xgrammar")}
        if missing := [name for name, spec in specs.items() if not spec]:
            raise ConfigError(f"serving needs {missing[0]}; {_INSTALL}")
        if not np.__version__.startswith("1."):
            raise ConfigError(f"the local Triton crashes under NumPy {np.__version__}; {_INSTALL}")
        self._root = Path(getattr(specs["pytriton"], "origin", "")).parent / "tritonserver"
        self._stub = self._root / "python_backend_stubs" / _VERSION / "triton_python_backend_stub"
        if not self._stub.exists():
            raise ConfigError(f"the local Triton has no stub for Python {_VERSION}")
        self._library_folder = _libpython_folder()
        self.server = self._root / "bin" / "tritonserver"

    def link_backends(self, folder: Path) -> None:
        """Triton wants the stub beside the backend. Links keep each binary's relative library path intact."""
        (python := folder / "python").mkdir(parents=True)
        for file in (*(self._root / "backends" / "python").glob("*.*"), self._stub):
            (python / file.name).symlink_to(file)

    def environment(self) -> dict[str, str]:
        """The stub embeds Python, which takes the first `python3` on the PATH for its own."""
        ours = [str(Path(package.__file__ or "").parents[1]) for package in (bulkhead, bulkhead_render)]
        in_front = {
            "PATH": [os.path.dirname(sys.executable)],
            "PYTHONPATH": [*(entry for entry in sys.path[1:] if entry), *ours],
            "LD_LIBRARY_PATH": [self._library_folder],
        }
        joined = {
            name: os.pathsep.join(filter(None, [*paths, os.environ.get(name)])) for name, paths in in_front.items()
        }
        return os.environ | joined | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}


def _libpython_folder() -> str:
    """Empty where the loader finds it unaided."""
    name = f"libpython{_VERSION}.so.1.0"
    for folder in (sysconfig.get_config_var("LIBDIR"), os.path.join(sys.base_prefix, "lib")):
        if folder and Path(folder, name).exists():
            return str(folder)
    try:
        ctypes.CDLL(name)
    except OSError:
        raise ConfigError(
            f"Triton needs {name}, which this Python lacks: install libpython{_VERSION}, or use a Python built "
            "with --enable-shared"
        ) from None
    return ""
