"""`sweep`: vary settings, judge each variant, and rank them on validation."""

from collections.abc import Mapping, Sequence

import pandas as pd
from upath import UPath

from wisemae_ray.commands.preflight import check_studies
from wisemae_ray.commands.summary import interval, record_latest
from wisemae_ray.config.root import Config
from wisemae_ray.config.variants import Variant, expand
from wisemae_ray.console import log
from wisemae_ray.evaluation.comparison import compare
from wisemae_ray.evaluation.metrics import RANKED_BY
from wisemae_ray.stages.judging import judge
from wisemae_ray.stages.study import Study, open_studies
from wisemae_ray.workspace.files import read_table, unless_read_only, write_table
from wisemae_ray.workspace.keys import Result

ALGORITHM_VERSION = 1

Scored = tuple[Variant, Study, UPath]


def run_sweep(config: Config) -> tuple[UPath, list[Study]]:
    variants = expand(config)
    studies = open_studies([variant.config for variant in variants])
    check_studies(studies, config.sweep.score_by)
    log.info("Sweep of %s variants", len(variants))
    by_method = [judge(studies, how) for how in config.sweep.score_by]
    scored = [
        (variant, study, results[study])
        for variant, study in zip(variants, studies, strict=True)
        for results in by_method
        if study in results
    ]
    errors = {variant.name: study.error for variant, study in zip(variants, studies, strict=True) if study.error}
    for name, error in errors.items():
        log.error("Variant %s failed. %s", name, error)
    if not scored:
        raise next(iter(errors.values()))

    decided_by = {
        "version": ALGORITHM_VERSION,
        "results": [[variant.name, folder.parent.name, folder.name] for variant, _, folder in scored],
        "failed": sorted(errors),
    }
    result = Result(studies[0].out, "sweeps", "-".join(variants[0].columns), decided_by)
    if not (result.folder / "results.csv").exists():
        with result.working():
            _write_results(result.folder, scored, errors, config.seed)
    _log_ranking(read_table(result.folder / "ranking.csv"))
    with unless_read_only():
        record_latest(studies, [result.folder, *(folder for _, _, folder in scored)])
    return result.folder, studies


def _write_results(folder: UPath, scored: Sequence[Scored], errors: Mapping[str, Exception], seed: int) -> None:
    from wisemae_ray.reporting.sweep_plot import write_sweep_plot

    tables = [(variant, result, _table(study, result, "metrics")) for variant, study, result in scored]
    ranking = _rank(tables)
    place = {(row.variant, row.model): row.Index for row in ranking.itertuples()}
    results = pd.concat(
        [
            pd.DataFrame(variant.columns, index=metrics.index).join(
                metrics.assign(place=[place[variant.name, model] for model in metrics.model])
            )
            for variant, _, metrics in tables
        ]
    )
    write_table(folder / "ranking.csv", ranking)
    write_table(folder / "comparisons.csv", _against_the_best(scored, ranking, seed))
    if errors:
        write_table(
            folder / "failures.csv", pd.DataFrame({"variant": errors.keys(), "reason": map(str, errors.values())})
        )
    write_sweep_plot(folder / "plot.png", ranking)
    write_table(folder / "results.csv", results.sort_values("place", kind="stable").drop(columns="place"))


def _table(study: Study, result: UPath, name: str) -> pd.DataFrame:
    """A probe and a fine-tuning each have a colour control, and a variant's models need names of their own."""
    table = read_table(result / f"{name}.csv")
    clashes = result.parent.name == "finetunes" and "probe" in study.config.sweep.score_by
    return table.replace({"model": {"colour": "colour (finetune)"}}) if clashes else table


def _rank(tables: Sequence[tuple[Variant, UPath, pd.DataFrame]]) -> pd.DataFrame:
    rows = []
    for variant, result, metrics in tables:
        for model, of_model in metrics.groupby("model", sort=False):
            row = {"variant": variant.name, "model": model}
            figures = of_model.set_index(["split", "metric"])
            for split in ("val", "test"):
                for metric in RANKED_BY:
                    found = figures.loc[(split, metric)]
                    name = f"{split}_{metric}"
                    row |= {name: found["value"], f"{name}_low": found["low"], f"{name}_high": found["high"]}
            rows.append(row | {"result": f"{result.parent.name}/{result.name}"})
    ranking = pd.DataFrame(rows).sort_values([f"val_{metric}" for metric in RANKED_BY], ascending=False, kind="stable")
    return ranking.reset_index(drop=True).assign(rank=lambda table: table.index + 1)


def _against_the_best(scored: Sequence[Scored], ranking: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Compare each row with the one that validation ranks first, on the slides that both were tested on."""
    predictions = []
    patients: dict[str, str] = {}
    for variant, study, result in scored:
        table = _table(study, result, "predictions")
        tested = table[table.split == "test"]
        predictions.append(tested.assign(model=f"{variant.name} / " + tested.model))
        patients |= zip(study.splits.slide_id, study.splits.patient, strict=True)
    best = ranking.iloc[0]
    return compare(pd.concat(predictions, ignore_index=True), patients, seed, against=f"{best.variant} / {best.model}")


def _log_ranking(ranking: pd.DataFrame) -> None:
    def figures(name: str) -> list[str]:
        columns = {name: "value", f"{name}_low": "low", f"{name}_high": "high"}
        return [interval(row) for _, row in ranking.rename(columns=columns).iterrows()]

    shown = ranking[["rank", "variant", "model"]].assign(
        **{
            "validation AUC": figures("val_auc"),
            "test AUC": figures("test_auc"),
            "test accuracy": figures("test_accuracy"),
        }
    )
    log.info("%s", shown.to_string(index=False))
