"""Classification metrics under many weightings of the same cases at once, which is what a bootstrap needs."""

from collections.abc import Sequence

import numpy as np

MACRO_METRICS = ("auc", "f1", "balanced_accuracy")
CLASS_METRICS = ("auc", "f1", "precision", "recall")


def measure(
    labels: np.ndarray, probabilities: np.ndarray, weights: np.ndarray, classes: Sequence[str]
) -> dict[str, np.ndarray]:
    """Return each metric for each weighting, as scikit-learn would with that `sample_weight`.

    Args:
        labels: (cases,) index of the true class.
        probabilities: (cases, classes).
        weights: (cases, weightings), each the number of times that a case counts.

    Returns:
        By name, (weightings,). A class's metric is NaN where it is undefined; macro averages skip those.
    """
    predicted = probabilities.argmax(axis=1)
    is_class = labels == np.arange(len(classes))[:, None]
    is_called = predicted == np.arange(len(classes))[:, None]
    members, calls, hits = (chosen.astype(float) @ weights for chosen in (is_class, is_called, is_class & is_called))
    with np.errstate(invalid="ignore"):
        by_class = {
            "auc": np.stack([_auc(*column, weights) for column in zip(is_class, probabilities.T, strict=True)]),
            "f1": 2 * hits / (members + calls),
            "precision": hits / np.maximum(calls, 1),
            "recall": hits / members,
        }
        overall = {
            "accuracy": hits.sum(axis=0) / members.sum(axis=0),
            "auc": by_class["auc"][1] if len(classes) == 2 else _mean_of_defined(by_class["auc"]),
            "f1": _mean_of_defined(by_class["f1"]),
            "balanced_accuracy": _mean_of_defined(by_class["recall"]),
        }
    return overall | {f"{m}_{name}": by_class[m][i] for m in CLASS_METRICS for i, name in enumerate(classes)}


def undefined_metrics(labels: np.ndarray, classes: Sequence[str]) -> list[str]:
    """Name the metrics that would mislead because these cases lack a class."""
    absent = [name for index, name in enumerate(classes) if not (labels == index).any()]
    return [*MACRO_METRICS, *(f"{metric}_{name}" for metric in CLASS_METRICS for name in absent)] if absent else []


def _auc(is_positive: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The chance that a positive outscores a negative, with ties counting half."""
    negatives = np.flatnonzero(~is_positive)
    negatives = negatives[np.argsort(scores[negatives])]
    weight_below = np.zeros((len(negatives) + 1, weights.shape[1]))
    np.cumsum(weights[negatives], axis=0, out=weight_below[1:])
    beaten = np.searchsorted(scores[negatives], scores[is_positive], "left")
    beaten_or_tied = np.searchsorted(scores[negatives], scores[is_positive], "right")
    positive_weights = weights[is_positive]
    wins = (positive_weights * (weight_below[beaten] + weight_below[beaten_or_tied])).sum(axis=0) / 2
    return np.asarray(wins / (positive_weights.sum(axis=0) * weight_below[-1]))


def _mean_of_defined(values: np.ndarray) -> np.ndarray:
    return np.asarray(np.nansum(values, axis=0) / np.isfinite(values).sum(axis=0))
