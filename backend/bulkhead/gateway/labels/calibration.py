"""From each label's features to probabilities. The same few weights serve all labels, so few examples can fit them."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")
Features = NDArray[np.floating]
"""[texts, labels, features]"""

FEWEST_EXAMPLES = 16
_STEPS = 50


def probabilities(features: Features, weights: np.ndarray) -> np.ndarray:
    """[texts, labels]"""
    logits = features @ weights
    return np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))


def fit_weights(features: Features, labels: Sequence[int], usual: np.ndarray, spread: float) -> np.ndarray:
    """The likeliest for these true `labels`, under a normal prior around the `usual` weights. By Newton's method."""
    true = features[np.arange(len(labels)), labels].sum(0)

    def loss(weights: np.ndarray) -> float:
        surprise = np.logaddexp.reduce(features @ weights, axis=1).sum() - true @ weights
        return float(surprise + ((weights - usual) ** 2).sum() / (2 * spread**2))

    weights = usual
    for _ in range(_STEPS):
        weighted = probabilities(features, weights)[..., None] * features
        expected = weighted.sum(1)
        gradient = expected.sum(0) - true + (weights - usual) / spread**2
        hessian = np.tensordot(weighted, features, ((0, 1), (0, 1))) - expected.T @ expected
        step, before = np.linalg.solve(hessian + np.eye(len(usual)) / spread**2, gradient), loss(weights)
        if gradient @ step < 1e-6:
            break
        while loss(weights - step) > before:
            step /= 2
        weights = weights - step
    return weights


def evenly(items: Sequence[T], most: int) -> list[T]:
    """At most that many, from all over the list, which may be sorted by label."""
    return [items[index] for index in np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(int)]
