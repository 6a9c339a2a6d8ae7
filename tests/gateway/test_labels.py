"""The arithmetic of `/v1/classify`, and its requests. tests/launch/test_several_models.py has it with real models."""

import asyncio
from types import SimpleNamespace

import numpy as np
import pytest

from bulkhead.errors import RequestError
from bulkhead.gateway.labels.by_embedding import EmbeddingClassifier
from bulkhead.gateway.labels.cache import ClassifierCache
from bulkhead.gateway.labels.calibration import fit_weights, probabilities
from bulkhead.gateway.labels.nearest import WordIndex
from bulkhead.gateway.labels.task import Task, words_of


def test_the_weights_that_made_the_labels_are_found():
    rng, true = np.random.default_rng(0), np.array([3.0, -1.0])
    features = rng.normal(size=(3000, 6, 2))
    labels = [rng.choice(6, p=row) for row in probabilities(features, true)]
    np.testing.assert_allclose(fit_weights(features, labels, np.array([20.0, 20.0]), 20), true, atol=0.2)


@pytest.mark.parametrize("noise", [0.3, 0.6])
def test_confidence_is_the_share_that_is_right_whatever_the_noise(noise):
    rng = np.random.default_rng(1)
    centres = rng.normal(size=(10, 32)) / 32**0.5

    def vectors(labels):
        points = centres[labels] + noise * rng.normal(size=(len(labels), 32))
        return points / np.linalg.norm(points, axis=1, keepdims=True)

    known, new = np.arange(200) % 10, np.arange(2000) % 10
    examples = [{"text": str(number), "label": int(label)} for number, label in enumerate(known)]
    task = Task.parse({"labels": list(range(10)), "examples": examples + examples})
    classifier = EmbeddingClassifier(task, vectors(np.r_[:10, known]))
    scores = probabilities(classifier._features(vectors(new)), classifier._weights)
    assert classifier.is_calibrated and abs(scores.max(1).mean() - (scores.argmax(1) == new).mean()) < 0.06


def test_the_nearest_texts_share_rare_words():
    index = WordIndex(["how do I do the thing", "the transfers failed", "how do I get a card", "我的卡丢了"])
    assert [index.nearest(text, 1) for text in ("How do I fix a failing TRANSFER?", "cards", "我的卡丢了吗")] == [
        [1],
        [2],
        [3],
    ]


def test_a_labels_words():
    assert {words_of(name) for name in ("card_arrival", "CARD_ARRIVAL", "CardArrival", " card  arrival")} == {
        "card arrival"
    }


def test_a_label_may_be_a_number_or_its_text():
    task = Task.parse({"labels": [1, "2"], "examples": [{"text": "a", "label": "1"}, {"text": "b", "label": 2}]})
    assert task.labels == [1, "2"] and [example.label for example in task.examples] == [0, 1]


def test_a_label_is_the_same_as_a_file_may_spell_it():
    examples = [{"text": str(label), "label": label} for label in (1.0, "cafe\u0301", "\ufeffcaf\xe9\r")]
    assert [each.label for each in Task.parse({"labels": [1, "caf\xe9"], "examples": examples}).examples] == [0, 1, 1]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"labels": "a, b"}, "labels must be a list"),
        ({"labels": ["a"]}, "at least two"),
        ({"labels": ["a", "a "]}, "twice"),
        ({"labels": ["a", ""]}, "a label must be"),
        ({"labels": ["a", ["b"]]}, "a label must be"),
        ({"labels": list(range(1001))}, "limit is 1000"),
        ({"labels": {"a": "", "b": 1}}, r"labels\['b'\] must be a string"),
        ({"labels": ["a", "b"], "examples": [{"text": "x", "label": "c"}]}, r"examples\[0\].label is 'c'"),
        ({"labels": ["a", "b"], "examples": [{"input": "x", "label": "a"}]}, r"examples\[0\].text"),
    ],
)
def test_refusals(fields, cause):
    with pytest.raises(RequestError, match=cause):
        Task.parse(fields)


def test_a_task_is_fitted_once_though_its_first_client_leaves():
    async def main():
        cache, fits = ClassifierCache(), []

        async def fit():
            fits.append(fitted := SimpleNamespace(size=1))
            await asyncio.sleep(0.01)
            return fitted

        leaving, *others = (asyncio.create_task(cache.get("task", fit)) for _ in range(4))
        await asyncio.sleep(0)
        leaving.cancel()
        assert all(each is fits[1] for each in await asyncio.gather(*others)) and len(fits) == 2

    asyncio.run(main())
