"""Classifying with an embedding model. A label's own words count as one more of its examples."""

import base64
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from bulkhead.errors import RequestError
from bulkhead.gateway.labels.calibration import FEWEST_EXAMPLES, Features, evenly, fit_weights, probabilities
from bulkhead.gateway.labels.classifier import Call
from bulkhead.gateway.labels.task import Task, Text, words_of
from bulkhead.gateway.routing.dispatch import only
from bulkhead.protocol.json_text import encoded
from bulkhead_render.inputs import shown

_USUAL_WEIGHTS = np.array([10.0, 10.0, 0.0])
"""Of the cosines to a label's centroid, to its nearest example and to its words.

They add up to the scale at which most models are trained.
"""
_SPREAD = 20.0
_MOST_CALIBRATED = 1024
_TEXTS_PER_CALL = 512


class EmbeddingClassifier:
    def __init__(self, task: Task, vectors: np.ndarray) -> None:
        """`vectors` are those of the labels' words, and then those of the examples."""
        count = len(task.labels)
        owners = np.array([*range(count), *(example.label for example in task.examples)])
        order = owners.argsort(kind="stable")
        self._options = task.embedding_options
        self._vectors, self._owners = vectors[order], owners[order]
        self._starts = self._owners.searchsorted(np.arange(count))
        """Each label's rows begin here, with that of its words."""
        self._sums = np.add.reduceat(self._vectors, self._starts)
        self.size = self._vectors.nbytes + self._sums.nbytes + 1024

        # Each example is classified by the others. One that is alone with its label would say nothing of new texts.
        counts = Counter(example.label for example in task.examples)
        rows = [row for row in np.flatnonzero(order >= count).tolist() if counts[self._owners[row]] > 1]
        self.is_calibrated = len(rows) >= FEWEST_EXAMPLES
        self.warnings = _warnings(task, counts, _unit(self._sums))
        self._weights = _USUAL_WEIGHTS
        if self.is_calibrated:
            rows = evenly(rows, _MOST_CALIBRATED)
            features = self._features(self._vectors[rows], left_out=rows)
            self._weights = fit_weights(features, self._owners[rows].tolist(), _USUAL_WEIGHTS, _SPREAD)

    @classmethod
    async def fit(cls, call: Call, task: Task) -> "EmbeddingClassifier":
        words = task.descriptions
        if not task.has_codes:
            words = [": ".join(filter(None, pair)) for pair in zip(map(words_of, task.names), words, strict=True)]
        labels = [Text(text, f"labels[{shown(name)}]") for name, text in zip(task.names, words, strict=True)]
        vectors = await _embed(call, [*labels, *(example.text for example in task.examples)], task.embedding_options)
        return await call.in_thread(lambda: cls(task, vectors))

    async def classify(self, call: Call, texts: Sequence[Text]) -> np.ndarray:
        vectors = await _embed(call, texts, self._options)
        return await call.in_thread(lambda: probabilities(self._features(vectors), self._weights))

    def _features(self, vectors: np.ndarray, left_out: Sequence[int] = ()) -> Features:
        """`left_out` has, for each of `vectors`, the row that it is itself."""
        cosines, to_centroids = vectors @ self._vectors.T, vectors @ _unit(self._sums).T
        if left_out:
            each, owners = np.arange(len(vectors)), self._owners[left_out]
            cosines[each, left_out] = -1
            to_centroids[each, owners] = (vectors * _unit(self._sums[owners] - vectors)).sum(1)
        nearest = np.maximum.reduceat(cosines, self._starts, axis=1)
        return np.stack([to_centroids, nearest, cosines[:, self._starts]], axis=2).astype(np.float64)


def _warnings(task: Task, counts: Counter[int], centroids: np.ndarray) -> list[str]:
    warnings = []
    if task.instructions:
        warnings.append("instructions were not used, since an embedding model reads none; describe each label instead")
    if task.examples and (few := [label for number, label in enumerate(task.labels) if counts[number] < 2]):
        warnings.append(f"these labels have under two examples, so their probabilities may be too low: {shown(few)}")
    if len(alike := np.argwhere(np.triu(centroids @ centroids.T, 1) > 0.9999)):
        pair = [task.labels[number] for number in alike[0]]
        warnings.append(f"this model cannot tell {shown(pair)} apart; give them descriptions or examples")
    return warnings


async def _embed(call: Call, texts: Sequence[Text], options: dict[str, object]) -> np.ndarray:
    vectors = []
    for start in range(0, len(texts), _TEXTS_PER_CALL):
        part = texts[start : start + _TEXTS_PER_CALL]
        body = encoded({**options, "input": [each.text for each in part], "encoding_format": "base64"})
        try:
            response = await only(
                call.model.send(call.request, {"embedding_request": body}, None, ["text_output", "status"])
            )
        except RequestError as error:
            if not (found := re.search(r"input\[(\d+)\]", error.reason)):
                raise
            raise type(error)(error.reason.replace(found[0], part[int(found[1])].place, 1)) from None
        vectors += [np.frombuffer(base64.b64decode(text), "<f4") for text in response.strings("text_output")]
    return _unit(np.stack(vectors))


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
