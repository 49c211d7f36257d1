"""`demo`: a drawn cohort, to show the whole job working without any data."""

from dataclasses import replace
from pathlib import Path

from wisemae_ray.cohort.synthetic import draw_cohort
from wisemae_ray.config.root import Config
from wisemae_ray.console import log
from wisemae_ray.errors import InputError
from wisemae_ray.workspace.files import as_path, is_local


def with_drawn_cohort(config: Config) -> Config:
    out = as_path(config.out)
    if config.slides or config.labels or config.features or not is_local(out):
        raise InputError("The demo draws its own slides into a local --out. For your own data, use `wisemae run`.")
    log.info("The demo's slides are synthetic. They show that the software works, and nothing about pathology.")
    slides, labels = draw_cohort(Path(str(out), "synthetic"))
    return replace(config, slides=str(slides), labels=str(labels))
