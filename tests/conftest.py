import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")

_PARALLEL = ("docs", "fairness", "gpu", "guides", "images", "launch", "model", "packaging", "render")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"server", "shared_engine"} & set(item.fixturenames):
            item.add_marker("slow")
        if item.path.parent.name not in _PARALLEL or "serving" in item.path.name or "server" in item.fixturenames:
            item.add_marker("serial")


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """One real Triton, for every test that leaves it in working order: the built-in models and the example's."""
    from support.server import REPOSITORY, running

    repository = shutil.copytree(REPOSITORY, tmp_path_factory.mktemp("triton") / "models")
    shutil.copytree(Path(__file__).parents[1] / "client_examples" / "postprocess", repository, dirs_exist_ok=True)
    with running(repository, trust_request_chat_template=True) as server:
        yield server
