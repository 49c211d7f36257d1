"""The linear probe: the target's linear model on standardised frozen features."""

from collections.abc import Iterator, Mapping
from itertools import islice

import numpy as np
import pandas as pd
import scipy.optimize  # noqa: F401  Its threads can be limited only if it is loaded first.
from threadpoolctl import ThreadpoolController

from wisemae_ray.evaluation.metrics import prediction_table
from wisemae_ray.targets.target import Target

PATIENCE = 2  # Weak penalties are by far the slowest to fit, so the search ends after this many that do not help.
_VALUES_WORTH_THREADS = 20_000_000
_SET_ASIDE = 4  # One training patient in so many, where there is no validation set.
_THREADS = ThreadpoolController()  # Finding the libraries takes longer than a small fit.


def probe(model: str, vectors: Mapping[str, np.ndarray], rows: pd.DataFrame, target: Target, seed: int) -> pd.DataFrame:
    """Fit one fold's training rows, and predict its other rows with the penalty of the least validation loss.

    Args:
        model: What predictions.csv calls this probe.
        vectors: One for each `slide_id` of `rows`.
        rows: One fold of a splits table.
        seed: Only recorded: the fit is convex.
    """
    train, held_out = rows[rows["split"] == "train"], rows[rows["split"] != "train"]
    val = rows[rows["split"] == "val"]
    if held_out.empty:
        return prediction_table(model, seed, held_out, target, target.estimates(np.zeros((0, target.width))))
    held_out = pd.concat([val, held_out[held_out["split"] != "val"]])
    if len(val):
        _, outputs = _best(_fits(vectors, target, train, held_out, val))
    else:  # The penalty is chosen on a part of the training patients, and then all are fitted.
        patients = train.assign(stratum=target.strata(train)).drop_duplicates("patient")
        is_aside = train["patient"].isin(patients["patient"][patients.groupby("stratum").cumcount() % _SET_ASIDE == 1])
        chosen, _ = _best(_fits(vectors, target, train[~is_aside], train[is_aside], train[is_aside]))
        _, outputs = next(islice(_fits(vectors, target, train, pd.concat([train, held_out]), train), chosen, None))
        outputs = outputs[len(train) :]
    predictions = prediction_table(model, seed, held_out, target, target.estimates(outputs))
    return predictions.sort_values("slide_id", ignore_index=True)


def _fits(
    vectors: Mapping[str, np.ndarray], target: Target, train: pd.DataFrame, others: pd.DataFrame, val: pd.DataFrame
) -> Iterator[tuple[float, np.ndarray]]:
    """Yield the loss on `val`, with which `others` begin, and the outputs for `others`, at each penalty."""
    x_train, x_other = _matrix(vectors, train), _matrix(vectors, others)
    mean, spread = x_train.mean(axis=0, dtype=float), x_train.std(axis=0, dtype=float)
    spread[spread <= 1e-7 * np.abs(mean)] = 1  # Of a feature that never varies.
    for part in (x_train, x_other):
        part -= mean
        part /= spread
    # On small matrices, NumPy's and SciPy's threads spend far longer waiting for each other than working.
    with _THREADS.limit(limits=1 if x_train.size < _VALUES_WORTH_THREADS else None):
        yield from target.linear_fits(x_train, target.encode(train), x_other, target.encode(val))


def _best(fits: Iterator[tuple[float, np.ndarray]]) -> tuple[int, np.ndarray]:
    tried, losses = [], []
    for loss, outputs in fits:
        tried.append(outputs)
        losses.append(loss)
        if np.argmin(losses) < len(losses) - PATIENCE:
            break
    return int(np.argmin(losses)), tried[np.argmin(losses)]


def _matrix(vectors: Mapping[str, np.ndarray], rows: pd.DataFrame) -> np.ndarray:
    return np.array([vectors[name] for name in rows["slide_id"]], np.float32)
