import time

import pytest


@pytest.fixture
def eventually():
    """Waits until a condition holds, and fails if it never does."""

    def wait(condition, seconds=20):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, "the condition never held"
            time.sleep(0.03)

    return wait
