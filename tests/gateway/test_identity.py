"""Which workers a gateway takes, and what changes a system fingerprint."""

import json
import shutil
from pathlib import Path

import pytest

from bulkhead.config.settings import Settings
from bulkhead.protocol.identity import ModelIdentity, system_fingerprint
from bulkhead_render.hub import model_folder
from support import SMOL
from support.commands import chat, started
from support.engines import smol_renderer

pytestmark = pytest.mark.slow

LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"


def test_a_worker_that_runs_another_model_with_the_same_tokenizer_gets_no_request(server):
    with started("gateway", f"--worker={server.grpc_address}", model=LARGER) as gateway:
        assert gateway.wait_until_ready().chat(chat())[0] == 503
        assert f"it runs '{SMOL}', not '{LARGER}'" in gateway.call("/health")[1]["workers"][0]["reason"]


def mismatch(ours, theirs, aliases=()):
    gateway, worker = (ModelIdentity.of(Settings(model=name), smol_renderer()) for name in (ours, theirs))
    return gateway.mismatch(json.loads(json.dumps({"model": theirs, "served_model_name": aliases, "identity": worker})))


def test_a_folder_is_known_by_its_shape(tmp_path):
    assert mismatch(SMOL, model_folder(SMOL)) is None and mismatch(model_folder(SMOL), SMOL) is None
    assert mismatch(str(tmp_path), SMOL) is None  # a tokenizer without its config
    assert "layers" in mismatch(SMOL, model_folder(LARGER)) and "layers" in mismatch(SMOL, LARGER, [SMOL])


def test_the_system_fingerprint_follows_the_weights_and_the_settings_that_change_answers(tmp_path):
    def fingerprint(model=SMOL, **settings):
        return system_fingerprint(Settings(model=str(model), **settings), smol_renderer())

    copy = shutil.copytree(model_folder(SMOL, weights=True), tmp_path / "copy")
    assert fingerprint() == fingerprint(copy) == fingerprint(max_num_seqs=3) != fingerprint(quantization="int8")
    with Path(copy, "model.safetensors").open("r+b") as weights:
        weights.seek(100 << 20)
        weights.write(bytes(2 << 20))
    assert fingerprint(copy) != fingerprint()
