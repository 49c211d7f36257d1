"""Put the report together. A part that cannot be read is named on the page, and the rest still shows."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial

import jinja2

from wisemae_ray.console import log, some
from wisemae_ray.reporting.attention_section import attention_blocks
from wisemae_ray.reporting.blocks import Alert, Block, Cell, Fold, Text, nouns_for
from wisemae_ray.reporting.cohort_section import cohort_blocks
from wisemae_ray.reporting.other_sections import prediction_blocks, stage_blocks, sweep_blocks
from wisemae_ray.reporting.pretraining_section import pretraining_blocks
from wisemae_ray.reporting.scores_section import figures_of, ranked_models, score_blocks
from wisemae_ray.reporting.selection_section import selection_blocks
from wisemae_ray.workspace.files import read_table
from wisemae_ray.workspace.inventory import LAST_FILE, Entry, Inventory

MOST_IN_FULL = 6  # Results of one section. The others are listed among the stages.
_TITLES = {
    "mil": "Slide classifiers",
    "probes": "Linear probe",
    "finetunes": "Fine-tuning",
    "encoders": "Encoder",
    "sweeps": "Sweep",
    "predictions": "New slides",
}
_JUDGED = ("mil", "probes", "finetunes")
_CANNOT_SHOW = "The report cannot show"
_UNREADABLE = (OSError, ValueError, LookupError)


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]


def render_page(inventory: Inventory) -> tuple[str, bool]:
    """Return the page, and whether all its parts could be read."""
    sections = [
        Section("Sweeps", _folds(inventory.of("sweeps"), sweep_blocks)),
        Section("Results", _folds(inventory.of(*_JUDGED), score_blocks)),
        Section("Attention", _guarded("attention", partial(attention_blocks, inventory))),
        Section("Predictions", _folds(inventory.of("predictions"), prediction_blocks)),
        Section("Cohort", _guarded("the cohort", partial(cohort_blocks, inventory))),
        Section("Slides", _guarded("the slides", partial(selection_blocks, inventory))),
        Section("Pretraining", _folds(inventory.of("encoders"), pretraining_blocks, also_unfinished=True)),
        Section("Stages", _stages(inventory)),
    ]
    alerts = [text for section in sections for text in _alerts(section.blocks)]
    if (inventory.out / "synthetic" / "labels.csv").exists():
        alerts.insert(
            0, "The demo's slides are synthetic. They show that the software works, and nothing about pathology."
        )
    if unfinished := [f"{entry.kind}/{entry.key}" for entry in inventory.entries if not entry.is_finished]:
        alerts.append(f"Still running, or stopped before the end: {some(unfinished)}.")
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("wisemae_ray.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = templates.get_template("page.html").render(
        name=inventory.out.name,
        written=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        headlines=_headlines(inventory),
        alerts=list(dict.fromkeys(alerts)),
        sections=[section for section in sections if section.blocks],
    )
    return page, _CANNOT_SHOW not in page


def _stages(inventory: Inventory) -> list[Block]:
    entries = (entry for kind in LAST_FILE for entry in inventory.of(kind))
    return [block for entry in entries for block in _guarded(entry.key, partial(stage_blocks, entry))]


def _guarded(what: str, make: Callable[[], list[Block]]) -> list[Block]:
    try:
        return make()
    except _UNREADABLE as error:
        problem = f"{_CANNOT_SHOW} {what}, whose files are missing or damaged ({type(error).__name__}: {error})."
        log.warning("%s", problem)
        return [Alert(problem)]


def _folds(entries: list[Entry], make: Callable[[Entry], list[Block]], also_unfinished: bool = False) -> list[Block]:
    """Give each result a fold. The first of each kind is open."""
    entries = [entry for entry in entries if entry.is_finished or also_unfinished]
    first = {entry.kind: entry for entry in reversed(entries)}
    shown = [entry for at, entry in enumerate(entries) if at < MOST_IN_FULL or entry is first[entry.kind]]
    blocks: list[Block] = [
        Fold(
            ": ".join(filter(None, [_TITLES[entry.kind], entry.variant])),
            _guarded(entry.key, partial(make, entry)),
            aside=entry.key + " · unfinished" * (not entry.is_finished) + " · from an earlier command" * _is_old(entry),
            is_open=entry is first[entry.kind],
        )
        for entry in shown
    ]
    if len(shown) < len(entries):
        blocks.append(Text(f"{len(entries) - len(shown):,} more are listed under Stages."))
    return blocks


def _is_old(entry: Entry) -> bool:
    return entry.is_finished and not entry.is_latest and entry.kind != "predictions"


def _alerts(blocks: Sequence[Block]) -> Iterator[str]:
    for block in blocks:
        if isinstance(block, Alert):
            yield block.text
        elif isinstance(block, Fold) and block.is_open:
            yield from _alerts(block.blocks)


def _headlines(inventory: Inventory) -> dict[str, Cell]:
    headlines = {}
    with suppress(*_UNREADABLE):  # Their sections say what is wrong.
        if (cohort := inventory.cohort()) is not None:
            rows, groups = nouns_for(cohort["slide_id"])
            headlines[groups.title()] = Cell(f"{cohort['patient'].nunique():,}", f"{len(cohort):,} {rows}")
            if classes := sorted(set(cohort["label"].dropna())):
                headlines["Classes"] = Cell(str(len(classes)), some(classes, 4))
        if entry := next((entry for entry in inventory.of(*_JUDGED) if entry.is_finished), None):
            metrics = read_table(entry.folder / "metrics.csv")
            figures, model = figures_of(metrics), ranked_models(metrics)[0]
            name = " / ".join(filter(None, [entry.variant, model]))
            headlines[f"Test AUC, {name}"] = figures[model, "test", "auc"]
            headlines[f"Test accuracy, {name}"] = figures[model, "test", "accuracy"]
    return headlines
