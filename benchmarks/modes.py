"""Each way of sharing a model or drafting for it, on the real Triton. The exit status is 1 if any fails.

A tiny dense model and a tiny mixture must give transformers' tokens in float32. Then SmolLM2 must pass the isolation
tests in the same mode, with random heads.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import transformers
from servers import MODEL

from bulkhead_render.hub import model_folder

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.heads import add_mtp_layer, save_eagle_head
from support.modes import checked

ISOLATION_TESTS = Path(__file__).parents[1] / "tests" / "server" / "test_isolation.py"
MODES: dict[str, tuple[str | None, dict[str, int]]] = {
    "stages": (None, {"pipeline_parallel_size": 2}),
    "stages-of-ranks": (None, {"pipeline_parallel_size": 2, "tensor_parallel_size": 2}),
    "eagle3": ("eagle3", {}),
    "mtp": ("mtp", {}),
}


def real_settings(folder: Path, head: str | None, sizes: dict[str, int]) -> dict[str, Any]:
    if head == "eagle3":
        return {"draft_model": save_eagle_head(transformers.AutoConfig.from_pretrained(MODEL), folder / "head")}
    if head == "mtp":
        add_mtp_layer(shutil.copytree(model_folder(MODEL, weights=True), folder / "model"))
        return {"model": str(folder / "model"), "draft_method": "mtp"}
    return sizes | ({"tensor_parallel_size": 3} if "tensor_parallel_size" in sizes else {})  # it has 3 key-value heads


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    failed = False
    for mode in parser.parse_args().modes:
        head, sizes = MODES[mode]
        for family in ("llama", "glm4_moe"):
            with tempfile.TemporaryDirectory() as folder, checked(family, Path(folder), head, **sizes):
                print(f"{mode}: {family} gives transformers' tokens", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            environment = os.environ | {"BULKHEAD_TEST_SETTINGS": json.dumps(real_settings(Path(folder), head, sizes))}
            command = [sys.executable, "-m", "pytest", "--quiet", ISOLATION_TESTS]
            status = subprocess.run(command, env=environment).returncode
        print(f"{mode}: the isolation tests {'FAIL' if status else 'pass'}", flush=True)
        failed |= bool(status)
    sys.exit(failed)


if __name__ == "__main__":
    main()
