"""Every slide with each model's prediction of it, or the reason why it has none."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from wisemae_ray.cohort.records import most_held_out
from wisemae_ray.evaluation.cases import mean_cases
from wisemae_ray.evaluation.stored import StoredScores
from wisemae_ray.reporting.blocks import MOST_LISTED, Cell, TextTable, nouns_for
from wisemae_ray.targets.target import SPLIT_TITLES

SPLIT_WORDS = {"train": "training", **SPLIT_TITLES}


@dataclass(frozen=True)
class SlideList:
    """Each frame has a row for each slide. Those that a model got most surely wrong come first."""

    scores: StoredScores
    facts: pd.DataFrame  # Patient, Site, Split and Label.
    calls: pd.DataFrame  # A column of text for each model, blank where it made no prediction.
    reasons: pd.Series  # Why a slide has none.

    def sentences(self) -> dict[str, str]:
        said = {}
        for slide_id, calls, reason in zip(self.calls.index, self.calls.to_numpy(), self.reasons, strict=True):
            own = "; ".join(f"{model}: {call}" for model, call in zip(self.calls, calls, strict=True) if call)
            said[slide_id] = self.scores.about(own or reason)
        return said

    def table(self) -> TextTable:
        facts = self.facts.loc[:, (self.facts != "").any()].head(MOST_LISTED)
        rows: list[list[Cell | str]] = [
            [slide_id, *own, *(calls if any(calls) else [Cell("", reason, span=len(calls))])]
            for slide_id, own, calls, reason in zip(
                facts.index, facts.to_numpy(), self.calls.to_numpy(), self.reasons, strict=False
            )
        ]
        caption = f"Predictions of {self.scores.target.name}, with any wrong ones first"
        caption += f" (the first {MOST_LISTED:,} of {len(self.facts):,})" * (len(self.facts) > MOST_LISTED)
        header = [nouns_for(self.facts.index.to_series())[0][:-1].title(), *facts, *self.calls]
        return TextTable(caption, header, rows, len(header), searchable=True)


def slide_list(scores: StoredScores, cohort: pd.DataFrame | None, lost: Mapping[str, str] | None) -> SlideList:
    """List a result's held-out slides. With `lost`, the causes by slide, all the cohort's others follow."""
    target, studied = scores.target, scores.splits.drop_duplicates("slide_id").set_index("slide_id")
    means = mean_cases(scores.cases, ["model", "split", "slide_id", "patient", "label"], target)
    if (means["slide_id"] == means["patient"]).all():  # Each slide of a patient's bag gets that patient's prediction.
        means = means.merge(studied["patient"].reset_index(name="patient"), "left", "patient", suffixes=("_of_bag", ""))
        means = means.assign(slide_id=means["slide_id"].fillna(means["patient"]))
    means = most_held_out(means, ["slide_id"])
    errors = target.errors(means)
    means = means.assign(error=errors, call=np.char.add(target.in_words(means), np.where(errors > 0, ", wrong", "")))
    means = means.assign(error=means["error"].mask(means["model"].isin(scores.controls), 0))
    facts = means.sort_values(["error", "slide_id"], ascending=[False, True]).drop_duplicates("slide_id")
    known = [facts.set_index("slide_id"), *[studied] * (lost is not None)]
    others = None if cohort is None else cohort.drop_duplicates("slide_id").set_index("slide_id")
    if others is not None and lost is not None:
        known.append(others[["patient"]])
    facts = pd.concat([rows.reindex(columns=["patient", "split", "label"]) for rows in known])
    facts = facts[~facts.index.duplicated()]
    facts = facts.assign(site=None if others is None else others["site"], split=facts["split"].map(SPLIT_WORDS))
    facts = facts.assign(patient=facts["patient"].where(facts["patient"] != facts.index))
    reasons = [
        "No prediction, since "
        + (
            "it was trained on."
            if name in studied.index
            else (lost or {}).get(name, "it has no label or is in no split.")
        )
        for name in facts.index
    ]
    calls = means.drop_duplicates(["slide_id", "model"]).pivot(index="slide_id", columns="model", values="call")
    return SlideList(
        scores,
        facts[["patient", "site", "split", "label"]].astype(object).fillna("").rename(columns=str.title),
        calls.reindex(index=facts.index, columns=scores.ranking.models).astype(object).fillna(""),
        pd.Series(reasons, facts.index),
    )
