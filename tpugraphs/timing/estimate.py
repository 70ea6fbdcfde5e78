"""How long a program takes, whether it fits, and where the time goes."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tpugraphs.errors import concerning
from tpugraphs.files import StrPath
from tpugraphs.timing.device_model import DeviceModel
from tpugraphs.timing.devices import slice_named
from tpugraphs.timing.kernel_rows import BOUNDS, KernelEstimate, kernel_rows
from tpugraphs.timing.model import TimeModel, as_time_model, device_model, warn_if_uncalibrated
from tpugraphs.timing.perfetto import write_trace
from tpugraphs.timing.planning import Plan, Route, plan_of, without_garbage_collection
from tpugraphs.timing.sources import named_or_local, source_of
from tpugraphs.timing.timeline import Timeline
from tpugraphs.timing.units import duration, size
from tpugraphs.timing.work import Workbook
from tpugraphs.timing.workload import Workload, workload_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class Estimate:
    """What `estimate` returns. Times are of one call, and bytes are of one device.

    Attributes:
        name: the program's.
        device: as in "tpu-v5e:4x4".
        route: "compiled" if the kernels are the compiler's own, and "predicted" if they are ours.
        checked: the model has learned from measurements of this device.
        seconds: the likeliest time.
        interval: holds the true time in 80% of cases, if nothing is `unknown`.
        peak_bytes, memory_bytes: the most memory in use at once, and how much there is.
        split: the seconds by what bounds the kernels, and the call's "overhead".
        kernels: those that add most come first.
        unknown: the "name", "source" and "cause" of each thing whose cost nothing tells. With any,
            `seconds` is a lower bound.
    """

    name: str
    device: str
    route: Route
    checked: bool
    seconds: float
    interval: tuple[float, float]
    peak_bytes: int
    memory_bytes: int
    split: dict[str, float]
    kernels: list[KernelEstimate]
    unknown: list[dict[str, str | None]]
    _timeline: Timeline = field(kw_only=True)

    @property
    def fits(self) -> bool:
        return not self.excess_bytes

    @property
    def excess_bytes(self) -> int:
        """By how much it does not fit."""
        return max(0, self.peak_bytes - self.memory_bytes)

    def as_json(self) -> dict[str, Any]:
        """What `tpugraphs estimate --json` prints."""
        fields = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        return fields | {
            "interval": [*self.interval],
            "kernels": [dict(vars(kernel)) for kernel in self.kernels],
            "fits": self.fits,
            "excess_bytes": self.excess_bytes,
        }

    def plot(self) -> "Figure":
        """A roofline, and a breakdown of the time."""
        from tpugraphs.timing.plots import plot_kernels

        device = slice_named(self.device).device
        return plot_kernels(f"{self.name} on {self.device}", self.kernels, self.seconds, device)

    def save_trace(self, path: StrPath) -> None:
        """Writes the predicted timeline, which https://ui.perfetto.dev opens."""
        write_trace(Path(path).expanduser(), f"{self.device} (predicted)", self._timeline)

    def __repr__(self) -> str:
        low, high = map(duration, self.interval)
        room = "fits in" if self.fits else f"is {size(self.excess_bytes)} more than"
        return (
            f"{self.name} on {self.device} takes {'at least ' * bool(self.unknown)}"
            f"{duration(self.seconds)} (80%: {low} to {high}).\n"
            f"Its peak of {size(self.peak_bytes)} {room} the {size(self.memory_bytes)} of a device."
        )


def estimate(
    fn: Any, *args: Any, device: str | None = None, model: TimeModel | StrPath | None = None
) -> Estimate:
    """Predicts the time and memory of one call, without running it.

    Args:
        fn: a JAX function, jitted or not; a lowered or compiled program; or the path of an HLO or
            StableHLO file, or of a dump folder.
        args: a function's arguments. A `jax.ShapeDtypeStruct` needs no memory, and its sharding
            may be over a `simulated_mesh`.
        device: as in "tpu-v5e" or "tpu-v5e:4x4". By default, this machine's.
        model: a `TimeModel` or its folder. By default, the pretrained one.
    """
    where = named_or_local(device)
    model = as_time_model(model)
    source = source_of(fn, args, where)
    with concerning(fn if isinstance(fn, str | Path) else "the program"):
        found = estimate_plan(plan_of(source, where), device_model(model, where.device))
    warn_if_uncalibrated(model, where.device)
    return found


@without_garbage_collection()
def estimate_plan(plan: Plan, model: DeviceModel) -> Estimate:
    workload = workload_of(plan.schedule, Workbook(plan.where))
    found = model.predict(workload)
    kernels = kernel_rows(workload, model.roofline, found)
    split = dict.fromkeys(BOUNDS, 0.0) | {"overhead": found.overhead}
    for kernel in kernels:
        split[kernel.bound] += kernel.total_seconds
    return Estimate(
        plan.name,
        str(plan.where),
        plan.route,
        model.programs > 0,
        found.total,
        found.interval,
        int(plan.peak_bytes),
        plan.where.device.memory_bytes,
        split,
        kernels,
        _unknown(workload, kernels, found.timeline),
        _timeline=found.timeline,
    )


def _unknown(
    workload: Workload, kernels: list[KernelEstimate], timeline: Timeline
) -> list[dict[str, str | None]]:
    targets = {
        kernel.op.name: workload.works[kind].unknown for kernel, kind in workload.kinds.items()
    }
    calls = [
        (row.name, row.source, f"{targets[row.name]} has no known cost, so only its bytes count")
        for row in kernels
        if row.unknown
    ]
    loops = [
        (loop.op.name, loop.source, "the loop has no known count, so it counts once")
        for loop in timeline.unknown_loops
    ]
    return [dict(zip(("name", "source", "cause"), row, strict=True)) for row in calls + loops]
