"""Keeps history.csv, validation.csv, progress.json, the picture and TensorBoard current, from a thread of its own."""

import math
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Self

import cv2
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
from torch.utils.tensorboard import SummaryWriter
from upath import UPath

from wisemae_ray.console import log
from wisemae_ray.pretraining.history import StepHistory, throughput
from wisemae_ray.workspace.files import atomic_file, is_local, write_bytes, write_json, write_table, writing_to

_PROGRESS_EVERY_S = 1.0
_TABLES_EVERY_S = 3.0
_TABLES_TIME_SHARE = 0.02  # Tables of millions of steps are written whole, so less often.
_RECENT_STEPS = 50
_MOST_TENSORBOARD_POINTS = 10_000


class Logs:
    """Leaving the context writes everything once more."""

    def __init__(self, folder: UPath, history: StepHistory) -> None:
        self._folder = folder
        self._history = history
        self._charted = len(history.rows)
        self._validations_charted = len(history.validation)
        self._pictures: list[tuple[int, np.ndarray]] = []
        self._stopping = threading.Event()
        self._resources = ExitStack()

    def __enter__(self) -> Self:
        self._events = Path(str(self._folder / "tensorboard"))
        if not is_local(self._folder):
            self._events = Path(self._resources.enter_context(tempfile.TemporaryDirectory(prefix="wisemae-")))
        # Steps after the checkpoint are taken again, so TensorBoard should forget them.
        with writing_to(self._events):
            self._board = self._resources.enter_context(SummaryWriter(self._events, purge_step=self._charted + 1))
        self._keeping = self._resources.enter_context(ThreadPoolExecutor(1, "logs")).submit(self._keep_current)
        return self

    def __exit__(self, *error: object) -> None:
        self._stopping.set()
        with writing_to(self._events), self._resources:
            self._keeping.result()
            self._write_progress()
            self._write_tables()

    def show(self, step: int, picture: np.ndarray) -> None:
        self._pictures.append((step, picture))

    def chart(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self._board.add_scalar(name, value, step)

    def _keep_current(self) -> None:
        due = 0.0
        while not self._stopping.wait(_PROGRESS_EVERY_S):
            try:
                self._write_progress()
                if (started := time.monotonic()) >= due:
                    self._write_tables()
                    due = started + max(_TABLES_EVERY_S, (time.monotonic() - started) / _TABLES_TIME_SHARE)
            except Exception as error:
                # Each store has errors of its own. They cost only logs, which the next round writes whole.
                log.warning("The logs in %s could not be brought up to date: %s", self._folder, error)
                self._stopping.wait(60)

    def _write_progress(self) -> None:
        rows, steps = self._history.rows, self._history.steps
        if len(rows) and math.isfinite(loss := float(rows[-1, 0])):
            rate, waiting = throughput(rows[-_RECENT_STEPS:])
            left = (steps - len(rows)) * self._history.batch_size / rate
            figures = {"loss": loss, "tiles_per_second": rate, "waiting_share": waiting, "seconds_left": left}
            write_json(self._folder / "progress.json", {"step": len(rows), "steps": steps, **figures})

    def _write_tables(self) -> None:
        rows, validation = self._history.rows, list(self._history.validation)
        table = pa.table({"step": np.arange(1, len(rows) + 1), **dict(zip(self._history.columns, rows.T, strict=True))})
        with atomic_file(self._folder / "history.csv") as partial:
            # Unlike pandas, pyarrow lets the training thread run meanwhile.
            pyarrow.csv.write_csv(table, partial, pyarrow.csv.WriteOptions(quoting_header="none"))
        if validation:
            write_table(self._folder / "validation.csv", pd.DataFrame(validation, columns=["step", "loss"]))
        while self._pictures:
            step, picture = self._pictures.pop(0)
            self._board.add_image("reconstructions", picture, step, dataformats="HWC")
            write_bytes(self._folder / "reconstructions.png", cv2.imencode(".png", picture[..., ::-1])[1].tobytes())
        self._chart(rows, validation)

    def _chart(self, rows: np.ndarray, validation: list[tuple[int, float]]) -> None:
        stride = math.ceil(self._history.steps / _MOST_TENSORBOARD_POINTS)
        while self._charted + stride <= len(rows):
            means = rows[self._charted : self._charted + stride].mean(axis=0)
            self._charted += stride
            for name, value in zip(self._history.columns, means, strict=True):
                self._board.add_scalar(f"train/{name}", value, self._charted)
        for step, loss in validation[self._validations_charted :]:
            self._board.add_scalar("validation/loss", loss, step)
        self._validations_charted = len(validation)
        self._board.flush()
        if not is_local(self._folder):
            for file in self._events.iterdir():
                write_bytes(self._folder / "tensorboard" / file.name, file.read_bytes())
