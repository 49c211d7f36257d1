"""One set of settings, resolved against the user's files: what every step is planned from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from logging import INFO

import pandas as pd
from upath import UPath

from wisemae_ray.cohort.barcodes import patient_of
from wisemae_ray.cohort.outcomes import labelled_rows, labels_for, strata_of, targets_of
from wisemae_ray.cohort.overlap import shared_people
from wisemae_ray.cohort.records import EXTERNAL, HELD_OUT, counted
from wisemae_ray.cohort.seen import Seen
from wisemae_ray.cohort.splits import Splits, assign_splits
from wisemae_ray.config.root import Config
from wisemae_ray.console import log, log_once, some
from wisemae_ray.encoders.cards import at_named_scale
from wisemae_ray.encoders.tile_look import TileLook
from wisemae_ray.errors import InputError
from wisemae_ray.pretraining.job import adapts
from wisemae_ray.stages.encoder_refs import EncoderRef, find_encoder
from wisemae_ray.stages.external import with_external
from wisemae_ray.stages.inputs import Inputs, read_inputs
from wisemae_ray.targets.kinds.classes import Classes
from wisemae_ray.targets.target import Target
from wisemae_ray.workspace.files import as_path

SUPPLIED_ENCODER_MPP = 0.5  # Foundation models are trained at 20x.


@dataclass(frozen=True, kw_only=True, eq=False)
class Study:
    config: Config  # Its tiles.mpp is set.
    goals: Sequence[str]  # The commands whose results are wanted.
    inputs: Inputs
    targets: Sequence[Target]
    labels: Mapping[str, Mapping[str, str]]  # By target, then by slide.
    splits: pd.DataFrame  # slide_id, patient, label, fold and split. A slide with no label there serves no target.
    records: Splits | None = None  # What makes the splits last.
    encoders: Mapping[int, EncoderRef] = field(default_factory=dict)  # By fold, if none is to be pretrained.
    remarks: Mapping[str, int] = field(default_factory=dict)  # What a reader of the results must know.

    @property
    def out(self) -> UPath:
        return as_path(self.config.out)

    @property
    def folds(self) -> list[int]:
        return sorted(map(int, self.splits.fold.unique()))

    def rows_of(self, target: Target) -> pd.DataFrame:
        """Return the splits with this target's labels."""
        rows = self.splits
        return rows.assign(label=rows.slide_id.map(self.labels[target.name]).where(rows.label.notna()))

    def pretraining_rows(self, fold: int) -> pd.DataFrame:
        """Return slide_id, patient, split and content of all that this fold's encoder may see."""
        rows = self.inputs.with_contents(self.splits.loc[self.splits.fold == fold, ["slide_id", "patient", "split"]])
        if self.inputs.transfer is None:
            unidentified = frozenset() if self.config.pretrain.slides else self.inputs.cohort.unidentified
            return rows[~rows.split.isin(HELD_OUT) & ~rows.slide_id.isin(unidentified)]
        offered = _offered(self.inputs)
        return offered[~shared_people(offered, rows[rows.split.isin(HELD_OUT)])]


def open_studies(configs: Sequence[Config], goals: Sequence[str], *, writes: bool = True) -> list[Study]:
    """Read the inputs and assign the splits. Variants of a sweep share what they have in common."""
    out = as_path(configs[0].out)
    readers = {_reading_settings(config): config for config in configs}
    read = {
        settings: with_external(read_inputs(config, writes=writes), config, writes=writes)
        for settings, config in readers.items()
    }
    inputs = [read[_reading_settings(config)] for config in configs]
    starts = [
        (spec := config.encoder or config.pretrain.init) and find_encoder(spec, config.seed, out) for config in configs
    ]
    seen = [start.seen if start and not found.seen else found.seen for start, found in zip(starts, inputs, strict=True)]
    pretrains = [not (config.encoder or config.features) for config in configs]
    if not any(pretrains) and any(map(_names_no_start, configs)):
        log.warning(
            "Nothing is adapted, since --encoder uses an encoder as it is. To adapt it, name it as --pretrain.init."
        )
    is_pinned = any(seen) or (any(pretrains) and any((out / "encoders").glob("*/slides.csv")))

    studies: list[Study] = []
    assigned: dict[str, tuple[list[Target], Splits]] = {}
    for config, found, start, its_seen in zip(configs, inputs, starts, seen, strict=True):
        if (key := repr([_reading_settings(config), config.split])) not in assigned:
            targets = targets_of(found.cohort)
            assigned[key] = (
                targets,
                assign_splits(
                    found.cohort,
                    strata_of(found.cohort, targets),
                    config.split,
                    out,
                    is_pinned=is_pinned or (any(pretrains) and bool(assigned)),
                    contents=found.contents,
                    pretrained_on=partial(_pretrained_on, found, any(pretrains)),
                    peers=[splits for _, splits in assigned.values()],
                ),
            )
            pretrains_here = any(pretrains) and not config.pretrain.slides and "qc" not in goals
            _tell(found, targets, assigned[key][1], writes, pretrains_here)
        targets, splits = assigned[key]
        encoder = start if config.encoder and start else None
        study = Study(
            config=at_scale_of(config, start if start and _brings_scale(config) else None),
            goals=goals,
            inputs=found,
            targets=targets,
            labels={
                target.name: {
                    name: label for cohort in found.cohorts for name, label in labels_for(target, cohort).items()
                }
                for target in targets
            },
            splits=_with_external_rows(splits.table, found),
            records=splits,
        )
        study = replace(study, encoders=dict.fromkeys(study.folds, encoder) if encoder else {})
        culprit = start.spec if start else f"The encoder behind {config.features}"
        studies.append(checked_for_leaks(study, dict.fromkeys(study.folds, (culprit, its_seen))))
    return studies


def _names_no_start(config: Config) -> bool:
    """`--config adapt --encoder NAME` reads as if it adapted NAME."""
    return bool(config.encoder) and config.pretrain.layer_decay < 1 and not config.pretrain.init


def _brings_scale(config: Config) -> bool:
    """An encoder that is adapted may learn another scale, if the user chooses one."""
    return bool(config.encoder) or (adapts(config.pretrain) and not config.tiles.mpp)


def at_scale_of(config: Config, encoder: EncoderRef | None) -> Config:
    """An encoder that states its scale is used at no other."""
    tiles = at_named_scale(config.tiles, encoder.spec) if encoder else config.tiles
    look = encoder.tiles if encoder else TileLook()
    if look.mpp:
        tiles = replace(tiles, mpp=look.mpp, size=look.tile_px or tiles.size, score_mpp=max(tiles.score_mpp, look.mpp))
    if tiles.colour == "stored" != look.colour:
        log_once(f"The encoder was trained with tiles.colour {look.colour}, so its tiles get that too.", INFO)
        tiles = replace(tiles, colour=look.colour)
    return replace(config, tiles=replace(tiles, mpp=tiles.mpp or (SUPPLIED_ENCODER_MPP if encoder else tiles.tile_mpp)))


def checked_for_leaks(study: Study, encoders: Mapping[int, tuple[str, Seen]]) -> Study:
    """Refuse encoders, given by fold with their names, that have seen the fold's test patients."""
    patients: set[str] = set()
    culprit = unchecked = ""
    for fold, (name, seen) in encoders.items():
        if seen:
            rows = study.inputs.with_contents(study.splits[study.splits.fold == fold])
            leaked = rows.patient[seen.among(rows) & rows.split.isin(HELD_OUT)]
            patients, culprit = patients | set(leaked), name if len(leaked) else culprit
            unchecked = name if seen.is_unknown else unchecked
    if patients and not study.config.allow_seen_patients:
        raise InputError(
            f"{culprit} was pretrained on {len(patients)} of the test patients ({some(sorted(patients))}), so test "
            "scores would flatter it. Use the split that it was made with (the same --out), or pretrain anew. If those "
            "are other people with the same IDs, or to go on with marked results, add --allow_seen_patients true."
        )
    if patients:
        log.warning("The encoder has seen %s test patients. The results say so.", len(patients))
    if unchecked:
        log.warning(
            "%s comes without a record of its slides, so nothing shows whether it has seen the test patients. The "
            "results say so. To have it checked, give the folder OUT/encoders/KEY that it came from as --encoder.",
            unchecked,
        )
    remarks = {"test_patients_seen_by_encoder": len(patients), "encoders_of_unknown_patients": int(bool(unchecked))}
    return replace(study, remarks=remarks)


def _with_external_rows(table: pd.DataFrame, inputs: Inputs) -> pd.DataFrame:
    if not inputs.external:
        return table
    rows = [inputs.external.slides.assign(fold=fold, split=EXTERNAL)[table.columns] for fold in table.fold.unique()]
    return pd.concat([table, *rows], ignore_index=True)


def _reading_settings(config: Config) -> str:
    """Return the settings that `read_inputs` reads."""
    blank = Config()
    later = ("encoder", "seed", "tiles", "pretrain", "embed", "mil", "finetune", "sweep")
    return repr([replace(config, **{name: getattr(blank, name) for name in later}), config.pretrain.slides])


def _offered(inputs: Inputs) -> pd.DataFrame:
    """Return the slides of pretrain.slides."""
    rows = inputs.cohort.slides
    patients = dict(inputs.cohort.patients) | dict(zip(rows.slide_id, rows.patient, strict=True))
    return pd.DataFrame(
        [
            (slide_id, patients.get(slide_id) or patient_of(slide_id), "train", source.content)
            for slide_id, source in sorted((inputs.transfer or {}).items())
        ],
        columns=["slide_id", "patient", "split", "content"],
    )


def _pretrained_on(inputs: Inputs, pretrains: bool, table: pd.DataFrame) -> pd.DataFrame:
    """Return the rows whose split decides what an encoder sees."""
    if not pretrains:
        return table[:0]
    if inputs.transfer is None:
        return table[~table.slide_id.isin(inputs.cohort.unidentified) | table.label.notna()]
    return table[shared_people(inputs.with_contents(table), _offered(inputs))]


def describe_targets(inputs: Inputs, targets: Sequence[Target]) -> list[str]:
    lines = []
    for target in targets:
        lines += [
            f"Target {target.name}{' in the external cohort' * (cohort is inputs.external)}. {target.summary(rows)}."
            for cohort in inputs.cohorts
            if len(rows := labelled_rows(target, cohort))
        ]
        if isinstance(target, Classes) and target.width == 2 and not inputs.cohort.labels[target.name].settings.order:
            lines[-1] += " To choose the other, list it last in this target's `order`, under `targets`."
    return lines


def _tell(inputs: Inputs, targets: Sequence[Target], splits: Splits, writes: bool, pretrains_here: bool) -> None:
    for line in describe_targets(inputs, targets) if writes else ():  # `inspect` prints them itself.
        log.info("%s", line)
    left_out = counted(
        "Slides of no known patient, which are not pretrained on. List their patients, or give them as pretrain.slides",
        sorted(inputs.cohort.unidentified) * pretrains_here,
    )
    for note in splits.notes + left_out:
        log.warning("%s", note)
