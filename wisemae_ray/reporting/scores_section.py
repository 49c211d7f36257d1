"""The page's account of how well classifiers did: tables with intervals, ROC curves and confusion matrices."""

from collections.abc import Mapping

import pandas as pd

from wisemae_ray.cohort.records import counted
from wisemae_ray.evaluation.bootstrap import PROBABILITY_PREFIX, classes_of
from wisemae_ray.evaluation.metrics import RANKED_BY, lacking_classes
from wisemae_ray.reporting.blocks import (
    Alert,
    Block,
    Cell,
    Fold,
    Heading,
    Picture,
    Row,
    Table,
    Text,
    counts_table,
    data_uri,
    nouns_for,
    text_table,
    with_interval,
)
from wisemae_ray.reporting.plots import classifier_curves, roc_curves
from wisemae_ray.workspace.files import read_table
from wisemae_ray.workspace.inventory import Entry

METRICS = {"auc": "AUC", "accuracy": "Accuracy", "balanced_accuracy": "Balanced accuracy", "f1": "Macro F1"}
_BY_CLASS = {"auc": "AUC", "recall": "Sensitivity", "precision": "Precision", "f1": "F1"}
_FEW_PATIENTS = 30
_MOST_ROC_CLASSES = 12
_REMARKS = {
    "test_patients_seen_by_encoder": "Test patients that the encoder was pretrained on, which flatters these scores",
    "encoders_of_unknown_patients": "Encoders that could not be checked for having seen the test patients",
    "failed_slides": "Labelled slides that these scores leave out because they could not be read",
    "empty_slides": "Labelled slides that these scores leave out because they show no tissue",
}

Figures = Mapping[tuple[str, str, str], Cell]  # By model, split and metric.


def figures_of(metrics: pd.DataFrame) -> Figures:
    rows = metrics[["model", "split", "metric", "value", "low", "high"]].itertuples(index=False)
    return {(model, split, metric): with_interval(*numbers) for model, split, metric, *numbers in rows}


def ranked_models(metrics: pd.DataFrame) -> list[str]:
    validation = metrics[metrics["split"] == "val"].pivot(index="model", columns="metric", values="value")
    table = validation.reindex(index=metrics["model"].unique(), columns=RANKED_BY)
    return table.sort_values(RANKED_BY, ascending=False, kind="stable").index.tolist()


def score_blocks(entry: Entry) -> list[Block]:
    metrics, predictions, splits = (
        read_table(entry.folder / f"{name}.csv") for name in ("metrics", "predictions", "splits")
    )
    figures, models = figures_of(metrics), ranked_models(metrics)
    tested = predictions[predictions["split"] == "test"]
    patients = splits["patient"][splits["split"] == "test"].nunique()
    rows, groups = nouns_for(splits["slide_id"])
    remarks = entry.record["settings"].get("remarks", {})
    blocks: list[Block] = [Alert(f"{text}: {remarks[name]:,}.") for name, text in _REMARKS.items() if remarks.get(name)]
    if (left_out := entry.table("left_out.csv")) is not None:
        what = "Labelled slides that these scores leave out because their feature files are empty"
        blocks += map(Alert, counted(what, left_out["slide_id"].tolist()))
    blocks += map(Alert, lacking_classes(predictions))
    if patients < _FEW_PATIENTS:
        blocks.append(
            Alert(f"The test set has only {patients} {groups}. Even a narrow interval says little about new ones.")
        )

    def table(caption: str, split: str, prefix: str = "") -> Table:
        return Table(
            caption,
            ["Model", *METRICS.values()],
            [[model, *(figures[model, split, prefix + name] for name in METRICS)] for model in models],
        )

    seeds, folds = tested["seed"].nunique(), tested["fold"].nunique()
    blocks += [
        table(f"Test set: {tested['slide_id'].nunique():,} {rows} of {patients:,} {groups}", "test"),
        Text(
            f"Intervals are 95% bootstrap intervals over {groups}, and leave out the variance of pretraining."
            + f" Figures are means over {seeds} seeds." * (seeds > 1)
            + f" The {folds} folds are pooled." * (folds > 1)
            + " Models are in the order of their validation AUC." * (len(models) > 1)
        ),
        Row([*_roc(tested), *_confusions(entry, models[:1])]),
    ]
    by_class: list[list[Cell | str]] = [
        [model, label, *(figures[model, "test", f"{name}_{label}"] for name in _BY_CLASS)]
        for model in models
        for label in classes_of(predictions)
    ]
    more: list[Block] = [
        table(f"Test set, by {groups[:-1]}", "test", "patient_"),
        table("Validation set", "val"),
        Table(
            "Test set, each class against the rest", ["Model", "Class", *_BY_CLASS.values()], by_class, text_columns=2
        ),
        *comparison_blocks(entry),
        Row(_confusions(entry, models[1:])),
    ]
    if (history := entry.table("history.csv")) is not None and "val_loss" in history:
        if entry.kind == "finetunes":
            history = history.assign(model="finetune")
        more.append(
            Picture(data_uri(classifier_curves(history), "svg+xml"), "Training", "A line for each seed and fold.")
        )
    if (search := entry.table("search.csv")) is not None:
        more += [Heading("Search"), text_table("Trials, judged on validation", search)]
    return [*blocks, Fold(f"By {groups[:-1]}, by class, validation and comparisons", more)]


def comparison_blocks(entry: Entry) -> list[Block]:
    comparisons = entry.table("comparisons.csv")
    if comparisons is None or comparisons.empty:
        return []
    tested = comparisons[(comparisons["split"] == "test") & (comparisons["metric"] == "auc")]
    rows = [
        [
            row.model,
            row.against,
            with_interval(row.difference, row.low, row.high, signed=True),
            f"{row.p:.3f}".replace("nan", "–"),
        ]
        for row in tested.itertuples()
    ]
    caption = "Paired differences in test AUC; p is not corrected for the number of comparisons"
    return [Table(caption, ["Model", "Against", "Difference", "p"], rows, text_columns=2)]


def _roc(tested: pd.DataFrame) -> list[Block]:
    classes, present = classes_of(tested), set(tested["label"])
    # With two classes, one curve is the other's mirror image.
    drawn = [label for label in (classes[1:] if len(classes) == 2 else classes) if label in present][:_MOST_ROC_CLASSES]
    if len(present) < 2:
        return []
    picture = roc_curves(tested, {label: PROBABILITY_PREFIX + label for label in drawn})
    return [Picture(data_uri(picture, "svg+xml"), "ROC curves on the test set")]


def _confusions(entry: Entry, models: list[str]) -> list[Block]:
    counts = read_table(entry.folder / "confusion.csv")
    counts = counts[(counts["split"] == "test") & (counts["level"] == "slide")]
    return [
        counts_table(
            f"Confusion of {model} on the test set",
            "True ↓  Predicted →",
            counts[counts["model"] == model].pivot(index="label", columns="prediction", values="count"),
            shaded=True,
        )
        for model in models
    ]
