"""Reads files where a crash, a hang or a flood of memory ends only that file."""

import json
import queue

from bulkhead.documents.content import Content, DocumentError, Limits, Scan
from bulkhead_render.child import PythonChild
from bulkhead_render.inputs import clean_text

_LARGEST_REUSE = 4 << 20
"""After a larger file, the helper is replaced, which returns its memory."""


class DocumentReader:
    """Safe to use from several threads. It keeps a helper for each that reads at once, and starts none before."""

    def __init__(self) -> None:
        self._idle: queue.SimpleQueue[PythonChild] = queue.SimpleQueue()

    def read(self, data: bytes, suffix: str, limits: Limits) -> Content:
        helper, line = self._helper(), b""
        try:
            helper.socket.settimeout(max(limits.seconds, 0.001))
            helper.socket.sendall(json.dumps([len(data), suffix, limits]).encode() + b"\n")
            helper.socket.sendall(data)
            with helper.socket.makefile("rb") as replies:
                line = replies.readline()
        except TimeoutError:
            raise DocumentError(f"reading it took over {limits.seconds:.0f} s, which is the limit") from None
        except ConnectionError:
            pass
        finally:
            if line.endswith(b"\n") and len(data) + len(line) <= _LARGEST_REUSE:
                self._idle.put(helper)
            else:
                _stop(helper)
        if not line.endswith(b"\n"):
            raise DocumentError("its reader crashed or ran out of memory, so it is probably damaged")
        if "error" in (reply := json.loads(line)):
            raise DocumentError(reply["error"])
        scans = tuple(Scan(*scan) for scan in reply["scans"])
        return Content(clean_text(reply["text"]), tuple(reply["page_starts"]), scans)

    def close(self) -> None:
        while not self._idle.empty():
            _stop(self._idle.get())

    def _helper(self) -> PythonChild:
        try:
            while not (helper := self._idle.get_nowait()).alive:
                _stop(helper)
        except queue.Empty:
            return PythonChild("bulkhead.documents.worker")
        return helper


def _stop(helper: PythonChild) -> None:
    helper.kill()
    helper.process.wait()
