"""Paired differences between models."""

from collections.abc import Mapping
from functools import cache
from itertools import combinations

import pandas as pd

from wisemae_ray.evaluation.bootstrap import Estimate, estimate

COMPARED = ("accuracy", "auc", "f1", "balanced_accuracy")
COLUMNS = ["model", "against", "split", "metric", "difference", "low", "high", "p", "slides"]


def compare(
    predictions: pd.DataFrame, patients: Mapping[str, str], seed: int, against: str | None = None
) -> pd.DataFrame:
    """Compare all pairs of models, or each with `against`, on the slides that both predicted.

    `difference` is `model` less `against`, with its paired 95% interval and two-sided p. To compare
    across results, join their predictions and give each one's models names of their own.
    """
    rows = []
    for split, of_split in predictions.groupby("split", sort=False):
        for model, other, metric, gap, slides in _differences(of_split, patients, seed, against):
            rows.append((model, other, split, metric, gap.value, *gap.interval(), gap.p_value(), slides))
    return pd.DataFrame(rows, columns=COLUMNS)


def _differences(
    predictions: pd.DataFrame, patients: Mapping[str, str], seed: int, against: str | None
) -> list[tuple[str, str, str, Estimate, int]]:
    by_model = {str(model): rows for model, rows in predictions.groupby("model", sort=False)}
    labelled = {model: frozenset(zip(rows["slide_id"], rows["label"], strict=True)) for model, rows in by_model.items()}

    @cache
    def estimate_on(model: str, shared: frozenset[tuple[str, str]]) -> dict[str, Estimate]:
        rows = by_model[model]
        # Joined results may differ in their classes, which leaves empty columns.
        rows = rows[rows["slide_id"].isin({slide for slide, _ in shared})].dropna(axis="columns", how="all")
        found = estimate(rows, patients, seed)
        return {name: found[name] for metric in COMPARED for name in (metric, f"patient_{metric}")}

    pairs = (
        combinations(by_model, 2) if against is None else [(model, against) for model in by_model if model != against]
    )
    differences = []
    for model, other in pairs:
        if shared := labelled[model] & labelled.get(other, frozenset()):
            ours, theirs = estimate_on(model, shared), estimate_on(other, shared)
            differences += [(model, other, metric, ours[metric] - theirs[metric], len(shared)) for metric in ours]
    return differences
