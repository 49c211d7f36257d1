"""Logistic regression along a path of penalties, with the optimum that scikit-learn's has.

An encoder's features are strongly correlated, which costs plain L-BFGS hundreds of steps a fit. The penalty does not
change under a rotation, so this works along the principal axes, each scaled by its curvature, and takes a few dozen.
"""

from collections.abc import Iterable, Iterator

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from wisemae_ray.targets.ridge import on_principal_axes

STRENGTHS = np.logspace(-4, 2, 7)  # scikit-learn's C, from the strongest penalty to the weakest.
_STOPPING = {"gtol": 1e-5, "ftol": 1e-9, "maxiter": 1000}


def logistic_path(
    x_train: np.ndarray, y_train: np.ndarray, x_other: np.ndarray, strengths: Iterable[float] = STRENGTHS
) -> Iterator[np.ndarray]:
    """Yield the (rows, classes) log probabilities of `x_other` at each strength. A fit starts from the last.

    Args:
        x_train: (rows, features).
        y_train: (rows,) class numbers from 0, with none missing.
    """
    x_train, x_other = on_principal_axes(x_train, x_other, np.float32)
    variance = np.append(x_train.var(axis=0), 1)
    # The products are bound by memory, so they are made in float32.
    x_train, x_other = _with_intercept(x_train), _with_intercept(x_other)
    truth = y_train == np.arange(y_train.max() + 1)[:, None]
    classes, rows = truth.shape
    # The intercept is free. Two classes share one vector in scikit-learn, of which each of ours is half.
    penalised = np.append(np.full(len(variance) - 1, 2.0 if classes == 2 else 1.0), 0)

    def objective(scaled: np.ndarray, scale: np.ndarray, penalty: np.ndarray) -> tuple[float, np.ndarray]:
        weights = scaled.reshape(classes, -1) * scale
        log_probs = _log_probs(x_train, weights)
        loss = (penalty * weights**2).sum() / 2 - (log_probs * truth).sum() / rows
        gradient = penalty * weights + (np.exp(log_probs) - truth).astype(np.float32) @ x_train / rows
        return loss, (gradient * scale).ravel()

    weights = np.zeros((classes, len(variance)))
    for strength in strengths:
        probs, penalty = np.exp(_log_probs(x_train, weights)), penalised / (strength * rows)
        scale = ((probs * (1 - probs)).mean() * variance + penalty) ** -0.5
        found = minimize(objective, (weights / scale).ravel(), (scale, penalty), "L-BFGS-B", True, options=_STOPPING)
        weights = found.x.reshape(classes, -1) * scale
        yield _log_probs(x_other, weights).T


def _with_intercept(values: np.ndarray) -> np.ndarray:
    return np.hstack([values, np.ones((len(values), 1))], dtype=np.float32)


def _log_probs(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return (classes, rows): NumPy is slow to reduce along a short last axis."""
    logits = np.array((values @ weights.T.astype(np.float32)).T, np.float64, order="C")
    return np.asarray(log_softmax(logits, axis=0))
