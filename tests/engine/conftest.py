import pytest

from support.engines import assert_nothing_left, make_engine


@pytest.fixture(scope="package")
def shared_engine():
    engine = make_engine(dtype="float32", kv_cache_tokens=4096)
    yield engine
    engine.close()


@pytest.fixture
def engine(shared_engine):
    """SmolLM2 in float32 with the default proposers. A test must leave nothing behind in it."""
    yield shared_engine
    assert_nothing_left(shared_engine)
