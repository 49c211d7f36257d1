"""The linear probe: logistic regression on standardised frozen features."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from wisemae_ray.evaluation.metrics import prediction_table
from wisemae_ray.evaluation.regression import along_path

STRENGTHS = np.logspace(-4, 2, 7)  # scikit-learn's C, from the strongest penalty to the weakest.
PATIENCE = 2  # Weak penalties are by far the slowest to fit, so the search ends after this many that do not help.
_VALUES_WORTH_THREADS = 20_000_000


def probe(model: str, vectors: Mapping[str, np.ndarray], rows: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Fit one fold's training rows, and predict its other rows with the penalty of the least validation loss.

    Args:
        model: What predictions.csv calls this probe.
        vectors: One for each `slide_id` of `rows`.
        rows: One fold of a splits table. Its training rows hold every class.
        seed: Only recorded: the fit is convex.
    """
    train, held_out = rows[rows["split"] == "train"], rows[rows["split"] != "train"]
    classes = sorted(set(rows["label"]))
    scaler = StandardScaler(copy=False)
    known = scaler.fit_transform(_matrix(vectors, train))
    unknown = scaler.transform(_matrix(vectors, held_out))
    is_val = (held_out["split"] == "val").to_numpy()
    truth = held_out["label"][is_val].tolist()
    tried, losses = [], []
    # On small matrices, NumPy's and SciPy's threads spend far longer waiting for each other than working.
    with threadpool_limits(1 if known.size < _VALUES_WORTH_THREADS else None):
        for probabilities in along_path(known, pd.Index(classes).get_indexer(train["label"]), unknown, STRENGTHS):
            tried.append(probabilities)
            losses.append(log_loss(truth, probabilities[is_val], labels=classes))
            if np.argmin(losses) < len(losses) - PATIENCE:
                break
    return prediction_table(model, seed, held_out, tried[np.argmin(losses)], classes)


def _matrix(vectors: Mapping[str, np.ndarray], rows: pd.DataFrame) -> np.ndarray:
    return np.array([vectors[name] for name in rows["slide_id"]], np.float32)
