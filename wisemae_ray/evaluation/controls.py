"""Simple models on the same folds, which show whether a slide model adds anything."""

from collections.abc import Collection, Mapping

import numpy as np
import pandas as pd

from wisemae_ray.cohort.numbers import as_numbers, looks_numeric
from wisemae_ray.cohort.records import EXTERNAL
from wisemae_ray.console import some
from wisemae_ray.errors import InputError
from wisemae_ray.evaluation.stored import CLINICAL, SITE, WITH_CLINICAL
from wisemae_ray.targets.kinds.classes import Classes
from wisemae_ray.targets.target import Target

MOST_CATEGORIES = 200


def has_controls(target: Target) -> bool:
    """All are linear models, which a kind of target need not have."""
    return type(target).linear_fits is not Target.linear_fits


def typed_covariates(texts: pd.DataFrame, external: Collection[str] = ()) -> pd.DataFrame:
    """Turn each column that holds mostly numbers into numbers. The others are categories. The index names the cases."""
    columns, is_external = {}, texts.index.isin(external)
    for name, column in texts.items():
        ours, theirs = column[~is_external].dropna(), column[is_external].dropna()
        if ours.empty:
            raise InputError(f"The covariate {name!r} is blank for every labelled slide. Leave it out of covariates.")
        # Stages such as 1, 2 and 2a are categories, but one mistyped age must not make one of each year.
        share = ours.map(looks_numeric).mean()
        if share == 1 or (share > 0.5 and ours.nunique() > 10):
            ours, theirs = (
                pd.Series(as_numbers(part.to_dict(), f"The covariate {name!r}"), dtype=float) for part in (ours, theirs)
            )
            is_strange = ~theirs.between(*_plausible_range(ours))
        elif ours.nunique() > MOST_CATEGORIES:
            raise InputError(
                f"The covariate {name!r} has {ours.nunique():,} different values, such as {some([*ours.iloc[:3]])}, "
                f"and the most for text is {MOST_CATEGORIES}. Merge them, or give numbers."
            )
        else:
            is_strange = ~theirs.isin(set(ours))
        if name != SITE and 3 * is_strange.sum() > len(theirs):
            raise InputError(
                f"The covariate {name!r} is {_examples(theirs[is_strange])} in the external cohort, but "
                f"{_examples(ours)} in the study, so the clinical model would misread it. Use the study's words and "
                "units there, or delete that column from the external table."
            )
        columns[name] = pd.concat([ours, theirs])
    return pd.DataFrame(columns, texts.index)


def _plausible_range(values: pd.Series) -> tuple[float, float]:
    """Another hospital's patients may well be a little older or younger. Larger units put all values near zero."""
    low, high = values.min(), values.max()
    margin = (high - low) / 4
    return low - (min(margin, low / 2) if low > 0 else margin), high + margin


def _examples(values: pd.Series) -> str:
    return f"from {values.min():g} to {values.max():g}" if values.dtype == float else some(sorted(set(values)))


def table_controls(rows: pd.DataFrame, covariates: pd.DataFrame, target: Target, seed: int) -> list[pd.DataFrame]:
    """Return the predictions of the models that see no slide, for one fold. `covariates` are indexed by case."""
    from wisemae_ray.evaluation.probe import probe

    tables: dict[str, pd.DataFrame] = {}
    if len(covariates.columns):
        tables[CLINICAL] = covariates
    # Of a site that it has not seen, that model has nothing to say.
    sites = rows.set_index("slide_id")["site"].astype(object)
    trained = set(rows["site"][rows["split"] == "train"].dropna())
    tested = rows["site"][rows["split"] == "test"]
    if len(trained) > 1 and (tested.empty or tested.isin(trained).any()):
        tables[SITE] = sites.where(sites.isin(trained)).to_frame()
    found = []
    for model, table in tables.items() if has_controls(target) else ():
        # A cohort that lacks a whole column cannot be scored by the model that was fitted.
        is_external = rows["split"] == EXTERNAL
        lacks_one = table.loc[rows["slide_id"][is_external]].isna().all().any()
        own = rows[~(is_external & lacks_one)]
        found.append(probe(model, _design(table, own), own, target, seed))
    return found


def with_clinical(predictions: pd.DataFrame, clinical: pd.DataFrame, target: Target) -> pd.DataFrame:
    """Move each model's estimates by as much as the clinical model's lie from its usual ones in that fold.

    Nothing is fitted, since the validation patients would be too few.
    """
    val = clinical[clinical["split"] == "val"]
    usual = (val if len(val) else clinical).groupby("fold")[target.columns].mean()
    by_case = clinical.set_index(["fold", "slide_id"])[target.columns]
    keys = pd.MultiIndex.from_frame(predictions[["fold", "slide_id"]])
    rows = predictions[is_known := keys.isin(by_case.index)]
    ours, theirs, base = (
        table.to_numpy(float) for table in (rows[target.columns], by_case.loc[keys[is_known]], usual.loc[rows["fold"]])
    )
    if isinstance(target, Classes):  # Odds multiply.
        both = ours * theirs / base.clip(1e-12) + 1e-300
        both /= both.sum(axis=1, keepdims=True)
    else:
        both = ours + theirs - base
    return rows.assign(model=rows["model"] + WITH_CLINICAL, **dict(zip(target.columns, both.T, strict=True)))


def _design(table: pd.DataFrame, rows: pd.DataFrame) -> Mapping[str, np.ndarray]:
    """Give each category of the training cases a column. A blank number is their median, and is marked."""
    table, trained = table.loc[rows["slide_id"]], (rows["split"] == "train").to_numpy()
    columns = []
    for _, values in table.items():
        if values.dtype == float:
            columns += [values.fillna(values[trained].median()).fillna(0), values.isna()]
        else:
            columns += [values == category for category in sorted(set(values[trained].dropna()))] or [values.isna()]
    return dict(zip(table.index, np.column_stack(columns).astype(np.float32), strict=True))
