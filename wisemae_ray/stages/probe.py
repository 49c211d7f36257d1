"""`probe`: measure a frozen encoder by a linear model, beside one that sees only colour."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import pandas as pd

from wisemae_ray.cohort.bag_sets import BagSet
from wisemae_ray.config.root import Config
from wisemae_ray.evaluation.controls import has_controls
from wisemae_ray.evaluation.stored import COLOUR, PROBE
from wisemae_ray.runtime.placement import Call, run_calls
from wisemae_ray.stages.cases import bag_sets
from wisemae_ray.stages.step import Cost, Products
from wisemae_ray.stages.study import Study
from wisemae_ray.stages.supervised_step import EncoderTestStep

ALGORITHM_VERSION = 3


class ProbeStep(EncoderTestStep):
    stage, noun, gives = "probe", "result", "probes"

    @classmethod
    def plan(cls, study: Study, made: Products) -> dict[int, Self]:
        return {0: cls(study, bag_sets(study, made.features, made.encoders, study.config.mil.unit), made.encoders)}

    @property
    def embeds(self) -> bool:
        return self.study.inputs.kind == "images"

    def name_and_settings(self) -> tuple[str, dict[str, Any]]:
        return self.encoder_key(
            {"version": ALGORITHM_VERSION, "precision": self.embeds and self.config.embed.precision}
        )

    def cost(self) -> Cost:
        encoders = {encoder.spec: encoder for encoder in self.encoders.values() if self.embeds}
        tiles = self.splits.slide_id.nunique()
        flops = sum(tiles * encoder.tile_flops() for encoder in encoders.values())
        return Cost(trainings=len(self.bags), tiles=tiles * len(encoders), flops=flops)

    def calls(self) -> list[Call]:
        by_encoder: dict[str | None, list[BagSet]] = {}
        for bags in self.bags:
            by_encoder.setdefault(self.encoders[bags.fold].spec if self.embeds else None, []).append(bags)
        return [partial(_probe, self.config, own, spec, True) for spec, own in by_encoder.items()]

    @classmethod
    def run_calls(cls, calls: list[Call], steps: Sequence[Self]) -> list[Any]:
        return run_calls(calls, steps[0].config, "Probing", wants_gpu=any(step.embeds for step in steps), brief=True)

    def finish(self, returned: list[Any]) -> None:
        self.write_result(returned, [PROBE])


def probe_control(config: Config, bag_sets: Sequence[BagSet]) -> list[pd.DataFrame]:
    """Return the predictions of the linear probe that a slide classifier has to beat."""
    if not (bag_sets := [bags for bags in bag_sets if has_controls(bags.target)]):
        return []
    call = partial(_probe, config, bag_sets, None, False)
    (found,) = run_calls([call], config, "Probing", wants_gpu=False, brief=True)
    if isinstance(found, Exception):
        raise found
    return [found]


def _probe(
    config: Config, bag_sets: Sequence[BagSet], image_encoder: str | None, with_colour: bool, device: str, threads: int
) -> pd.DataFrame:
    """Each file is read once, however many folds and targets share it."""
    from wisemae_ray.evaluation.probe import probe
    from wisemae_ray.evaluation.vectors import by_case, embed_images, mean_features, slide_colours

    files = dict.fromkeys(file for bags in bag_sets for case in bags for file in case.files[0])
    paths = {str(file.path): file.path for file in files}
    if image_encoder:
        from wisemae_ray.encoders.loading import load_encoder

        features, colours = embed_images(paths, load_encoder(image_encoder, config.seed, device, config.embed), threads)
    else:  # Only our own features come with thumbnails.
        features = mean_features(files)
        colours = slide_colours(paths) if with_colour and bag_sets[0].levels[0].recipe else {}
    by_model = {PROBE: features} | ({COLOUR: colours} if colours else {})
    return pd.concat(
        probe(model, by_case(bags, vectors), bags.rows, bags.target, config.seed)
        for model, vectors in by_model.items()
        for bags in bag_sets
    )
