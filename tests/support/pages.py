"""Follows a page of the manual as a reader would, in a folder of its own and on free ports.

| A fenced block                       | What happens                                             |
| After `<!-- not run: REASON -->`     | Nothing                                                  |
| That starts with `# FILE.NAME`       | It is saved as that file                                 |
| That is one `bulkhead serve` command | That server runs from then on                            |
| Of `sh` or `python`                  | It is run, and must succeed                              |
| Of `text`                            | Each line must be in the output of the block before it   |
"""

import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from support.commands import started

ROOT = Path(__file__).parents[2]
_BLOCK = re.compile(r"^(<!-- not run: .*? -->\n)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_FILE = re.compile(r"# ([\w/]+\.\w+)\n")
_USUAL_PORTS = (9000, 8000, 8001, 8002)


class Block(NamedTuple):
    language: str
    text: str


def blocks_of(page):
    return [Block(language, text) for skipped, language, text in _BLOCK.findall(page.read_text()) if not skipped]


def row_names(page, heading=""):
    """The code in the first cell of each row, from `heading` on."""
    text = (ROOT / "docs" / page).read_text()
    cells = re.findall(r"^\| (.*?) \|", text[text.index(heading) :], re.MULTILINE)
    return {name for cell in cells for name in re.findall("`(.*?)`", cell)}


class Reader:
    """Pages that start the same server one after the other share it."""

    def __init__(self):
        self._stack = ExitStack()
        self._flags = None
        self._ports = {}

    def close(self):
        self._stack.close()

    def follow(self, blocks, folder):
        """Returns all that they printed."""
        outputs = []
        for language, text in blocks:
            text = re.sub(r"localhost:(\d+)", lambda match: f"localhost:{self._ports[int(match[1])]}", text)
            if name := _FILE.match(text):
                (folder / name[1]).write_text(text)
            elif text.startswith("bulkhead serve"):
                self._serve(shlex.split(text)[2:], folder)
            elif language == "text":
                assert all(line in outputs[-1] for line in text.splitlines()), f"expected {text!r} in {outputs[-1]!r}"
            else:
                outputs.append(self._run(language, text, ROOT if text.startswith("make ") else folder))
        return "".join(outputs)

    def _serve(self, flags, folder):
        if flags != self._flags:
            self.close()
            self._flags = None
            server = self._stack.enter_context(started("serve", *flags, model=None, folder=folder)).wait_until_ready()
            self._flags, self._ports = flags, dict(zip(_USUAL_PORTS, server.ports, strict=True))

    def _run(self, language, text, folder):
        command = {"sh": ["bash", "-eo", "pipefail", "-c"], "python": [sys.executable, "-c"]}[language]
        environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        run = subprocess.run(
            [*command, text], cwd=folder, env=environment, capture_output=True, text=True, timeout=3600
        )
        assert run.returncode == 0, text + run.stdout + run.stderr
        return run.stdout
