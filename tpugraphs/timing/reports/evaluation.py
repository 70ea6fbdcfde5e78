"""Sets predicted times beside measured ones, kernel by kernel, and sums up the errors."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from typing_extensions import TypedDict  # Before Python 3.12, pydantic takes no other.

from tpugraphs.timing.model.device_model import DeviceModel
from tpugraphs.timing.model.workload import Workload
from tpugraphs.timing.reports.kernel_rows import bounds_of, kernel_identity

SHORTEST_JUDGED_SECONDS = 5e-6  # Seconds. A shorter kernel's time is mostly the profiler's.


class Compared(TypedDict):
    """The predicted and the measured times of one program.

    Attributes:
        name: the program's name.
        device: the device or slice that it ran on.
        measured_seconds: the measured time of a whole call, if the profile has one.
        seconds: the predicted time of a whole call.
        interval: the range that should hold the measured time in 80% of cases.
        analytic_seconds: the time that the roofline alone predicts, fitted to nothing.
        kernels: a row for each measured kernel, with the same three times for one run. The
            kernels that lose most time against their prediction come first.
    """

    name: str
    device: str
    measured_seconds: float | None
    seconds: float
    interval: tuple[float, float]
    analytic_seconds: float
    kernels: list[dict[str, Any]]


def compared(model: DeviceModel, workload: Workload) -> Compared:
    """Returns the model's predictions for a measured program, beside the measurements."""
    prediction = model.predict(workload)
    analytic = DeviceModel.untrained(model.platform).predict(workload)
    bounds = bounds_of(model.roofline, workload)
    timings = workload.profile.timings if workload.profile else {}

    rows: list[dict[str, Any]] = []
    for kernel, timing in timings.items():
        distinct = workload.rows.get(kernel)
        if distinct is None or workload.is_overlapped(kernel):
            continue
        is_unknown = workload.works[distinct].unknown and not prediction.is_recalled[distinct]
        rows.append(
            {
                **kernel_identity(kernel),
                "count": timing.runs,
                "measured_seconds": timing.seconds,
                "seconds": float(prediction.profiled[distinct]),
                "analytic_seconds": float(analytic.profiled[distinct]),
                "bound": bounds[distinct],
                "unknown": bool(is_unknown),
            }
        )
    rows.sort(key=lambda row: row["count"] * (row["seconds"] - row["measured_seconds"]))
    return Compared(
        name=workload.name,
        device=str(workload.cluster),
        measured_seconds=workload.seconds or None,
        seconds=prediction.total,
        interval=prediction.interval,
        analytic_seconds=analytic.total,
        kernels=rows,
    )


def summary(programs: Sequence[Compared]) -> dict[str, Any]:
    """Returns the errors of whole "programs" and of their "kernels".

    Errors are shares of the measured time. Kernels shorter than `SHORTEST_JUDGED_SECONDS` are
    left out. The programs' "coverage" is the share whose measured time lies in their interval.
    """
    timed_programs = [program for program in programs if program["measured_seconds"]]
    kernels = [kernel for program in programs for kernel in program["kernels"]]
    judged_kernels = [
        kernel for kernel in kernels if kernel["measured_seconds"] >= SHORTEST_JUDGED_SECONDS
    ]
    is_covered = [_is_in_interval(program) for program in timed_programs]
    coverage = float(np.mean(is_covered)) if is_covered else None
    return {
        "programs": {**_errors(timed_programs), "coverage": coverage},
        "kernels": _errors(judged_kernels),
    }


def _is_in_interval(program: Compared) -> bool:
    low, high = program["interval"]
    measured = program["measured_seconds"]
    return measured is not None and low <= measured <= high


def _errors(rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Returns the median and the mean relative error, of the model and of the roofline alone."""
    figures: dict[str, Any] = {"count": len(rows)}
    for prefix in ("", "analytic_"):
        errors = [abs(row[f"{prefix}seconds"] / row["measured_seconds"] - 1) for row in rows]
        figures[f"{prefix}median_error"] = float(np.median(errors)) if errors else None
        figures[f"{prefix}mean_error"] = float(np.mean(errors)) if errors else None
    return figures
