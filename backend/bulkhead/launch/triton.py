"""One run of the local Triton server."""

import contextlib
import json
import re
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from http.client import HTTPException
from pathlib import Path
from typing import Any

import psutil

from bulkhead.config.settings import MODEL_OVERRIDES_VARIABLE, OVERRIDES_VARIABLE, STOP_FILE_VARIABLE, with_environment
from bulkhead.errors import LOAD_ERROR_PREFIX, LOAD_PROGRESS_PREFIX, RANKS_PREFIX, ConfigError
from bulkhead.launch.endpoints import Endpoints, PrivateSockets
from bulkhead.launch.installation import Installation
from bulkhead.launch.repository import REPOSITORY, copy_folder, needs_auto_complete, use_one_instance
from bulkhead.launch.run_folder import RunFolder, remove_leftovers
from bulkhead_render.child import Child

DRAIN_SECONDS = 30
_EXIT_SECONDS = 10
_IDLE_SECONDS = 3
_IDLE_CPU_SECONDS = 0.1
# Triton's complaints about a missing GPU and Unix sockets, and a leak report that the kernel compiler prints at exit.
_NOISE = re.compile(
    r"CUDA driver|CudaDriverHelper|NVML|DCGM|pinned system memory|nanobind|^ - (leaked|\.\.\.)|^Signal \(15\)"
    r"|NODELAY NOT SUPPORTED"
)


class Triton:
    def __init__(
        self,
        repository: Path,
        endpoints: Endpoints | PrivateSockets,
        overrides: Mapping[str, Any],
        flags: Sequence[str] = (),
        by_engine: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        """`overrides` are settings, and `flags` are tritonserver's own.

        `by_engine` has each one's further settings, where there are several. They can then be reloaded one by one.
        """
        installation = Installation()
        self._endpoints = endpoints
        remove_leftovers()
        self._folder = RunFolder()
        self._family: set[psutil.Process] = set()
        self._stubs: dict[psutil.Process, str] = {}
        """With the names of their models."""
        self._early_lines: list[str] | None = []
        installation.link_backends(self._folder.path)
        settings = with_environment(overrides)
        sizes = {str(settings.get(f"{kind}_parallel_size") or 1) for kind in ("tensor", "pipeline")}
        if repository == REPOSITORY and sizes != {"1"}:
            copy_folder(REPOSITORY, repository := self._folder.path / "models")
            use_one_instance(repository / "llm")
        listening, variables = endpoints.prepare()
        options = [
            f"--model-repository={repository}",
            f"--backend-directory={self._folder.path}",
            f"--backend-config=python,shm-region-prefix-name={self._folder.path.name}",
            *listening,
            f"--exit-timeout-secs={DRAIN_SECONDS + 2 * _EXIT_SECONDS}",
            "--log-info=false",
        ]
        if not needs_auto_complete(repository):
            options.append("--disable-auto-complete-config")  # it would start every stub twice
        environment = installation.environment() | variables
        if by_engine:
            options += ["--model-control-mode=explicit", "--load-model=*"]
            environment[MODEL_OVERRIDES_VARIABLE] = json.dumps(by_engine)
            environment.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # idle threads would take the other models' cores
        environment[OVERRIDES_VARIABLE] = json.dumps(settings)
        environment[STOP_FILE_VARIABLE] = str(self._folder.path / "stop")
        self._child = Child(
            [installation.server, *options, *flags],
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        self.process = self._child.process
        self._relay = threading.Thread(target=self._relay_log, name="triton-log", daemon=True)
        self._relay.start()

    def is_ready(self) -> bool:
        """For use while it starts. Raises ConfigError once it is clear that it never will be."""
        self._note_family()
        if self.process.poll() is not None:
            self._relay.join(timeout=1)
            lines = self._early_lines or []
            if reasons := [line.partition(LOAD_ERROR_PREFIX)[2] for line in lines if LOAD_ERROR_PREFIX in line]:
                raise ConfigError(reasons[0].strip())
            if any(line.startswith("Usage: tritonserver") for line in lines):  # hundreds of lines follow
                raise ConfigError(f"Triton refuses its flags: {lines[0].split(': ', 1)[-1].strip()}")
            sys.stderr.writelines(lines)
            raise ConfigError(f"Triton exited with status {self.process.returncode}; its log is above")
        with contextlib.closing(self._endpoints.http_connection()) as server:
            try:
                server.request("GET", "/v2/health/ready")
                if server.getresponse().status != 200:
                    return False
            except (OSError, HTTPException):
                return False
        self._note_stubs()
        lines, self._early_lines = self._early_lines or [], None
        sys.stderr.writelines(lines)
        return True

    def wait_until_ready(self) -> None:
        while not self.is_ready():
            time.sleep(0.1)

    def dead_models(self) -> set[str]:
        """For use once it is ready: those that have lost a process."""
        return {model for stub, model in list(self._stubs.items()) if not _is_alive(stub)}

    def reload(self, model: str) -> None:
        """Blocks until it has new processes, while the other models go on. Raises ConfigError."""
        assert isinstance(self._endpoints, PrivateSockets)
        old = [stub for stub, owner in list(self._stubs.items()) if owner == model]
        for stub in old:  # one whose engine hangs would not unload
            with contextlib.suppress(psutil.Error):
                for member in (*stub.children(recursive=True), stub):
                    member.kill()
        for action in ("unload", "load"):
            self._endpoints.control(model, action)
        for stub in old:
            del self._stubs[stub]
        self._note_stubs()

    def stop(self, drain: bool = True) -> None:
        """Leaves no process and no shared memory behind."""
        self._note_family()
        try:
            if drain and self._early_lines is None:
                self.process.terminate()
                self._wait_while_working(DRAIN_SECONDS)
                (self._folder.path / "stop").touch()  # what is still open gets its error, and not a broken connection
                self._wait_while_working(_EXIT_SECONDS)
        finally:
            self._note_family()
            self._child.kill()
            self.process.wait()
            for member in self._family:
                with contextlib.suppress(psutil.Error):
                    member.kill()
            self._folder.close()

    def _wait_while_working(self, seconds: float) -> None:
        """Triton 2.51 can leak a cancelled request, and then waits out its whole exit timeout with nothing to do.

        It answers no probe by now, but a model with open requests uses the processor, also when it runs on a GPU.
        """
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            before = self._cpu_seconds()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(_IDLE_SECONDS)
                return
            if abs(self._cpu_seconds() - before) < _IDLE_CPU_SECONDS:  # it falls when a process ends
                return

    def _cpu_seconds(self) -> float:
        self._note_family()
        seconds = 0.0
        for member in self._family:
            with contextlib.suppress(psutil.Error):
                seconds += sum(member.cpu_times()[:2])
        return seconds

    def _note_stubs(self) -> None:
        with contextlib.suppress(psutil.Error):
            for stub in psutil.Process(self.process.pid).children():
                with contextlib.suppress(psutil.Error, IndexError):  # a stub's first argument is MODEL/VERSION/model.py
                    self._stubs[stub] = Path(stub.cmdline()[1]).parts[-3]
        self._folder.unlink_regions()  # our own models have done so, but the repository may have others

    def _note_family(self) -> None:
        """Once Triton is dead, its orphans can no longer be found through it."""
        if self.process.poll() is None:
            with contextlib.suppress(psutil.Error):
                self._family.update(psutil.Process(self.process.pid).children(recursive=True))

    def _relay_log(self) -> None:
        """Until it is ready, keep the log back: a failure that we can name needs only its one line."""
        for line in self.process.stdout or ():
            if _NOISE.search(line):
                continue
            if (early := self._early_lines) is None:
                sys.stderr.write(line)
            elif prefix := next((each for each in (LOAD_PROGRESS_PREFIX, RANKS_PREFIX) if each in line), None):
                print(line[line.index(prefix) :], end="", flush=True)
            else:
                early.append(line)


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
