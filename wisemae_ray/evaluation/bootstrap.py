"""Resampling of patients. The same patients and seed give the same draws, which pairs any two models."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from wisemae_ray.evaluation.measures import measure, undefined_metrics

DRAWS = 2000
PROBABILITY_PREFIX = "prob_"
_WEIGHTS_AT_ONCE = 1 << 21


@dataclass(frozen=True)
class Estimate:
    """A metric, and its value in each bootstrap draw that defines it (NaN in the others)."""

    value: float
    draws: np.ndarray

    def interval(self) -> tuple[float, float]:
        if np.isnan(self.value) or np.isnan(self.draws).all():
            return np.nan, np.nan
        low, high = np.nanpercentile(self.draws, [2.5, 97.5])
        return float(low), float(high)

    def p_value(self) -> float:
        """Two-sided, against a true value of zero."""
        draws = self.draws[np.isfinite(self.draws)]
        if np.isnan(self.value) or not len(draws):
            return np.nan
        return min(1.0, 2 * float(min((draws <= 0).sum(), (draws >= 0).sum()) + 1) / (len(draws) + 1))

    def __sub__(self, other: "Estimate") -> "Estimate":
        return Estimate(self.value - other.value, self.draws - other.draws)


def classes_of(predictions: pd.DataFrame) -> list[str]:
    return [name.removeprefix(PROBABILITY_PREFIX) for name in predictions if name.startswith(PROBABILITY_PREFIX)]


def by_patient(predictions: pd.DataFrame, patients: Mapping[str, str]) -> pd.DataFrame:
    """Average a patient's slides. A patient with slides of two classes is a case of each."""
    rows = predictions.assign(patient=predictions["slide_id"].map(patients))
    keys = [name for name in ("model", "seed", "fold", "split", "patient", "label") if name in rows]
    return rows.groupby(keys, as_index=False)[[PROBABILITY_PREFIX + name for name in classes_of(rows)]].mean()


def estimate(predictions: pd.DataFrame, patients: Mapping[str, str], seed: int) -> dict[str, Estimate]:
    """Estimate every metric, by slide and by patient, from one model's predictions on one split.

    Folds are pooled. The value and each draw are the mean over the model's seeds.
    """
    slides = predictions.assign(patient=predictions["slide_id"].map(patients))
    everyone = pd.Index(sorted(set(slides["patient"])))
    found = _estimate_cases(slides, everyone, seed)
    persons = by_patient(predictions, patients)
    by_person = found if len(persons) == len(slides) else _estimate_cases(persons, everyone, seed)
    return found | {f"patient_{metric}": value for metric, value in by_person.items()}


def _estimate_cases(cases: pd.DataFrame, everyone: pd.Index, seed: int) -> dict[str, Estimate]:
    classes = classes_of(cases)
    columns = [PROBABILITY_PREFIX + name for name in classes]
    runs = [
        (
            pd.Index(classes).get_indexer(run["label"]),
            run[columns].to_numpy(float),
            everyone.get_indexer(run["patient"]),
        )
        for _, run in cases.groupby("seed")
    ]
    blocks = []
    for counts in _patient_counts(len(everyone), seed, max(1, _WEIGHTS_AT_ONCE * len(runs) // len(cases))):
        measured = [measure(labels, chances, counts[owners], classes) for labels, chances, owners in runs]
        blocks.append({metric: np.mean([run[metric] for run in measured], axis=0) for metric in measured[0]})
    values = {metric: np.concatenate([block[metric] for block in blocks]) for metric in blocks[0]}
    for labels, _, _ in runs:
        for metric in undefined_metrics(labels, classes):
            values[metric][:] = np.nan
    return {metric: Estimate(float(value[0]), value[1:]) for metric, value in values.items()}


def _patient_counts(patients: int, seed: int, at_once: int) -> Iterator[np.ndarray]:
    """Yield (patients, draws) blocks of how often each patient is drawn. The first is the sample itself."""
    yield np.ones((patients, 1))
    generator = np.random.default_rng(seed)
    for start in range(0, DRAWS, at_once):
        draws = min(at_once, DRAWS - start)
        picks = generator.integers(patients, size=(draws, patients)) * draws + np.arange(draws)[:, None]
        yield np.bincount(picks.ravel(), minlength=patients * draws).reshape(patients, draws).astype(float)
