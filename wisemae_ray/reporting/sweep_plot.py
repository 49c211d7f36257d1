"""A sweep's ranking as a picture."""

import pandas as pd
from upath import UPath

from wisemae_ray.reporting.plots import COLOURS, chart, shortened
from wisemae_ray.workspace.files import atomic_file

MOST_ROWS = 40


def write_sweep_plot(path: UPath, ranking: pd.DataFrame) -> None:
    """Draw the best rows' AUC on validation and test, with intervals, as a PNG."""
    rows = ranking.head(MOST_ROWS)
    several_models = rows["model"].nunique() > 1
    names = [
        shortened(f"{variant} / {model}" if several_models else str(variant), 70)
        for variant, model in zip(rows["variant"], rows["model"], strict=True)
    ]
    places = range(len(rows))
    with chart(6 + 0.07 * max(map(len, names)), 1.1 + 0.28 * len(rows)) as figure:
        panels = figure.subplots(1, 2, sharex=True, sharey=True)
        titles = {"val_auc": "Validation AUC, which ranks them", "test_auc": "Test AUC"}
        for axes, (column, title), colour in zip(panels, titles.items(), COLOURS, strict=False):
            axes.hlines(places, rows[f"{column}_low"], rows[f"{column}_high"], color=colour, alpha=0.45, linewidth=2.5)
            axes.plot(rows[column], places, "o", color=colour, markersize=5)
            axes.set(title=title, xlabel="with its 95% interval")
        panels[0].set_yticks(places, names)
        panels[0].set_ylim(len(rows) - 0.5, -0.5)
        if len(ranking) > len(rows):
            figure.suptitle(f"The best {len(rows)} of {len(ranking):,}")
        with atomic_file(path) as partial:
            figure.savefig(partial, format="png", dpi=160)
