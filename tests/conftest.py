import json
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from bulkhead.system import tune_collector

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")

_SERIAL = ("test_faults.py", "test_two_workers.py")
"""Beside the tests of the shared server. Their low-priority helpers and health probes need an idle core."""
_LONGEST_FIRST = ("launch", "docs", "gpu", "model", "images", "engine", "packaging", "batch")
"""Processes take files in this order, so that none is left with a long one at the end."""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"server", "shared_engine"} & set(item.fixturenames):
            item.add_marker("slow")
        if "server" in item.fixturenames or item.path.name in _SERIAL:
            item.add_marker("serial")
    ranks = {folder: rank for rank, folder in enumerate(_LONGEST_FIRST)}
    items.sort(key=lambda item: ranks.get(item.path.parent.name, len(ranks)))


def pytest_collection_finish():
    tune_collector()


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """One real Triton, for every test that leaves it in working order: the built-in models and the example's."""
    from support.server import REPOSITORY, running

    repository = shutil.copytree(REPOSITORY, tmp_path_factory.mktemp("triton") / "models")
    shutil.copytree(Path(__file__).parents[1] / "client_examples" / "postprocess", repository, dirs_exist_ok=True)
    mode = json.loads(os.environ.get("BULKHEAD_TEST_SETTINGS", "{}"))  # from benchmarks/modes.py
    with running(repository, trust_request_chat_template=True, **mode) as server:
        yield server
