"""Each step's loss and timing, gathered without making the host wait for the GPU."""

import time
from collections import deque
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from wisemae_ray.pretraining.job import DivergedError

_GPU_STEPS_AHEAD = 2


class Timestamp:
    """A point in the work of a device: on a GPU, the time at which it has done all that was asked so far."""

    def __init__(self, device: torch.device) -> None:
        self._time = time.perf_counter()
        self._event = None
        if device.type == "cuda":
            # A blocking event lets the host sleep, and leaves its core to the loader.
            self._event = torch.cuda.Event(enable_timing=True, blocking=True)
            self._event.record()

    def seconds_since(self, earlier: "Timestamp") -> float:
        if not (self._event and earlier._event):
            return self._time - earlier._time
        self._event.synchronize()
        return earlier._event.elapsed_time(self._event) / 1000


class StepHistory:
    def __init__(self, steps: int, batch_size: int, terms: Sequence[str], device: torch.device) -> None:
        self.steps = steps
        self.batch_size = batch_size
        self.columns = ("loss", "lr", "tiles_per_second", *terms, "waiting_share")
        self.validation: list[tuple[int, float]] = []
        self._rows = np.empty((steps, len(self.columns)), np.float32)
        self._known = 0
        self._device = device
        self._lag = _GPU_STEPS_AHEAD if device.type == "cuda" else 0
        self._pending: deque[tuple[Tensor, float, Timestamp, Timestamp, Timestamp, Timestamp]] = deque()
        self._last_end: Timestamp | None = None

    @property
    def rows(self) -> np.ndarray:
        """The steps whose figures have arrived, (steps, columns). Other threads may read this."""
        return self._rows[: self._known]

    def seconds(self) -> float:
        """Return the time that those steps took, also before a restart."""
        return float((self.batch_size / self.rows[:, self.columns.index("tiles_per_second")]).sum())

    def add(self, losses: Tensor, lr: float, asked: Timestamp, ready: Timestamp) -> None:
        """Record a step. All workers look at the same earlier loss here, so they all stop at the same step."""
        on_host = losses.to("cpu", non_blocking=True)
        end = Timestamp(self._device)
        self._pending.append((on_host, lr, self._last_end or asked, asked, ready, end))
        self._last_end = end
        certain = max(0, self._known + len(self._pending) - self._lag)
        self.collect(leave=self._lag)
        self._require_finite(max(0, certain - 1), certain)

    def collect(self, leave: int = 0) -> None:
        """Wait for the figures of all steps but the last `leave`."""
        while len(self._pending) > leave:
            losses, lr, start, asked, ready, end = self._pending.popleft()
            seconds = end.seconds_since(start)
            loss, *terms = losses.tolist()
            waiting = ready.seconds_since(asked) / seconds
            self._rows[self._known] = loss, lr, self.batch_size / seconds, *terms, waiting
            self._known += 1

    def finish(self) -> None:
        self.collect()
        self._require_finite(0, self._known)

    def state(self) -> dict[str, Tensor]:
        self.collect()
        validation = torch.tensor(self.validation, dtype=torch.float64).reshape(-1, 2)
        return {"history": torch.from_numpy(self.rows), "validation": validation, "steps": torch.tensor(self.steps)}

    def restore(self, state: dict[str, Tensor]) -> None:
        self._known = len(state["history"])
        self._rows[: self._known] = state["history"].numpy()
        self.validation = [(int(step), loss) for step, loss in state["validation"].tolist()]

    def _require_finite(self, start: int, stop: int) -> None:
        if (bad := np.flatnonzero(~np.isfinite(self._rows[start:stop, 0]))).size:
            raise DivergedError.at(start + bad[0] + 1)


def throughput(rows: np.ndarray) -> tuple[float, float]:
    """Return the tiles per second over some steps of a history, and the share of that time spent waiting for data."""
    _, _, rates, *_, waiting = rows.T.astype(np.float64)
    return float(len(rates) / (1 / rates).sum()), float(np.average(waiting, weights=1 / rates))
