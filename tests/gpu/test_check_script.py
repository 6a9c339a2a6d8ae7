import re
import subprocess
import tomllib

import pytest

from support.pages import ROOT

ON_THE_MACHINE = {"torch", "numpy", "aiohttp", "idna", "jinja2", "pillow", "psutil", "regex", "tqdm"}
"""Those that docs/gpu.md lists, and what they bring."""
FOR_SERVING = {"httptools", "prometheus-client", "redis", "sentence-transformers", "starlette", "tritonclient"}
FOR_SERVING |= {"uvicorn", "uvloop"}


def test_the_gpu_check_carries_each_dependency_of_the_engine():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = {
        re.match(r"[\w-]+", each)[0] for each in project["dependencies"] + project["optional-dependencies"]["engine"]
    }
    carried = re.search(r"packages=\((.*?)\)", (ROOT / "benchmarks" / "gpu_wheels.sh").read_text(), re.DOTALL)[
        1
    ].split()
    assert needed - ON_THE_MACHINE - FOR_SERVING <= set(carried)


@pytest.mark.parametrize("part", ["sped", "start kernels", ""])
def test_the_gpu_check_passes_no_part_that_it_does_not_have(part, tmp_path):
    run = subprocess.run(
        [ROOT / "benchmarks" / "gpu_check.sh", tmp_path, "start", part], capture_output=True, text=True
    )
    assert run.returncode == 2 and f"no part '{part}'" in run.stderr
