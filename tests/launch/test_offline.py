"""A model that is in the cache, or in the repository, never touches the Hub."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from bulkhead.cli import main
from bulkhead_render.hub import model_folder
from support import SMOL
from support.commands import chat, started

pytestmark = pytest.mark.slow


@pytest.fixture
def silent_hub(monkeypatch):
    """It takes connections and never answers. None may have come by the end."""
    model_folder(SMOL, weights=True)
    with socket.create_server(("127.0.0.1", 0)) as hub:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.getsockname()[1]}")
        yield
        hub.setblocking(False)
        with pytest.raises(BlockingIOError):
            hub.accept()


def test_a_cached_model_is_served_from_any_working_directory(silent_hub, tmp_path, monkeypatch):
    for library in ("socket", "torch", "xgrammar"):
        (tmp_path / f"{library}.py").write_text("raise SystemExit(1)")
    monkeypatch.chdir(tmp_path)
    with started("serve") as serve:
        assert serve.wait_until_ready().chat(chat())[0] == 200


@pytest.mark.parametrize("missing", [None, "model.safetensors", "generation_config.json"])
def test_a_cache_that_transformers_filled_counts_only_if_it_is_whole(missing, silent_hub, tmp_path):
    """Such a cache has no list of the model's files."""
    snapshot = Path(model_folder(SMOL))
    copy = tmp_path / snapshot.parents[1].name
    shutil.copytree(snapshot.parents[1] / "refs", copy / "refs")
    skipped = shutil.ignore_patterns(missing or "")
    shutil.copytree(snapshot, copy / "snapshots" / snapshot.name, copy_function=os.symlink, ignore=skipped)
    script = f"from bulkhead_render.hub import cached_folder; print(bool(cached_folder({SMOL!r}, None, True)))"
    found = subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"HF_HUB_CACHE": str(tmp_path)})
    assert found.strip() == str(missing is None).encode()


def test_a_repository_can_hold_the_weights(tmp_path):
    assert main(["init", str(tmp_path), "--model", SMOL, "--weights"]) == 0
    settings = json.loads((tmp_path / "llm/1/model.json").read_text())
    assert settings["model"] == "weights" and SMOL in settings["served_model_name"]
    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        copy, original = tmp_path / "llm/1/weights" / name, Path(model_folder(SMOL), name)
        assert not copy.is_symlink() and copy.stat().st_size == original.stat().st_size
