"""Ridge regression and ridge Cox regression, each along a path of penalties.

A penalty is the number of features divided by the variance that they are expected to explain together. So one path
suits a few clinical columns and a thousand features alike, and weighs less as the patients grow in number.
"""

from collections.abc import Iterator

import numpy as np

SIGNAL_TO_NOISE = np.logspace(-2, 3, 11)
RISK_VARIANCES = np.logspace(-2, 0.5, 6)  # Of the log hazard. Events are few, so the path ends early.


def ridge_path(x_train: np.ndarray, y_train: np.ndarray, x_other: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the (rows,) estimates of `x_other`, from the strongest penalty down."""
    train, other = on_principal_axes(x_train, x_other)
    mean = y_train.mean(dtype=float)
    products, squares = (y_train - mean) @ train, (train**2).sum(axis=0)
    for penalty in x_train.shape[1] / SIGNAL_TO_NOISE:
        yield mean + other @ (products / (squares + penalty))


def cox_path(
    x_train: np.ndarray, time: np.ndarray, event: np.ndarray, x_other: np.ndarray
) -> Iterator[tuple[float, np.ndarray]]:
    """Yield how badly each penalty suits the training rows, and the (rows,) risks of `x_other`.

    The first is the negative log of the marginal likelihood, by Laplace's approximation.
    """
    from scipy.optimize import minimize

    train, other = on_principal_axes(x_train, x_other)
    curvature = event.sum() * train.var(axis=0)

    def objective(scaled: np.ndarray, scale: np.ndarray, penalty: float) -> tuple[float, np.ndarray]:
        weights = scaled * scale
        loss, slopes = cox_loss(train @ weights, time, event)
        return loss + penalty * (weights @ weights) / 2, (slopes @ train + penalty * weights) * scale

    weights = np.zeros(train.shape[1])
    for penalty in x_train.shape[1] / RISK_VARIANCES:
        scale = (curvature + penalty) ** -0.5
        found = minimize(objective, weights / scale, (scale, penalty), "L-BFGS-B", True)
        weights = found.x * scale
        yield found.fun + np.log1p(curvature / penalty).sum() / 2, other @ weights


def cox_loss(risk: np.ndarray, time: np.ndarray, event: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the negative log partial likelihood, with Breslow's rule for ties, and its slope in each risk."""
    risk = risk - risk.max(initial=0)
    hazard, step = np.exp(risk), np.unique(time, return_inverse=True)[1]
    at_risk, events = np.bincount(step, hazard)[::-1].cumsum()[::-1] + 1e-300, np.bincount(step, event)
    return float(events @ np.log(at_risk) - event @ risk), hazard * (events / at_risk).cumsum()[step] - event


def on_principal_axes(
    x_train: np.ndarray, x_other: np.ndarray, dtype: type[np.floating] = np.float64
) -> tuple[np.ndarray, np.ndarray]:
    """The penalty does not change under a rotation, and along these axes the features are uncorrelated."""
    mean = x_train.mean(axis=0, dtype=float).astype(dtype)
    train = x_train - mean
    if len(train) >= train.shape[1]:
        axes = np.linalg.eigh(train.T @ train)[1]
    else:
        squares, mixes = np.linalg.eigh((train := train.astype(float)) @ train.T)
        axes = train.T @ (mixes / np.sqrt(squares.clip(1e-9 * squares.max() + 1e-30)))
    return train @ axes, (x_other - mean) @ axes
