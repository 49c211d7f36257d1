"""What each model said of each slide, in the words of the viewer's table."""

import pandas as pd

from wisemae_ray.cohort.records import most_held_out
from wisemae_ray.evaluation.stored import StoredScores

_MOST_GROUPS = 10


def scored_calls(scores: StoredScores) -> dict[str, pd.DataFrame]:
    """Return each model's `worded` calls by slide, as the mean over its seeds. The best on validation comes first."""
    rows, target = most_held_out(scores.predictions, ["model", "slide_id"]), scores.target
    slides = scores.splits.drop_duplicates("slide_id").set_index("slide_id", drop=False)
    cases = slides["patient" if (rows["slide_id"] == rows["patient"]).all() else "slide_id"]
    calls = {}
    for model in scores.ranking.models:
        means = rows[rows["model"] == model].groupby("slide_id")[target.columns].mean()
        own = cases[cases.isin(means.index)]
        calls[model] = worded(target.calls(means.loc[own].set_axis(own.index)), slides["label"])
    return calls


def worded(calls: pd.DataFrame, labels: pd.Series) -> pd.DataFrame:
    """Take the columns that `predict` writes to `text`, its `number`, `is_wrong` and the size of the `error`."""
    numbers, labels = calls.select_dtypes("number"), labels.reindex(calls.index)
    table = pd.DataFrame({"number": numbers.max(axis=1), "is_wrong": False, "error": float("nan")})
    names = calls["prediction"] if "prediction" in calls else [numbers.columns[0]] * len(calls)
    form = ".2f" if numbers.shape[1] > 1 else ".4g"
    table["text"] = [f"{name} ({number:{form}})" for name, number in zip(names, table["number"], strict=True)]
    if "prediction" in calls:
        table["is_wrong"] = labels.notna() & (calls["prediction"] != labels)
        table["error"] = table["is_wrong"].astype(float).where(labels.notna())
        for column in numbers.filter(regex="^prob_"):
            table["error"] = table["error"].mask(labels == column.removeprefix("prob_"), 1 - numbers[column])
    elif "estimate" in calls:
        table["error"] = (calls["estimate"] - pd.to_numeric(labels, errors="coerce")).abs()
    return table


def shown_labels(scores: StoredScores, rows: pd.DataFrame) -> pd.DataFrame:
    """Spell out labels that are stored in short, as survival is, and add the `group` that colours each on the map."""
    spelled = pd.DataFrame(scores.target.observed(rows), index=rows.index)
    said = [", ".join(f"{name} {value:g}" for name, value in row.items()) for row in spelled.to_dict("records")]
    labels = rows["label"] if spelled.empty else pd.Series(said, index=rows.index)
    return rows.assign(label=labels, group=labels if labels.nunique() <= _MOST_GROUPS else scores.target.strata(rows))
