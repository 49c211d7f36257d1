"""One set of settings, resolved against the user's files: what every stage starts from."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import pandas as pd
from upath import UPath

from wisemae_ray.cohort.assembly import Cohort, load_cohort, patient_of
from wisemae_ray.cohort.discovery import find_slides
from wisemae_ray.cohort.overlap import shared_people
from wisemae_ray.cohort.splits import assign_splits, check_trainable
from wisemae_ray.cohort.tile_folders import load_tile_folder
from wisemae_ray.config.root import Config
from wisemae_ray.console import log, some
from wisemae_ray.errors import InputError, explained
from wisemae_ray.slides.survey import SlideSource, content_of, survey
from wisemae_ray.workspace.feature_sets import FeatureSet
from wisemae_ray.workspace.files import as_path
from wisemae_ray.workspace.ledger import SlideRecord


@dataclass(kw_only=True, eq=False)
class Study:
    """The stages fill in the fields below `encoders` as they finish."""

    config: Config
    out: UPath
    cohort: Cohort
    splits: pd.DataFrame
    # Makes the splits last. It waits until something trains, so that a false start fixes nothing.
    keep_splits: Callable[[], None]
    sources: dict[str, SlideSource]  # Empty when the rows are feature files or tile images.
    contents: dict[str, str]  # What tells each row's file from any other.
    transfer_sources: dict[str, SlideSource] | None  # The cohort of pretrain.slides.

    encoders: dict[int, str] = field(default_factory=dict)  # By fold.
    features: dict[int, list[FeatureSet]] = field(default_factory=dict)  # By fold, finest level first.
    failed: dict[str, str] = field(default_factory=dict)  # Slide ID to cause.
    empty: set[str] = field(default_factory=set)
    seen_test_patients: int = 0
    encoder_is_unchecked: bool = False
    error: Exception | None = None

    @property
    def folds(self) -> list[int]:
        return sorted(map(int, self.splits.fold.unique()))

    @property
    def pretrains(self) -> bool:
        return not (self.config.encoder or self.config.features)

    @property
    def packs_images(self) -> bool:
        """Whether pretraining would be on the images of a tile folder."""
        return bool(self.config.tile_folder) and self.transfer_sources is None

    @property
    def pretraining_sources(self) -> dict[str, SlideSource]:
        return self.sources if self.transfer_sources is None else self.transfer_sources

    def test_rows(self, fold: int) -> pd.DataFrame:
        rows = self.splits[(self.splits.fold == fold) & (self.splits.split == "test")]
        return rows.assign(content=rows.slide_id.map(self.contents))

    def pretraining_rows(self, fold: int) -> pd.DataFrame:
        """Return slide_id, patient and split of all that this fold's encoder may see."""
        rows = self.splits.loc[self.splits.fold == fold, ["slide_id", "patient", "split"]]
        if self.transfer_sources is None:
            return rows[rows.split != "test"]
        patients = dict(self.cohort.patients) | dict(zip(rows.slide_id, rows.patient, strict=True))
        offered = pd.DataFrame(
            [
                (slide_id, patients.get(slide_id) or patient_of(slide_id), "train", source.content)
                for slide_id, source in sorted(self.transfer_sources.items())
            ],
            columns=[*rows.columns, "content"],
        )
        return offered.loc[~shared_people(offered, self.test_rows(fold)), rows.columns]

    def labelled_splits(self) -> pd.DataFrame:
        """Return the rows that classifiers use: labelled, and with features once those are made."""
        rows = self.splits[self.splits.label.notna()]
        for fold, levels in self.features.items():
            for level in levels:
                rows = rows[(rows.fold != fold) | rows.slide_id.isin(level.files.keys())]
        return rows.reset_index(drop=True)

    def check_enough_is_left(self) -> None:
        try:
            check_trainable(self.labelled_splits())
        except InputError as error:
            lost = f"{len(self.failed)} slides failed and {len(self.empty)} are empty, which leaves too few."
            raise InputError(f"{lost} {error}") from None

    def remarks(self) -> dict[str, Any]:
        """Return what a reader of the results must know about them."""
        labelled = set(self.splits.slide_id[self.splits.label.notna()])
        lost = labelled - set(self.labelled_splits().slide_id)
        return {
            "failed_slides": len(lost - self.empty),
            "empty_slides": len(lost & self.empty),
            "test_patients_seen_by_encoder": self.seen_test_patients,
            "encoders_of_unknown_patients": int(self.encoder_is_unchecked),
        }

    def note_outcomes(self, records: Iterable[SlideRecord]) -> None:
        for record in records:
            if record.status == "failed":
                self.failed[record.slide_id] = record.reason
            elif record.status == "empty":
                self.empty.add(record.slide_id)


def each(studies: Iterable[Study], step: Callable[[Study], object]) -> None:
    """Take a step for every study that has not failed. A failure is kept on its study, and harms no other."""
    for study in studies:
        if study.error is None:
            try:
                step(study)
            except Exception as error:
                study.error = explained(error)


def open_studies(configs: Sequence[Config], *, writes: bool = True) -> list[Study]:
    """Check the inputs and assign the splits. Variants of a sweep read their shared cohort once."""
    opened: dict[str, Study] = {}
    studies = []
    for config in configs:
        inputs = repr(_inputs(config))
        if inputs not in opened:
            if opened and writes:  # Variants with other files then get the same split for the same patients.
                list(opened.values())[-1].keep_splits()
            opened[inputs] = _open(config, writes)
        studies.append(replace(opened[inputs], config=config, encoders={}, features={}, failed={}, empty=set()))
    return studies


def _inputs(config: Config) -> tuple[Config, object]:
    """Return the settings that `_open` reads."""
    blank = Config()
    later = ("encoder", "seed", "tiles", "pretrain", "embed", "mil", "finetune", "sweep")
    return replace(config, **{name: getattr(blank, name) for name in later}), config.pretrain.slides


def _open(config: Config, writes: bool) -> Study:
    if config.tile_folder:
        cohort = load_tile_folder(config.tile_folder, config.test_folder)
    elif config.slides or config.features:
        cohort = load_cohort(replace(config, slides=None) if config.features else config)
    elif config.pretrain.slides:
        cohort = load_cohort(replace(config, slides=config.pretrain.slides))
    else:
        raise InputError("No slides are given. Add --slides DIR, or start from --features DIR.")

    paths = cohort.paths
    if config.tile_folder or config.features:
        sources, contents = {}, contents_of(paths)
    else:
        sources = survey_slides(paths, cohort, config, writes)
        contents = {slide_id: source.content for slide_id, source in sources.items()}
    transfer, notes = None, cohort.notes
    if config.pretrain.slides and (config.slides or config.tile_folder):
        found = find_slides(config.pretrain.slides)
        transfer, notes = survey_slides(found.paths, cohort, config, writes), notes + found.notes
    for note in notes:
        log.warning("%s", note)
    if cohort.classes and writes:  # `inspect` has a table of them.
        counts = cohort.slides.label.value_counts()
        log.info("Classes: %s", some([f"{name} ({counts[name]:,})" for name in cohort.classes], 20))

    out = as_path(config.out)
    readable = {key: value for key, value in contents.items() if key not in sources or not sources[key].problem}
    splits = assign_splits(cohort, config.split, out, save=False, contents=readable)

    @cache
    def keep_splits() -> None:
        if not assign_splits(cohort, config.split, out, save=True, contents=readable, notes=[]).equals(splits):
            raise InputError(f"Another command changed {out / 'splits'} meanwhile. Run this one again.")

    return Study(
        config=config,
        out=out,
        cohort=cohort,
        splits=splits,
        keep_splits=keep_splits,
        sources=sources,
        contents=contents,
        transfer_sources=transfer,
    )


def survey_slides(
    paths: dict[str, UPath], cohort: Cohort, config: Config, writes: bool = True
) -> dict[str, SlideSource]:
    sources = survey(paths, cohort.mpps, config.default_mpp, as_path(config.out) / "headers.json", writes=writes)
    return {source.slide_id: source for source in sources}


def contents_of(paths: dict[str, UPath]) -> dict[str, str]:
    with ThreadPoolExecutor(16) as threads:
        return dict(zip(paths, threads.map(content_of, paths.values()), strict=True))
