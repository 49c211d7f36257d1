"""Scores the encoder by a linear probe while it trains. This only watches: it changes no weight and ends no run."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.utils.flop_counter import FlopCounterMode

from wisemae_ray.console import log
from wisemae_ray.precision import autocast
from wisemae_ray.pretraining.history import StepHistory
from wisemae_ray.pretraining.job import COLOUR, ENCODER, PROBE_SUMMARY, PROBE_TABLE, PretrainJob, ProbeSample
from wisemae_ray.pretraining.logs import Logs
from wisemae_ray.pretraining.method import Method
from wisemae_ray.workspace.files import read_json, read_table, write_json, write_table

_FLOPS_SHARE = 0.01  # Of the whole run, for one probe.
_MOST_FLOPS = {"cpu": 3e12, "cuda": 1e15}  # Half a minute of a small machine, so that a slow run is probed early too.
_FEWEST_TILES, _MOST_TILES = 192, 4096
_TILES_AT_ONCE = {"cpu": 16, "cuda": 64}
_TIME_SHARE = 0.025
_PROBES_A_RUN = 20
_LONGEST_GAP_S = 600
_JUDGED_AFTER_S = 1800  # Early in the warm-up, a sound run may be below its start.


class RunningProbe:
    def __init__(
        self, job: PretrainJob, method: Method, history: StepHistory, logs: Logs, device: torch.device
    ) -> None:
        """Score the weights that this launch starts from."""
        self._job, self._method, self._history, self._logs, self._device = job, method, history, logs, device
        self._sample: ProbeSample | None = None
        self._step, self._ended_at, self._took_s = len(history.rows), time.monotonic(), 0.0
        if job.probe:
            with self._guarded():
                self._sample = job.probe(self._affordable_tiles())
                self._table = self._earlier_scores(self._sample)
                self._score(self._sample, self._step)

    def after(self, step: int) -> None:
        steps, gap_s = self._history.steps, time.monotonic() - self._ended_at
        is_wanted = step - self._step >= steps / _PROBES_A_RUN or gap_s > _LONGEST_GAP_S
        if self._sample and (step == steps or (is_wanted and gap_s * _TIME_SHARE > self._took_s)):
            with self._guarded():
                self._score(self._sample, step)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Whatever it is, the encoder is worth more than its curve.
            self._sample = None
            log.warning("Pretraining goes on without its probe, which failed: %s", error, exc_info=True)

    def _affordable_tiles(self) -> int:
        """This follows from counted operations and no clock, so a resumed run draws the same tiles."""
        px = self._job.tile_px
        with FlopCounterMode(display=False) as counter:
            self._features(np.zeros((1, px, px, 3), np.uint8))
        training = self._history.steps * self._history.batch_size * self._method.cost(4).flops_per_tile
        flops = min(_FLOPS_SHARE * training, _MOST_FLOPS[self._device.type])
        return int(np.clip(flops / max(1, counter.get_total_flops()), _FEWEST_TILES, _MOST_TILES))

    def _earlier_scores(self, sample: ProbeSample) -> pd.DataFrame:
        """Scores from before a label was corrected cannot be compared with new ones, and are dropped."""
        summary, table = (self._job.folder / name for name in (PROBE_SUMMARY, PROBE_TABLE))
        if self._step and summary.exists() and read_json(summary)["sample"] == sample.key:
            return read_table(table).query(f"step < {self._step}")
        summary.unlink(missing_ok=True)
        return _scores(sample, COLOUR, sample.colours, 0)

    def _features(self, pixels: np.ndarray) -> np.ndarray:
        parts = torch.from_numpy(pixels).split(_TILES_AT_ONCE[self._device.type])
        with torch.no_grad(), autocast(self._device, None if self._job.settings.precision == "auto" else torch.float32):
            return torch.cat([self._method.features(part.to(self._device)) for part in parts]).float().cpu().numpy()

    def _score(self, sample: ProbeSample, step: int) -> None:
        started = time.monotonic()
        if np.isfinite(features := self._features(sample.pixels)).all():  # If not, the loop reports the divergence.
            self._table = pd.concat([self._table, _scores(sample, ENCODER, features, step)], ignore_index=True)
            write_table(self._job.folder / PROBE_TABLE, self._table)
            write_json(self._job.folder / PROBE_SUMMARY, self._summarise(sample, step))
        self._step, self._ended_at = step, time.monotonic()
        self._took_s = self._ended_at - started

    def _summarise(self, sample: ProbeSample, step: int) -> dict[str, Any]:
        history, defined = self._history, set(self._table.dropna(subset="value").metric)
        metric = next((metric for metric in sample.metrics if metric.name in defined), sample.metrics[0])
        values = self._table[self._table.metric == metric.name].set_index(["model", "step"]).value.to_dict()
        now, rivals = values[ENCODER, step], {"colour": values[COLOUR, 0]}
        if step and (ENCODER, 0) in values:
            rivals = {"starting weights": values[ENCODER, 0]} | rivals
        self._logs.chart(step, {f"probe/{metric.name}": now, f"probe/{metric.name}_of_colour": rivals["colour"]})
        listed = ", ".join(f"{name} {value:z.3f}" for name, value in rivals.items())
        scores = f"{metric.title} {now:z.3f} ({listed})"
        sign, is_perfect = (1, now > 1 - 1e-6) if metric.higher_is_better else (-1, False)
        unbeaten = [name for name, value in rivals.items() if sign * (value - now) > -1e-6 and not is_perfect]
        warning = None
        if unbeaten and (step == history.steps or history.seconds() > _JUDGED_AFTER_S):
            warning = (
                f"After {step:,} of {history.steps:,} steps, the encoder does no better on validation than "
                f"{' or '.join(unbeaten).replace('starting', 'its starting')}: {scores}. Either this pretraining "
                "does not help, or these labels cannot show that it does."
            )
        titles = {metric.name: metric.title for metric in sample.metrics}
        described = {"sample": sample.key, "about": sample.about, "titles": titles, "metric": metric.name}
        return described | {"scores": scores, "warning": warning}


def _scores(sample: ProbeSample, model: str, vectors: np.ndarray, step: int) -> pd.DataFrame:
    scores = sample.score(vectors)
    return scores.assign(step=step, model=model)[["step", "model", *scores]]
