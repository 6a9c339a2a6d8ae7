"""The parent of all helpers. It pays for the imports and the vocabulary once; a fork then shares that memory."""

import gc
import os
import pickle
import pkgutil
import resource
import signal
import socket
import sys
from multiprocessing.connection import Connection

import psutil

from bulkhead.guides.helper.messages import Setup, Shared
from bulkhead.guides.helper.service import HelperService
from bulkhead.system import return_freed_memory


def main(control: socket.socket, compiler_name: str) -> None:
    """The setup and the shared memory arrive on `control`, and then a socket for each helper to fork.

    A helper's first words on its socket are its pid.
    """
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a service manager sends it to all, but open requests still drain
    sys.modules["triton"] = None  # type: ignore[assignment]  # xgrammar would load this GPU compiler: 100 MB, unused
    gc.disable()  # the imports make no garbage, and would be searched for it again and again
    compiler = pkgutil.resolve_name(compiler_name)
    setup_descriptor, shared_descriptor = socket.recv_fds(control, 1, 2)[1]
    with open(setup_descriptor, "rb") as file:
        setup: Setup = pickle.load(file)
    service = HelperService(compiler(setup.vocabulary), setup, Shared(setup, shared_descriptor))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps them
    signal.signal(signal.SIGSEGV, signal.SIG_DFL)  # xgrammar's bindings would spend seconds on a backtrace first
    gc.freeze()  # or each helper's collector would copy every page
    gc.enable()
    return_freed_memory()
    control.send(b"ready")
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection:
            if os.fork() == 0:
                try:
                    control.close()
                    _become_helper(setup.memory_bytes)
                    connection.sendall(os.getpid().to_bytes(4))
                    service.serve(Connection(connection.detach()))
                finally:
                    os._exit(0)


def _become_helper(memory_bytes: int) -> None:
    limit = psutil.Process().memory_info().vms + memory_bytes
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
