import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

pytestmark = pytest.mark.slow


def test_the_device_tests_pass_under_the_interpreter(tmp_path):
    folder, report = Path(__file__).with_name("on_device"), tmp_path / "report.xml"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"--junitxml={report}", folder]
    run = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    cases = list(ElementTree.parse(report).iter("testcase"))
    ran = [case.get("classname").rpartition(".")[2] for case in cases if case.find("skipped") is None]
    assert set(ran) == {file.stem for file in folder.glob("test_*.py")}
    assert len(ran) > 0.7 * len(cases)
