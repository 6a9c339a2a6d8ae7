import time
from importlib.util import find_spec
from pathlib import Path

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"
SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.03)
    return result


def package_file(package, path):
    """A file of a wheel from tests/data-packages.txt, found without importing it."""
    return Path(find_spec(package).origin).parent / path
