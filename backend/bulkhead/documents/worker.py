"""The process in which files are read. A job is a line of JSON and then the file, and its reply is a line of JSON."""

import json
import os
import resource
import socket
import warnings
from typing import Any

from bulkhead.documents.content import INSTALL_ADVICE, DocumentError, Limits
from bulkhead.documents.readers import read_content

MEMORY_LIMIT = 2 << 30
_NICENESS = 5


def main(parent: socket.socket) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT, MEMORY_LIMIT))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.nice(_NICENESS)
    warnings.simplefilter("ignore")
    jobs = parent.makefile("rb")
    while line := jobs.readline():
        size, suffix, limits = json.loads(line)
        parent.sendall(json.dumps(_read(jobs.read(size), suffix, Limits(*limits))).encode() + b"\n")


def _read(data: bytes, suffix: str, limits: Limits) -> dict[str, Any]:
    try:
        return vars(read_content(data, suffix, limits))
    except DocumentError as error:
        return {"error": str(error)}
    except ModuleNotFoundError as error:
        return {"error": f"its reader needs {error.name}: {INSTALL_ADVICE}"}
    except MemoryError:
        return {"error": f"it needs over {MEMORY_LIMIT >> 30} GiB of memory, which is the limit"}
    except Exception as error:  # each library has its own
        cause = next(iter(str(error).partition(" <_io")[0].splitlines()), type(error).__name__)
        return {"error": f"it is damaged, or is not a {suffix} file ({cause[:200]})"}
