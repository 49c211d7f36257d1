"""From predictions to the tables of a result. Reruns import this, so it loads nothing heavy."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import pandas as pd
from upath import UPath

from wisemae_ray.console import log
from wisemae_ray.evaluation.bootstrap import DRAWS_OF_A_PART, ENSEMBLE, Estimates, estimate
from wisemae_ray.evaluation.cases import RUN, by_patient, divided, ensembled, scored_cases, with_cutoffs
from wisemae_ray.evaluation.comparison import compare
from wisemae_ray.evaluation.gains import gains
from wisemae_ray.evaluation.stored import StoredScores, controls_among, interval
from wisemae_ray.targets.target import SPLIT_TITLES, Target, reported_split
from wisemae_ray.workspace.files import write_json, write_table

SPLIT_COLUMNS = ["slide_id", "patient", "label", "fold", "split"]
_METRIC_COLUMNS = ["model", "split", "metric", "value", "low", "high", "target"]


def prediction_table(
    model: str, seed: int, rows: pd.DataFrame, target: Target, estimates: pd.DataFrame
) -> pd.DataFrame:
    """Return rows of predictions.csv for some rows of a splits table and the target's estimates of them."""
    cases = {name: rows[name].to_numpy() for name in ("fold", "split", "slide_id", "label")}
    table = pd.DataFrame({"model": model, "seed": seed, **cases, **target.observed(rows)})
    return table.join(estimates.reset_index(drop=True)).assign(target=target.name, patient=rows["patient"].to_numpy())


def score(predictions: pd.DataFrame, target: Target, seed: int) -> pd.DataFrame:
    """Return metrics.csv for some rows of predictions.csv."""
    tables = _tables(with_cutoffs(target.conform(predictions), target), target, seed, None)
    return next(table for name, table in tables if name == "metrics")


def evaluate(folder: UPath, predictions: pd.DataFrame, target: Target, seed: int, cutoff: float | None = None) -> None:
    """Write the scores of one target's rows of predictions.csv, at a frozen `cutoff` if one is given."""
    _write_tables(folder, [(target, with_cutoffs(target.conform(predictions), target, cutoff))], seed, None)


def write_scores(
    folder: UPath,
    predictions: pd.DataFrame,
    splits: pd.DataFrame,
    targets: Sequence[Target],
    seed: int,
    subgroups: pd.DataFrame | None = None,
) -> None:
    """Write the tables of a result that was trained on `splits`.

    Args:
        splits: A row for each target, slide and fold. With one target, the column `target` may be left out.
        subgroups: `slide_id`, as `predictions` has it, a column of text for each way to divide the cases, and
            `target` if a row is for one target alone.
    """
    if "event" in predictions:  # Other targets' blanks would make it 1.0 and 0.0.
        predictions = predictions.astype({"event": "Int64"})
    write_table(folder / "predictions.csv", predictions)
    write_table(folder / "splits.csv", splits[SPLIT_COLUMNS].assign(target=splits.get("target", targets[0].name)))
    own = [(target, target.conform(predictions[predictions["target"] == target.name])) for target in targets]
    _write_tables(folder, [(target, with_cutoffs(rows, target)) for target, rows in own], seed, subgroups)


def log_metrics(folder: UPath) -> None:
    """Say each model's headline scores, the best on validation first, what the slides add, and what limits them."""
    if not (each := StoredScores(folder).each()):
        log.info("All patients were trained on, so there are no scores.")
    for scores in each:
        log.info("Scores for %s, with 95%% intervals in brackets:", scores.target.name)
        for split in scores.reported_splits:
            where = SPLIT_TITLES[split] + ", by patient" * scores.joins_slides
            for model in scores.models_on(split):
                shown = (f"{m.name} {interval(*scores.headline(model, split, m.name))}" for m in scores.shown(split))
                first = scores.shown(split)[0].name
                alone = f". One seed alone: {first} {spread}" if (spread := scores.spread(model, split, first)) else ""
                name = model + " (control)" * (model in scores.controls)
                log.info("%s, %s: %s%s", name, where, ", ".join(shown), alone)
            for gain in gains(scores, split):
                gap = f"{scores.shown(split)[0].name} {interval(gain.difference, gain.low, gain.high, '+z.3f')}"
                log.info("%s minus %s, %s: %s. %s", gain.model, gain.against, where, gap, gain.verdict)
        for caution in [*scores.cautions, *map(scores.about, scores.ranking.cautions)]:
            log.warning("%s", caution)


def _write_tables(
    folder: UPath, predictions: Sequence[tuple[Target, pd.DataFrame]], seed: int, subgroups: pd.DataFrame | None
) -> None:
    """metrics.csv comes last, so it marks a result as finished."""
    tables = defaultdict(list)
    for target, rows in predictions:
        for name, table in _tables(rows, target, seed, subgroups):
            tables[name].append(table.assign(target=target.name))
    descriptions = [target.description() for target, _ in predictions]
    write_json(folder / "target.json", descriptions if len(descriptions) > 1 else descriptions[0])
    for name in sorted(tables, key="metrics".__eq__):
        write_table(folder / f"{name}.csv", pd.concat(tables[name]))


def _tables(
    predictions: pd.DataFrame, target: Target, seed: int, subgroups: pd.DataFrame | None
) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield one target's rows of each file, by the file's stem."""
    cases = scored_cases(predictions, target)
    estimates = estimate(cases, target, seed)
    metrics, tested = _metrics_table(estimates, target), cases[cases["split"] == reported_split(cases)]
    seeds = tested.groupby("model", sort=False)["seed"].nunique()
    if (has_seeds := tested["model"].isin(seeds.index[seeds > 1])).any():
        shipped = ensembled(tested, target)
        of_shipped = {key: found for key, found in estimates.items() if key[1] == reported_split(cases)}
        of_shipped |= estimate(ensembled(tested[has_seeds], target), target, seed)
        yield "metrics", pd.concat([metrics, _of_ensemble(_metrics_table(of_shipped, target))], ignore_index=True)
        for number, rows in tested[has_seeds].groupby("seed"):
            alone = _metrics_table(estimate(rows, target, seed, draws=1), target)
            yield "seeds", _keyed({"seed": number}, alone.drop(columns=["low", "high"]))
    else:
        yield "metrics", metrics
    yield "comparisons", compare(cases, seed=seed, target=target, estimated=estimates)
    if has_seeds.any():
        yield "comparisons", _of_ensemble(compare(shipped, seed=seed, target=target, estimated=of_shipped))
    own = cases[~cases["model"].isin(controls_among(list(cases["model"].unique())))]  # A control may well be poor.
    yield "cautions", pd.DataFrame({"caution": target.cautions(ensembled(own, target)) if len(own) else []})
    cutoffs = predictions.drop_duplicates(RUN).dropna(subset="cutoff").assign(target=target.name)
    yield "cutoffs", cutoffs[["target", *RUN, "cutoff"]]
    for level, units in (("slide", cases), ("patient", by_patient(cases, target))):
        for (model, split), rows in units.groupby(["model", "split"], sort=False):
            for name, table in target.tables(rows).items():
                yield name, _keyed({"model": model, "split": split, "level": level}, table)

    def of_part(rows: pd.DataFrame) -> pd.DataFrame:
        return _metrics_table(estimate(rows, target, seed, DRAWS_OF_A_PART), target)

    for fold, rows in predictions.groupby("fold"):
        yield "folds", _keyed({"fold": fold}, metrics if len(rows) == len(cases) else of_part(rows))
    if subgroups is not None:
        tested = cases[cases["split"] != "val"] if (cases["split"] != "val").any() else cases
        for keys, rows in divided(tested, subgroups, target):
            table = of_part(rows)
            patients = table["split"].map(rows.groupby("split")["patient"].nunique())
            yield "subgroups", _keyed(keys, table.assign(patients=patients))


def _metrics_table(estimates: Estimates, target: Target) -> pd.DataFrame:
    rows = [
        (*key, metric, found.value, *found.interval(), target.name)
        for key, by_metric in estimates.items()
        for metric, found in by_metric.items()
    ]
    return pd.DataFrame(rows, columns=_METRIC_COLUMNS)


def _of_ensemble(table: pd.DataFrame) -> pd.DataFrame:
    return table.assign(metric=[ENSEMBLE + name for name in table["metric"]])


def _keyed(keys: Mapping[str, object], table: pd.DataFrame) -> pd.DataFrame:
    return table.assign(**keys)[[*keys, *table]]
