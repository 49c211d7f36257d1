"""The page's accounts of sweeps, of predictions for new slides, and of the stages themselves."""

import yaml

from wisemae_ray.cohort.records import counted
from wisemae_ray.console import duration
from wisemae_ray.reporting.blocks import (
    MOST_ROWS,
    Alert,
    Block,
    Code,
    Fold,
    Picture,
    Table,
    Text,
    data_uri,
    text_table,
    with_interval,
)
from wisemae_ray.reporting.scores_section import METRICS, comparison_blocks, figures_of
from wisemae_ray.workspace.files import read_table
from wisemae_ray.workspace.inventory import Entry

_RANKING = {"val_auc": "Validation AUC", "test_auc": "Test AUC", "test_accuracy": "Test accuracy"}


def sweep_blocks(entry: Entry) -> list[Block]:
    ranking = read_table(entry.folder / "ranking.csv")
    rows = [
        [
            row["variant"],
            row["model"],
            *(with_interval(row[name], row[f"{name}_low"], row[f"{name}_high"]) for name in _RANKING),
        ]
        for _, row in ranking.head(MOST_ROWS).iterrows()
    ]
    failures = entry.table("failures.csv")
    return [
        *(
            []
            if failures is None
            else [Alert(f"The variant {name} failed. {why}") for name, why in failures.to_numpy()]
        ),
        Picture(data_uri((entry.folder / "plot.png").read_bytes(), "png"), "Ranking"),
        Table("Best on validation first", ["Variant", "Model", *_RANKING.values()], rows, text_columns=2),
        *comparison_blocks(entry),
    ]


def prediction_blocks(entry: Entry) -> list[Block]:
    predictions = read_table(entry.folder / "predictions.csv")
    unfamiliar = predictions["slide_id"][predictions["unfamiliar"]].tolist()
    blocks: list[Block] = [
        *map(Alert, counted("New slides unlike the training slides, whose predictions mean little", unfamiliar))
    ]
    if (metrics := entry.table("metrics.csv")) is not None:
        figures = figures_of(metrics)
        groups = metrics[["model", "split"]].drop_duplicates().to_numpy()
        rows = [[model, *(figures[model, split, name] for name in METRICS)] for model, split in groups]
        blocks.append(Table("Against the given labels", ["Model", *METRICS.values()], rows))
    return [*blocks, text_table("Predictions", predictions)]


def stage_blocks(entry: Entry) -> list[Block]:
    record = entry.record
    state = duration(record["seconds"]) if entry.is_finished else "unfinished"
    versions = ", ".join(f"{name} {version}" for name, version in record["versions"].items())
    settings = yaml.safe_dump(
        record["settings"], sort_keys=False, allow_unicode=True, default_flow_style=None, width=100
    )
    lines = settings.splitlines()
    shown = "\n".join(lines if len(lines) <= MOST_ROWS else [*lines[:MOST_ROWS], "… the rest is in settings.json"])
    return [Fold(f"{entry.kind}/{entry.key}", [Code(shown), Text(versions)], aside=state)]
