"""Every way of installing resolves from PyPI alone. uv reads neither pip's configuration nor its local wheels."""

import re
import subprocess
import sys

import pytest

from support.pages import ROOT

pytestmark = pytest.mark.slow

PINNED = ("--constraint", "constraints.txt")


def resolved(python, *arguments):
    command = [sys.executable, "-m", "uv", "pip", "compile", "--quiet", "--no-config", "--no-annotate", "--no-header"]
    command += ["--python-version", python, "--python-platform", "x86_64-manylinux_2_35"]
    result = subprocess.run([*command, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return set(result.stdout.split())


def extras_in(*files):
    lines = (line for file in files for line in file.read_text().splitlines() if "pip install" in line)
    return {extra for line in lines for names in re.findall(r"\[([a-z,]+)\]", line) for extra in names.split(",")}


@pytest.mark.parametrize("python", ["3.11", "3.12"])
def test_each_extra_that_a_command_names_resolves_to_the_pins(python):
    extras = extras_in(ROOT / "Makefile", ROOT / "Dockerfile", *ROOT.glob("docs/**/*.md"))
    assert extras >= {"test", "engine", "local"}
    packages = resolved(python, "pyproject.toml", *PINNED, *(f"--extra={extra}" for extra in extras))
    unpinned = packages - set((ROOT / "constraints.txt").read_text().split())
    assert [name for name in unpinned if not name.startswith(("cuda-", "nvidia-"))] == []
    assert resolved(python, "--no-deps", "tests/data-packages.txt")


@pytest.mark.parametrize("python", ["3.11", "3.12"])
def test_without_the_pins_the_local_server_resolves_and_the_gateway_needs_no_torch(python):
    assert any(name.startswith("torch==") for name in resolved(python, "pyproject.toml", "--extra=local"))
    assert not any(name.startswith("torch==") for name in resolved(python, "pyproject.toml"))


@pytest.mark.parametrize(("listing", "takes_cpu_build"), [("GPU 0: NVIDIA H100", False), ("No devices found.", True)])
def test_only_a_machine_with_a_gpu_downloads_cuda(listing, takes_cpu_build, tmp_path, monkeypatch):
    (program := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho {listing}\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:/usr/bin:/bin")
    monkeypatch.delenv("MAKEFLAGS", raising=False)
    monkeypatch.delenv("TORCH", raising=False)
    commands = subprocess.check_output(["make", "--dry-run", "--always-make", "install"], cwd=ROOT, text=True)
    assert ("+cpu" in commands) == takes_cpu_build
