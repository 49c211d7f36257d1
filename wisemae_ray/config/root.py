from dataclasses import dataclass, field
from typing import Literal

from wisemae_ray.config.checks import require, require_between
from wisemae_ray.config.embed import EmbedSettings
from wisemae_ray.config.finetune import FinetuneSettings
from wisemae_ray.config.mil import MilSettings
from wisemae_ray.config.pretrain import PretrainSettings
from wisemae_ray.config.split import SplitSettings
from wisemae_ray.config.sweep import SweepSettings
from wisemae_ray.config.targets import MAX_TARGETS, ExternalSettings, TargetSettings
from wisemae_ray.config.tiles import TileSettings
from wisemae_ray.errors import InputError

MAX_TRAININGS = 100_000


@dataclass(frozen=True, kw_only=True)
class Config:
    """The inputs, the question and the way that a command runs."""

    slides: str | list[str] | None = None
    """The slides, as a folder, a file, a glob or a list of these. Folders are searched at any depth, and may be local
    or at `s3://` or `gs://`."""
    exclude_slides: list[str] = field(default_factory=list)
    """Slides to leave out. Give their names, a file that lists them, or a `qc.csv` to leave out every flagged slide."""
    out: str = "runs"
    """The workspace, which is the folder or bucket that holds all results."""
    labels: str | list[str] | None = None
    """The table of labels or clinical data, or a list of such tables."""
    label_pattern: str | None = None
    """A regular expression that takes the label from a slide's path, for slides that no table labels."""
    slide_column: str | list[str] | None = None
    """The column that names the slides, or `absent` if there is none. It is found by its header unless you give it.
    With several tables, give a list of `COLUMN` or `TABLE:COLUMN`."""
    label_column: str | list[str] | None = None
    """The column to predict. It is found by its header unless you give it. Each of several gets a model of its own."""
    patient_column: str | list[str] | None = None
    """The column that names the patients, written like `slide_column`."""
    label_kind: str = "auto"
    """Whether the labels are a `class`, an `ordinal` grade or a `number`. With `auto`, they are classes unless the
    column holds more than 20 different numbers."""
    time_column: str | list[str] | None = None
    """The column of survival times. Give two if the table keeps times to an event and to last follow-up apart."""
    event_column: str | None = None
    """The column that marks the patients who had the event, such as death."""
    censored_column: str | None = None
    """The column that marks the patients who had no event. Give either this or `event_column`."""
    targets: dict[str, TargetSettings] = field(default_factory=dict)
    """Several things to predict, by name. Each takes `label_column` and `label_kind` or the survival columns, an
    `order` of its values, and a `map` that merges or drops values."""
    covariates: list[str] = field(default_factory=list)
    """Clinical columns, such as age and stage. A model of these alone is fitted, to show what the slides add."""
    subgroups: list[str] = field(default_factory=list)
    """Columns by which the scores are also broken down, such as sex or site."""
    default_mpp: float | None = None
    """The microns per pixel of slides whose files state no scale. Without it, such slides fail."""
    encoder: str | None = None
    """An existing encoder, to use in place of pretraining one. Give a name from `wisemae encoders`, a timm name,
    `hf-hub:OWNER/NAME`, a folder, `FILE.py:FUNCTION` or `random:NAME`."""
    allow_seen_patients: bool = False
    """Go on although the encoder or the model has learnt from test patients. The scores may then be too high."""
    features: str | None = None
    """A folder of feature files, such as TRIDENT's, CLAM's or STAMP's, to use in place of slides."""
    tile_folder: str | None = None
    """A folder of labelled tile images, to use in place of slides in `pretrain`, `probe` and `finetune`."""
    test_folder: str | None = None
    """A separate folder of test images for `tile_folder`."""
    model: str | None = None
    """The folder of the trained model that `predict` uses."""
    to: Literal["clam", "stamp", "qupath"] | None = None
    """The tool that export writes files for."""
    delete: list[str] = field(default_factory=list)
    """The results that `clean` deletes, each written as `KIND/KEY`."""
    port: int | None = None
    """The port on which `view` listens. By default it takes any free port."""
    seed: int = 0
    """The random seed of tile selection, pretraining and the slide models. The split has its own, `split.seed`."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where to compute. `auto` uses GPUs if there are any, and `cuda` insists on them."""
    workers: int | None = None
    """The most worker processes to run at once. By default, as many run as fit."""
    debug: bool = False
    """Print tracebacks and the workers' output. Both always go to the log in `OUT/logs`."""

    external: ExternalSettings = field(default_factory=ExternalSettings)
    tiles: TileSettings = field(default_factory=TileSettings)
    split: SplitSettings = field(default_factory=SplitSettings)
    pretrain: PretrainSettings = field(default_factory=PretrainSettings)
    embed: EmbedSettings = field(default_factory=EmbedSettings)
    mil: MilSettings = field(default_factory=MilSettings)
    finetune: FinetuneSettings = field(default_factory=FinetuneSettings)
    sweep: SweepSettings = field(default_factory=SweepSettings)

    def __post_init__(self) -> None:
        require_between("default_mpp", self.default_mpp, 0.05, 20)
        require_between("port", self.port, 1, 65_535)
        require_between("seed", self.seed, 0, 2**31 - 1)
        require_between("workers", self.workers, 1, 100_000)
        require(bool(self.out.strip()), "out", self.out, "a folder")
        require(
            bool(self.tile_folder or not self.test_folder), "test_folder", self.test_folder, "given with tile_folder"
        )
        require(not (self.encoder and self.features), "encoder", self.encoder, "left out when features are given")
        require(
            not self.external.slides or bool(self.slides and not self.features and not self.tile_folder),
            "external.slides",
            self.external.slides,
            "given with slides. Features go with external.features",
        )
        require(
            not self.external.features or bool(self.features),
            "external.features",
            self.external.features,
            "given with features. Slides go with external.slides",
        )
        require(all(name.strip() for name in self.targets), "a name in targets", "", "a word")
        columns = [self.label_column] if isinstance(self.label_column, str) else self.label_column or []
        count = max(1, len(columns) + len(self.targets) + bool(self.survival.time_column))
        require_between("the number of targets", count, 1, MAX_TARGETS)
        check_trainings(count * self.split.folds * self.mil.trainings)

    @property
    def survival(self) -> TargetSettings:
        return TargetSettings(
            time_column=self.time_column, event_column=self.event_column, censored_column=self.censored_column
        )


def check_trainings(count: int) -> None:
    if count > MAX_TRAININGS:
        raise InputError(
            f"These settings ask for {count:,} trainings, and the most is {MAX_TRAININGS:,}. "
            "Use fewer variants, folds, models, seeds or values in mil.search."
        )
