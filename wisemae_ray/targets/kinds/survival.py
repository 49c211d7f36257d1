"""A time to an event, which may not have come yet. Its label is 412 for an event, and 412+ for a censored time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
import pandas as pd

from wisemae_ray.console import some
from wisemae_ray.errors import InputError
from wisemae_ray.targets.display import Metric, Plot, SurvivalCurves
from wisemae_ray.targets.draws import Draws
from wisemae_ray.targets.kaplan_meier import life_table, log_rank
from wisemae_ray.targets.ridge import cox_loss, cox_path
from wisemae_ray.targets.strata import ranges
from wisemae_ray.targets.survival_metrics import Outcomes, auc_at, concordance, hazard_ratio
from wisemae_ray.targets.target import SPLIT_TITLES, Target, cutoffs_of

if TYPE_CHECKING:
    from torch import Tensor

MIN_EVENTS = 10
_FEW_EVENTS = {"val": 5, "test": 20, "external": 20}
# One, three and five years in days, in months and in years, by how long the longest time must be for each.
_HORIZONS = {400: (365, 1095, 1825), 30: (12, 36, 60), 0: (1, 3, 5)}


def survival_label(time: float, event: bool) -> str:
    return np.format_float_positional(float(time), trim="-") + "+" * (not event)


def times_and_events(rows: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    labels = rows["label"].tolist()
    time = np.asarray(pd.to_numeric([label.removesuffix("+") for label in labels], errors="coerce"), float)
    if not (is_time := np.isfinite(time) & (time >= 0)).all():
        raise InputError(
            f"The labels {some([*map(repr, sorted(set(rows['label'][~is_time])))])} are not survival times of 0 or "
            "more. Give time_column with event_column or censored_column."
        )
    return time, np.array([not label.endswith("+") for label in labels], bool)


@dataclass(frozen=True, kw_only=True)
class Survival(Target):
    kind = "survival"
    compares_cases = True
    headline = (
        Metric("c_index", "C-index"),
        Metric("td_auc", "time-dependent AUC"),
        Metric("hazard_ratio", "hazard ratio, high to low risk"),
    )
    width = 1
    horizons: tuple[float, ...] = ()  # The times of the time-dependent AUC. No model sees them.

    @classmethod
    def of(cls, rows: pd.DataFrame, order: Sequence[str] = ()) -> Self:
        time, event = times_and_events(rows.drop_duplicates(["patient", "label"]))
        usual = next(times for longest, times in _HORIZONS.items() if time.max(initial=0) >= longest)
        enough = max(MIN_EVENTS, len(time) / 10)
        horizons = [at for at in usual if (event & (time <= at)).sum() >= MIN_EVENTS and (time > at).sum() >= enough]
        return cls(horizons=tuple(horizons or [float(f"{np.median(time[event]):.2g}")] if event.any() else []))

    def conform(self, rows: pd.DataFrame) -> pd.DataFrame:
        times_and_events(rows)
        return rows

    def summary(self, rows: pd.DataFrame) -> str:
        time, event = times_and_events(rows.drop_duplicates("patient"))
        # Follow-up is what the censored show of it, by the reverse Kaplan-Meier method.
        medians = {"follow-up": life_table(time, ~event).median, "survival": life_table(time, event).median}
        said = [f"median {of} {'not reached' if median is None else f'{median:,g}'}" for of, median in medians.items()]
        return (
            f"Survival: {len(time):,} patients, {event.sum():,} events, {', '.join(said)} (in the table's unit of time)"
        )

    def strata(self, rows: pd.DataFrame) -> list[str]:
        (time, event), names = times_and_events(rows), np.empty(len(rows), object)
        for side, title in ((event, "event"), (~event, "censored")):
            titles = [(f"{title} early", f"{title} late"), (title,)]
            names[side] = ranges(time[side], rows["patient"].to_numpy()[side], titles)
        # The one or two who were censored cannot be in every split.
        return list(names) if rows["patient"][~event].nunique() > 2 else ["event"] * len(rows)

    def check(self, splits: pd.DataFrame) -> None:
        event = times_and_events(splits)[1]
        if (events := splits["patient"][event].nunique()) < MIN_EVENTS:
            raise InputError(
                f"{self.name} has too few events: {events} among {splits['patient'].nunique():,} patients, where "
                f"{MIN_EVENTS} are needed. Check that the event column marks the event, or use an endpoint with more."
            )

    def encode(self, rows: pd.DataFrame) -> np.ndarray:
        return np.column_stack(times_and_events(rows)).astype(np.float32)

    def observed(self, rows: pd.DataFrame) -> dict[str, np.ndarray]:
        time, event = times_and_events(rows)
        return {"time": time, "event": event.astype(int)}

    def loss(self, outputs: "Tensor", truth: "Tensor", weights: "Tensor") -> "Tensor":
        """Cox's partial likelihood, with Breslow's rule for ties."""
        import torch

        risk, time, event, weights = torch.broadcast_tensors(outputs[..., 0], *truth.unbind(-1), weights)
        risk = risk.masked_fill(weights == 0, -1e4)
        risk = risk - risk.detach().amax(-1, keepdim=True)
        hazard = risk.exp() * weights / weights.amax(-1, keepdim=True).clamp(min=1e-30)
        latest_first, order = (-time).sort(-1)
        last_at_risk = torch.searchsorted(latest_first.contiguous(), (-time).contiguous(), right=True) - 1
        at_risk = hazard.gather(-1, order).cumsum(-1).gather(-1, last_at_risk)
        return ((at_risk.clamp(min=1e-30).log() - risk) * event * weights).sum(-1)

    def estimates(self, outputs: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame({"risk": outputs[:, 0].astype(float)})

    def cutoff(self, val_cases: pd.DataFrame) -> float | None:
        """The median. A cut that is chosen for its p would overstate the difference."""
        return float(val_cases["risk"].median()) if len(val_cases) else None

    def calls(self, estimates: pd.DataFrame, cutoff: float | None = None) -> pd.DataFrame:
        if cutoff is None:
            return estimates
        return estimates.assign(risk_group=np.where(estimates["risk"] > cutoff, "high", "low"))

    def linear_fits(
        self, x_train: np.ndarray, y_train: np.ndarray, x_other: np.ndarray, y_val: np.ndarray
    ) -> Iterator[tuple[float, np.ndarray]]:
        """Validation has a handful of events, so the training patients' evidence for a penalty counts too."""
        for misfit, risk in cox_path(x_train, y_train[:, 0], y_train[:, 1], x_other):
            yield misfit + cox_loss(risk[: len(y_val)], y_val[:, 0], y_val[:, 1])[0], risk[:, None]

    def measure(self, cases: pd.DataFrame, draws: Draws) -> dict[str, np.ndarray]:
        outcomes = Outcomes(*times_and_events(cases), cases["risk"].to_numpy(float), cases["fold"].to_numpy())
        aucs = {f"td_auc_{at:g}": auc_at(at, outcomes, draws) for at in self.horizons}
        return {
            "c_index": concordance(outcomes, draws),
            "td_auc": np.mean(list(aucs.values()) or [np.full(1, np.nan)], axis=0),
            "hazard_ratio": hazard_ratio(outcomes, outcomes.risk > cutoffs_of(cases), draws),
        } | aucs

    def cautions(self, predictions: pd.DataFrame) -> list[str]:
        said = []
        for split, rows in predictions.groupby("split", sort=False):
            rows = rows.drop_duplicates(["patient", "fold"] if split == "val" else "patient")
            events = pd.Series(times_and_events(rows)[1]).groupby(rows["fold"].to_numpy() * (split == "val")).sum()
            if events.min() < _FEW_EVENTS[str(split)]:
                where = " in at least one fold" * (len(events) > 1)
                so = "what was chosen on it is partly luck" if split == "val" else "its scores are uncertain"
                said.append(f"The {SPLIT_TITLES[str(split)]} set has few events ({events.min()}){where}, so {so}.")
        if np.isnan(cutoffs_of(predictions)).all():
            said.append("No validation patients gave a cut between high and low risk, so there is no hazard ratio.")
        return said

    def tables(self, cases: pd.DataFrame) -> dict[str, pd.DataFrame]:
        time, event, is_high = _risk_groups(cases)
        statistic, p = log_rank(time, event, is_high)
        row = {"high": is_high.sum(), "low": (~is_high).sum()}
        row |= {"high_events": event[is_high].sum(), "low_events": event[~is_high].sum()}
        return {"logrank": pd.DataFrame([row | {"chi_squared": statistic, "p": p}])}

    def plots(self, cases: pd.DataFrame) -> list[Plot]:
        time, event, is_high = _risk_groups(cases)
        sides = {"low risk": ~is_high, "high risk": is_high} if is_high.any() else {"all": ~is_high}
        groups = {name: life_table(time[side], event[side]) for name, side in sides.items() if side.any()}
        return [SurvivalCurves(title="Kaplan-Meier curves", groups=groups, p=log_rank(time, event, is_high)[1])]

    def in_words(self, cases: pd.DataFrame) -> list[str]:
        groups = np.select(
            [cases["risk"] > cutoffs_of(cases), cases["risk"] <= cutoffs_of(cases)], ["high ", "low "], ""
        )
        return [f"{group}risk {risk:z.2f}" for group, risk in zip(groups, cases["risk"], strict=True)]

    def review(self, cases: pd.DataFrame) -> pd.DataFrame:
        """The highest and the lowest risks come first."""
        (time, event), rank = times_and_events(cases), cases.groupby("fold")["risk"].rank(pct=True)
        said = [f"{'event' if had else 'censored'} at {at:g}" for at, had in zip(time, event, strict=True)]
        outcome = np.where(rank > 0.5, "Higher risk", "Lower risk")
        cases = cases.assign(caption=said + cases["risk"].map("; risk {:.2f}".format), outcome=outcome)
        return cases.iloc[np.argsort(-np.abs(rank.to_numpy() - 0.5), kind="stable")]

    def breakdown(self) -> list[pd.DataFrame]:
        names = {f"At {at:g}": f"td_auc_{at:g}" for at in self.horizons}
        return [pd.DataFrame([names]).rename_axis(columns="time-dependent AUC")] * bool(names)


def _risk_groups(cases: pd.DataFrame) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return times, events and whether the risk is high. A patient counts once, by the mean over seeds and folds."""
    above = cases.assign(above=cases["risk"] - cutoffs_of(cases))
    persons = above.groupby(["patient", "label"], as_index=False)["above"].mean()
    return *times_and_events(persons), (persons["above"] > 0).to_numpy()
