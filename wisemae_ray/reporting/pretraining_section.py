"""The page's account of one pretraining."""

from functools import partial

import pandas as pd
from matplotlib.figure import Figure
from upath import UPath

from wisemae_ray.evaluation.stored import fields_of, read_columns
from wisemae_ray.pretraining.job import COLOUR, ENCODER, PROBE_SUMMARY, PROBE_TABLE
from wisemae_ray.reporting.blocks import (
    Alert,
    Cell,
    PageBlock,
    Picture,
    Row,
    Text,
    TextTable,
    capitalised,
    data_uri,
    nouns_for,
    with_interval,
)
from wisemae_ray.reporting.figures import kept_figure
from wisemae_ray.reporting.plots import COLOURS, draw_loss, loss_table
from wisemae_ray.workspace.files import read_json
from wisemae_ray.workspace.inventory import Entry


def pretraining_blocks(entry: Entry) -> list[PageBlock]:
    def table(name: str, *columns: str) -> pd.DataFrame | None:
        return read_columns(entry.folder / name, numbers=columns) if (entry.folder / name).exists() else None

    history = table("history.csv", "step", "loss", "tiles_per_second")
    if history is None or history.empty:
        return [Text("No step has been taken yet.")]
    first, last = history["loss"].iloc[0], history["loss"].tail(max(1, len(history) // 100)).mean()
    summary = (
        f"{history['step'].iloc[-1]:,} steps at {history['tiles_per_second'].median():,.0f} tiles a second. "
        f"The loss went from {first:.3f} to {last:.3f}."
    )
    if (path := entry.folder / "slides.csv").exists():
        slides = read_columns(path, ["slide_id", "patient"])
        rows, groups = nouns_for(slides["slide_id"])
        summary += f" The encoder sees {len(slides):,} {rows} of {slides['patient'].nunique():,} {groups}."
    losses = loss_table(history, table("validation.csv", "step", "loss"))
    caption = "Validation patients are pretrained on too; test patients are not."
    pictures = [kept_figure(entry.folder, "loss", "Loss", losses, draw_loss, caption)]
    if (path := entry.folder / "reconstructions.png").exists():
        pictures.append(
            Picture(
                data_uri(path.read_bytes(), "png"),
                "Reconstructions",
                "Tiles, what the encoder sees of them, and what the decoder makes of that.",
            )
        )
    probed = _probe_blocks(entry.folder) if (entry.folder / PROBE_SUMMARY).exists() else []
    return [Text(summary), *probed, Row(pictures)]


def _probe_blocks(folder: UPath) -> list[PageBlock]:
    """Set the encoder beside its starting weights and beside colour, by the probe that ran while it trained."""
    with fields_of(folder / PROBE_SUMMARY):
        summary = read_json(folder / PROBE_SUMMARY)
        titles, judge, about, warning = (summary[name] for name in ("titles", "metric", "about", "warning"))
    scores = read_columns(folder / PROBE_TABLE, ["step", "model", "metric"], ["step", "value", "low", "high"])
    last = int(scores["step"].max())
    names = {(ENCODER, last): f"After {last:,} steps", (ENCODER, 0): "Starting weights", (COLOUR, 0): "Colour alone"}
    cells = {
        (row.model, row.step, row.metric): with_interval(row.value, row.low, row.high) for row in scores.itertuples()
    }
    rows: list[list[Cell | str]] = [
        [name, *(cells[*key, metric] for metric in titles)] for key, name in names.items() if (*key, judge) in cells
    ]
    header = ["Features", *map(capitalised, titles.values())]
    draw = partial(_draw_probe, title=titles[judge])
    caption = f"{about} It chooses its penalty there too, so all its figures are a little optimistic."
    return [
        *[Alert(warning)] * bool(warning),
        TextTable("What pretraining added, on validation", header, rows),
        Row([kept_figure(folder, "probe", "Probe", scores[scores["metric"] == judge], draw, caption)]),
    ]


def _draw_probe(figure: Figure, scores: pd.DataFrame, title: str) -> None:
    figure.set_size_inches(4.2, 2.9)
    axes, own = figure.subplots(), scores[scores["model"] == ENCODER]
    axes.plot(own["step"], own["value"], linewidth=1.3, marker="o", markersize=3, label="encoder")
    axes.fill_between(own["step"], own["low"], own["high"], alpha=0.15, linewidth=0)
    for row, colour in zip(scores[scores["step"] == 0].itertuples(), COLOURS[1:], strict=False):
        label = "starting weights" if row.model == ENCODER else "colour alone"
        axes.axhline(row.value, color=colour, linewidth=1, linestyle="--", label=label)
    axes.set(xlabel="step", ylabel=f"validation {title}")
    figure.legend(loc="outside upper center", ncols=3, columnspacing=1, handlelength=1.5)
