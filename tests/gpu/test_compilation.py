import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import bulkhead.model

pytestmark = pytest.mark.slow


def test_every_kernel_compiles_for_ampere_and_hopper():
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), "80", "90"]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    compiled = [json.loads(line) for line in run.stdout.splitlines()]

    sources = Path(bulkhead.model.__file__).parent.glob("cuda/kernels/*.py")
    launched = {name for source in sources for name in re.findall(r"^ +(_\w+)\[\(", source.read_text(), re.MULTILINE)}
    for capability in (80, 90):
        assert {entry["kernel"] for entry in compiled if entry["capability"] == capability} == launched
    assert all(entry["bytes"] for entry in compiled)
    # Consumer Ampere and Ada cards run sm_80's code with this much.
    assert max(entry["shared"] for entry in compiled if entry["capability"] == 80) <= 99 << 10
