import pytest
from hypothesis import HealthCheck, settings

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def server():
    """One real Triton on the built-in repository, for every test that leaves it in working order."""
    from support.server import running

    with running(trust_request_chat_template=True) as server:
        yield server
