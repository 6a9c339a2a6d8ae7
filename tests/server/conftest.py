import pytest

from support import eventually


@pytest.fixture(autouse=True)
def nothing_is_left(server):
    """No block, matcher or sender outlives a test."""
    yield
    eventually(server.is_idle)
