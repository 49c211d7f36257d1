"""Logistic regression along a path of penalties, with the optimum that scikit-learn's has.

An encoder's features are strongly correlated, which costs plain L-BFGS hundreds of steps a fit. The penalty does not
change under a rotation, so this works along the principal axes, each scaled by its curvature, and takes a few dozen.
"""

from collections.abc import Iterable, Iterator

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax
from sklearn.decomposition import PCA

_STOPPING = {"gtol": 1e-5, "ftol": 1e-9, "maxiter": 1000}


def along_path(
    known: np.ndarray, labels: np.ndarray, unknown: np.ndarray, strengths: Iterable[float]
) -> Iterator[np.ndarray]:
    """Yield the (rows, classes) probabilities of `unknown` at each of scikit-learn's `C`. A fit starts from the last.

    Args:
        known: (rows, features).
        labels: (rows,) class numbers from 0, with none missing.
    """
    axes = PCA()
    with np.errstate(invalid="ignore"):  # Features that never vary explain no share of the variance.
        axes.fit(known)
    # The products are bound by memory, so they are made in float32.
    known, unknown = (_with_intercept(axes.transform(part)) for part in (known, unknown))
    truth = labels == np.arange(labels.max() + 1)[:, None]
    classes, rows = truth.shape
    variance = np.append(axes.explained_variance_, 1)
    # The intercept is free. Two classes share one vector in scikit-learn, of which each of ours is half.
    penalised = np.append(np.full(axes.n_components_, 2.0 if classes == 2 else 1.0), 0)

    def objective(scaled: np.ndarray, scale: np.ndarray, penalty: np.ndarray) -> tuple[float, np.ndarray]:
        weights = scaled.reshape(classes, -1) * scale
        log_chances = _log_chances(known, weights)
        loss = (penalty * weights**2).sum() / 2 - (log_chances * truth).sum() / rows
        gradient = penalty * weights + (np.exp(log_chances) - truth).astype(np.float32) @ known / rows
        return loss, (gradient * scale).ravel()

    weights = np.zeros((classes, len(variance)))
    for strength in strengths:
        chances, penalty = np.exp(_log_chances(known, weights)), penalised / (strength * rows)
        scale = ((chances * (1 - chances)).mean() * variance + penalty) ** -0.5
        found = minimize(objective, (weights / scale).ravel(), (scale, penalty), "L-BFGS-B", True, options=_STOPPING)
        weights = found.x.reshape(classes, -1) * scale
        yield np.exp(_log_chances(unknown, weights)).T


def _with_intercept(values: np.ndarray) -> np.ndarray:
    return np.hstack([values, np.ones((len(values), 1))], dtype=np.float32)


def _log_chances(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return (classes, rows): NumPy is slow to reduce along a short last axis."""
    logits = np.array((values @ weights.T.astype(np.float32)).T, np.float64, order="C")
    return np.asarray(log_softmax(logits, axis=0))
