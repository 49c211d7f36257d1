"""Charts. None uses pyplot, so drawing one neither needs a screen nor changes a notebook's settings."""

import io
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

COLOURS = [
    "#5b3a9e",
    "#d9622b",
    "#0f8b8d",
    "#c2367a",
    "#3b7dd8",
    "#7a9a01",
    "#b8860b",
    "#666666",
    "#8b4513",
    "#1b2a49",
    "#e28fb5",
]
_STYLE: dict[Any, Any] = {
    "axes.prop_cycle": cycler(color=COLOURS),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9a97a6",
    "axes.titlesize": 10,
    "axes.grid": True,
    "grid.color": "#eceaf1",
    "font.size": 9,
    "font.family": "sans-serif",
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    "svg.fonttype": "none",
    "svg.hashsalt": "wisemae",
    "text.parse_math": False,  # A label with dollar signs is text.
}
_MOST_POINTS = 1000


@contextmanager
def chart(width_in: float, height_in: float, kind: type[Figure] = Figure) -> Iterator[Figure]:
    """Yield an empty figure in our style. Save it before the block ends."""
    with mpl.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # A browser draws the text, with its own fonts.
        yield kind(figsize=(width_in, height_in))


def loss_curve(history: pd.DataFrame, validation: pd.DataFrame | None) -> bytes:
    """Draw the loss against the step, as SVG. A long run is averaged over spans of steps."""
    spans = history[["step", "loss"]].groupby(np.arange(len(history)) // -(-len(history) // _MOST_POINTS)).mean()
    with chart(5.2, 3.2) as figure:
        axes = figure.subplots()
        axes.plot(spans["step"], spans["loss"], linewidth=1.3, marker="." * (len(spans) == 1), label="training")
        if validation is not None and len(validation):
            axes.plot(validation["step"], validation["loss"], "o-", markersize=3, label="validation patients")
        axes.set(xlabel="step", ylabel="loss", ylim=(0, None))
        axes.legend()
        return _svg(figure)


def classifier_curves(history: pd.DataFrame) -> bytes:
    """Draw the validation loss of each model's runs against the epoch, as SVG."""
    with chart(5.6, 3.0) as figure:
        axes = figure.subplots()
        lines = {}
        for at, (model, runs) in enumerate(history.groupby("model", sort=False)):
            for _, run in runs.groupby(["seed", "fold"]):
                (lines[model],) = axes.plot(
                    run["epoch"], run["val_loss"], color=COLOURS[at % len(COLOURS)], linewidth=1
                )
        axes.set(xlabel="epoch", ylabel="validation loss", ylim=(0, None))
        figure.legend(lines.values(), lines.keys(), loc="outside right upper")
        return _svg(figure)


def roc_curves(predictions: pd.DataFrame, columns: Mapping[str, str]) -> bytes:
    """Draw each class against the rest, as SVG. `columns` has each class's column of probabilities."""
    across = min(len(columns), 3)
    down = -(-len(columns) // across)
    with chart(2.8 * across + 1.1, 2.9 * down) as figure:
        for at, (label, column) in enumerate(columns.items()):
            axes = figure.add_subplot(down, across, at + 1)
            _draw_roc(axes, predictions, label, column)
        figure.legend(*axes.get_legend_handles_labels(), loc="outside right upper")
        return _svg(figure)


def _draw_roc(axes: Axes, predictions: pd.DataFrame, label: str, column: str) -> None:
    from sklearn.metrics import roc_curve

    # Curves are averaged upright, so that the area beneath is the table's AUC: the mean over seeds.
    alarms = np.linspace(0, 1, 501)
    for model, rows in predictions.groupby("model", sort=False):
        curves = [roc_curve(run["label"] == label, run[column])[:2] for _, run in rows.groupby("seed")]
        found = np.mean([np.interp(alarms, *curve) for curve in curves], axis=0)
        axes.plot([0, *alarms], [0, *found], linewidth=1.6, label=model, clip_on=False)
    axes.plot([0, 1], [0, 1], ":", color="#9a97a6", linewidth=1)
    axes.set(xlim=(-0.02, 1), ylim=(0, 1.02), aspect="equal", xlabel="1 − specificity", ylabel="sensitivity")
    axes.set_title(shortened(label, 32))


def shortened(text: str, most: int) -> str:
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    return text if len(text) <= most else text[: most - 1] + "…"


def _svg(figure: Figure) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
    return file.getvalue()
