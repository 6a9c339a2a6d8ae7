"""Finds a `tritonserver`, by default that of NVIDIA's nvidia-pytriton wheel, and what its Python stub needs."""

import ctypes
import importlib.util
import os
import shutil
import sys
import sysconfig
from pathlib import Path

import numpy as np

import bulkhead
import bulkhead_render
from bulkhead.errors import ConfigError
from bulkhead.launch.repository import write_backend

_VERSION = sysconfig.get_python_version()
_INSTALL = "install the extra: pip install 'triton-bulkhead[local]'"
TRITON_VARIABLE = "BULKHEAD_TRITON"
"""Names another Triton's folder, laid out as /opt/tritonserver is in NGC's images."""
_STUB = "triton_python_backend_stub"


class Installation:
    def __init__(self) -> None:
        if missing := [name for name in ("torch", "xgrammar") if not importlib.util.find_spec(name)]:
            raise ConfigError(f"serving needs {missing[0]}; {_INSTALL}")
        if given := os.environ.get(TRITON_VARIABLE):
            self._root = Path(given).resolve()
            self._stub = self._root / "backends" / "python" / _STUB
        else:
            self._root = _wheels_folder()
            self._stub = self._root / "python_backend_stubs" / _VERSION / _STUB
        self.server = self._root / "bin" / "tritonserver"
        if given and (lacking := [file for file in (self.server, self._stub) if not file.exists()]):
            raise ConfigError(f"{TRITON_VARIABLE} is not a Triton with the Python backend: there is no {lacking[0]}")
        if not self._stub.exists():
            raise ConfigError(f"the local Triton has no stub for Python {_VERSION}")
        self._library_folder = _libpython_folder()

    def link_backends(self, folder: Path) -> None:
        """Triton wants the stub beside the backend. A link keeps the stub's relative library path intact."""
        (python := folder / "python").mkdir(parents=True)
        (python / _STUB).symlink_to(self._stub)
        for file in (self._root / "backends" / "python").glob("*.*"):
            if file.name == "libtriton_python.so":  # for another backend's models, Triton refuses a link
                shutil.copy(file, python)
            else:
                (python / file.name).symlink_to(file)
        write_backend(folder)
        for backend in (self._root / "backends").iterdir():
            if not (folder / backend.name).exists():
                (folder / backend.name).symlink_to(backend)

    def environment(self) -> dict[str, str]:
        """The stub embeds Python, which takes the first `python3` on the PATH for its own."""
        ours = [str(Path(package.__file__ or "").parents[1]) for package in (bulkhead, bulkhead_render)]
        paths = sys.path if sys.flags.safe_path else sys.path[1:]  # without the script's own folder
        in_front = {
            "PATH": [os.path.dirname(sys.executable)],
            "PYTHONPATH": [*filter(None, paths), *ours],
            "LD_LIBRARY_PATH": [self._library_folder],
        }
        joined = {
            name: os.pathsep.join(filter(None, [*first, os.environ.get(name)])) for name, first in in_front.items()
        }
        return os.environ | joined | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}


def _wheels_folder() -> Path:
    if not (spec := importlib.util.find_spec("pytriton")) or not spec.origin:
        raise ConfigError(f"serving needs a Triton; {_INSTALL}, or name one with {TRITON_VARIABLE}")
    if not np.__version__.startswith("1."):
        raise ConfigError(f"the local Triton crashes under NumPy {np.__version__}; {_INSTALL}")
    return Path(spec.origin).parent / "tritonserver"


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
