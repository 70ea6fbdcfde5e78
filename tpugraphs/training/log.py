"""The metrics log of a run: a line of JSON at a time, readable while the run goes on."""

import json
import time
from pathlib import Path

import numpy as np

LOG_NAME = "metrics.jsonl"


class MetricsLog:
    def __init__(self, folder: Path | None) -> None:
        self._path = folder and folder / LOG_NAME
        self._started = time.monotonic()
        self._steps: list[tuple[float, float]] = []
        self._waited = 0.0
        self._mode = "w"

    def add_step(self, loss: float, gradient_norm: float, waited: float) -> None:
        self._waited += waited
        self._steps.append((loss, gradient_norm))

    def write(self, step: int, **values: float) -> dict[str, float]:
        """A line with `values`, and the mean loss and gradient norm since the line before."""
        loss, gradient_norm = np.mean(self._steps, axis=0).tolist()
        seconds = round(time.monotonic() - self._started, 3)
        line = {"step": step, "seconds": seconds, "loss": loss, "gradient_norm": gradient_norm}
        line |= {"waited_seconds": round(self._waited, 3), **values}
        if self._path:
            with self._path.open(self._mode, encoding="utf-8") as stream:
                stream.write(json.dumps(line) + "\n")
        self._steps, self._mode = [], "a"
        return line
