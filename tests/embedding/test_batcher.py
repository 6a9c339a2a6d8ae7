import queue
import threading
from contextlib import closing

import numpy as np
import pytest

from bulkhead.embedding import batcher
from bulkhead.embedding.batcher import Batcher, EmbeddingJob
from bulkhead.embedding.texts import Texts
from bulkhead.errors import BusyError, InternalError, StoppedError
from bulkhead.fairness.tenant import Tenant
from support import eventually

CRASH, NAN = -1, -2


class Model:
    """A text's embedding is its first token and its length. Its first batch waits for `gate`."""

    def __init__(self, timeout=60):
        self.gate, self.batches = threading.Event(), []
        self.batcher = Batcher(self._embed, 200, timeout)
        self.submit([[0]], "first")
        eventually(lambda: self.batches)

    def _embed(self, texts, prompt_length):
        self.batches.append(texts)
        self.gate.wait()
        if any(CRASH in text for text in texts):
            raise ValueError("injected")
        return np.array([[np.nan if NAN in text else text[0], len(text)] for text in texts])

    def submit(self, texts, key=""):
        outcome = queue.SimpleQueue()
        self.batcher.submit(job := EmbeddingJob(Texts(texts, 0), Tenant(key), list, outcome.put))
        return job, lambda: outcome.get(timeout=20)

    def close(self):
        self.gate.set()
        self.batcher.close()


@pytest.fixture
def model():
    with closing(Model()) as model:
        yield model


def test_texts_are_batched_by_length_and_come_back_in_order(model):
    texts = [[number] * (1 + number * 7 % 40) for number in range(300)]
    _, result = model.submit(texts)
    model.gate.set()
    assert np.array(result()).tolist() == [[text[0], len(text)] for text in texts]
    padded = sum(len(batch) * max(map(len, batch)) for batch in model.batches)
    assert padded < 1.05 * sum(map(len, texts)) and len(model.batches) < 40


@pytest.mark.parametrize(("key", "floods"), [("other", 50), ("", 1)])
def test_a_small_request_does_not_wait_for_large_ones(model, key, floods):
    for _ in range(floods):
        model.submit([[1] * 10] * 500)
    _, result = model.submit([[7] * 10], key)
    model.gate.set()
    result()
    assert [7] * 10 in model.batches[1]


def test_a_bad_request_fails_alone(model):
    results = [model.submit([[1, 1], [token, 1]])[1] for token in (CRASH, 5, NAN)]
    model.gate.set()
    crashed, good, not_finite = (result() for result in results)
    assert isinstance(crashed, InternalError) and "input[1] is NaN" in str(not_finite)
    assert np.array(good).tolist() == [[1, 2], [5, 2]] and len(model.batches[1]) == 6


def test_a_cancelled_request_is_not_computed(model):
    job, cancelled = model.submit([[3]] * 1000)
    _, result = model.submit([[4]])
    model.batcher.cancel(job)
    model.gate.set()
    assert cancelled() is None and result() and model.batches[1:] == [[[4]]]


def test_a_full_queue_makes_room_for_another_tenant(model, monkeypatch):
    monkeypatch.setattr(batcher, "MAX_OPEN_TOKENS", 4100)
    results = [model.submit([[1] * 1000], "greedy")[1] for _ in range(3)]
    with pytest.raises(BusyError):
        model.submit([[1] * 1000], "greedy")
    _, modest = model.submit([[2] * 100], "modest")
    model.gate.set()
    assert [type(result()) for result in (*results, modest)] == [list, list, BusyError, list]


def test_a_hung_model_answers_everyone():
    with closing(Model(timeout=0.25)) as model:
        assert "has hung" in str(model.submit([[1]])[1]())
        with pytest.raises(StoppedError):
            model.submit([[1]])
