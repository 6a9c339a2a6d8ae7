"""Starting a Python helper process, also from a threaded program that embeds Python, as Triton's stub does."""

import sys
from pathlib import Path


def python_command(module: str, *arguments: str) -> list[str]:
    """The command that calls `main(*arguments)` of `module` with the packages that this process sees."""
    # An editable install may be found by an import hook, and not by the path.
    path = [*map(str, sys.path), str(Path(__file__).parents[1])]
    script = f"import sys; sys.path[:] = {path!a}; from {module} import main; main(*sys.argv[1:])"
    return [sys.executable, "-c", script, *arguments]
