"""Turn a sweep's grid and named variants into one Config each."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any

from wisemae_ray.config.loading import load_config
from wisemae_ray.config.root import Config, check_trainings
from wisemae_ray.config.sweep import SweepSettings
from wisemae_ray.errors import InputError

MAX_VARIANTS = 1000
_SHARED_BY_ALL = ("out", "device", "workers")


@dataclass(frozen=True)
class Variant:
    name: str
    columns: dict[str, Any]  # What sets it apart, as results.csv shows it.
    config: Config


def expand(config: Config) -> list[Variant]:
    grid, named = config.sweep.grid, config.sweep.variants
    if not grid and not named:
        raise InputError(
            "There is nothing to vary. Give sweep.grid, as in {tiles.wavelet: [haar, db4]}, or sweep.variants."
        )
    count = max(1, len(named)) * math.prod(map(len, grid.values()))
    if count > MAX_VARIANTS:
        raise InputError(f"The sweep has {count:,} variants, and the most is {MAX_VARIANTS:,}. Try fewer values.")
    for setting in itertools.chain(grid, *named.values()):
        if setting in _SHARED_BY_ALL or setting.startswith("sweep."):
            raise InputError(f"A sweep cannot vary {setting}. Set it once, outside the sweep.")
    for name, settings in named.items():
        if both := sorted(settings.keys() & grid.keys()):
            raise InputError(f"{both[0]} is in sweep.grid and in the variant {name}. Keep it in one.")

    base = replace(config, sweep=SweepSettings())
    variants = {}
    for name, settings in (named or {"": {}}).items():
        for values in itertools.product(*grid.values()):
            point = dict(zip(grid, values, strict=True))
            shown = {setting: _as_cell(value) for setting, value in point.items()}
            label = ", ".join(filter(None, [name, *(f"{setting}={value}" for setting, value in shown.items())]))
            try:
                # A variant that brings its own encoder or features replaces the base's.
                own = {"encoder": None, "features": None} if {"encoder", "features"} & {*settings, *point} else {}
                varied = replace(load_config(base, own, settings, point), sweep=config.sweep)
            except InputError as error:
                raise InputError(f"In the variant {label}: {error}") from None
            variants[label] = Variant(label, ({"variant": name} if named else {}) | shown, varied)
    check_trainings(sum(_trainings(variant.config) for variant in variants.values()))
    return list(variants.values())


def _trainings(config: Config) -> int:
    in_a_fold = {"mil": config.mil.trainings, "probe": 1, "finetune": config.finetune.seeds}
    return config.split.folds * sum(in_a_fold[how] for how in config.sweep.score_by)


def _as_cell(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return "+".join(map(str, value))
    return str(value) if isinstance(value, dict) or value is None else value
