import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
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
