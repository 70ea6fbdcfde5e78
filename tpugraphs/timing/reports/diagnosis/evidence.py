"""Holds all that is known of an estimated program, and predicts what a change to it would save."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import jax
import numpy as np

from tpugraphs.compiler.memory import Buffers, usage_of
from tpugraphs.compiler.planning import Plan, plan_of
from tpugraphs.compiler.sources import source_of
from tpugraphs.hardware.matrix_unit import Matmul
from tpugraphs.hardware.roofline import UNITS
from tpugraphs.hardware.slices import Slice
from tpugraphs.timing.costs.counting import WorkCache
from tpugraphs.timing.costs.work import Work
from tpugraphs.timing.model.device_model import DeviceModel, Prediction
from tpugraphs.timing.model.workload import Workload, workload_of
from tpugraphs.timing.reports.diagnosis.blame import (
    UNKNOWN_BLAME,
    Blame,
    blame_of,
    blames_of,
    optimiser_ops,
)
from tpugraphs.timing.reports.diagnosis.dataflow import Dataflow
from tpugraphs.xla.kernels import MATMULS, Kernel
from tpugraphs.xla.program import Op


@dataclass(frozen=True)
class Finding:
    """A change that would make a program faster or smaller, as `Estimate.findings` lists it.

    Attributes:
        kind: which mistake was found. It is one of these.

            - "attention": attention stores its scores, which a flash kernel would not.
            - "blocks": a Pallas kernel works in blocks that are too small.
            - "donation": an argument is returned updated, but is not donated.
            - "padding": a size leaves a part of the matrix unit, or of memory's tiles, empty.
            - "precision": matmuls are in float32, while the rest is in bfloat16.
            - "replication": every device repeats the same work, or holds the same array.
            - "resharding": an array is sent between devices, and then split as it was before.
            - "scatter": a scatter takes far longer than moving its bytes would.
        source: the "file:line" to look at, or None if the program does not say.
        advice: what is wrong, and what to do about it, in a few sentences.
        seconds: the time that the change is predicted to save in one call.
        bytes: the memory that the change is predicted to save at the peak, on one device.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import tpugraphs as tg
        >>> def update(weights, step):
        ...     return weights - step
        >>> matrix = jax.ShapeDtypeStruct((4096, 4096), jnp.float32)
        >>> finding = tg.estimate(update, matrix, matrix, device="tpu-v5e").findings[0]
        >>> finding.kind, finding.bytes // 2**20
        ('donation', 64)
        >>> print(finding.advice)
        The call updates weights, and keeps the old values too. Donate it with jit's donate_argnums.
    """

    kind: str
    source: str | None
    advice: str
    seconds: float = 0
    bytes: int = 0


@dataclass(eq=False)
class Evidence:
    """An estimated program, with what the reports derive from it.

    Many estimates are never asked for more than their time and their peak, so everything else is
    computed on first use.

    Attributes:
        plan: the program's kernels on one device, and its use of memory.
        workload: the work of those kernels.
        model: the time model of the device.
        prediction: what that model predicts for the workload.
    """

    plan: Plan
    workload: Workload
    model: DeviceModel
    prediction: Prediction

    @cached_property
    def flow(self) -> Dataflow:
        """The graph of which op reads which."""
        return Dataflow(self.plan.schedule)

    @cached_property
    def blames(self) -> dict[Kernel, Blame]:
        """The phase, the module and the line of each kernel."""
        return blames_of(list(self.plan.schedule.walk()), self.flow, self.phase)

    @cached_property
    def runs(self) -> dict[Kernel, float]:
        """How often each kernel of the timeline runs in one call."""
        runs: dict[Kernel, float] = defaultdict(float)
        for kernel, count, _ in self.prediction.timeline.totals():
            runs[kernel] += count
        return dict(runs)

    @cached_property
    def seconds(self) -> dict[Kernel, float]:
        """The time that each kernel adds to the call, with its share of the call's overhead."""
        timeline = self.prediction.timeline
        overhead_factor = self.prediction.total / (timeline.seconds or 1)
        seconds: dict[Kernel, float] = defaultdict(float)
        for kernel, _, exposed_seconds in timeline.totals():
            seconds[kernel] += exposed_seconds * overhead_factor
        return dict(seconds)

    @cached_property
    def seconds_by_blame(self) -> dict[Blame, float]:
        """The call's time, by phase, module and line.

        The compiler may fuse a weight's update into the matmul that computes its gradient. The
        optimiser is then blamed for the time that the update's bytes add to that kernel.
        """
        totals: dict[Blame, float] = defaultdict(float)
        for kernel, seconds in self.seconds.items():
            blame = self.blames[kernel]
            updates = [op for op in kernel.body if op in self._optimiser_ops]
            update_seconds = 0.0
            if updates and blame.phase != "optimiser":
                update_seconds = self._fused_update_seconds(kernel, updates)
                totals[blame_of(updates[::-1], "optimiser")] += update_seconds
            totals[blame] += seconds - update_seconds
        if not totals:
            return {UNKNOWN_BLAME: self.prediction.total}
        return dict(totals)

    @cached_property
    def matmuls(self) -> dict[Op, Matmul]:
        """The matmuls that run, with their sizes. Calls of a library's matmul are among them."""
        matmuls = {}
        for kernel in self.runs:
            product = self.work(kernel).product
            if not isinstance(product, Matmul):
                continue
            if kernel.hero.opcode in MATMULS or kernel.hero.opcode == "custom-call":
                matmuls[kernel.hero] = product
        return matmuls

    def work(self, kernel: Kernel) -> Work:
        """Returns the work of one run of a kernel."""
        return self.workload.works[self.workload.rows[kernel]]

    def phase(self, op: Op) -> str:
        """Returns an op's phase: "forward", "recomputation", "backward" or "optimiser"."""
        gradient_pass = op.origin.gradient_pass
        if gradient_pass:
            return gradient_pass
        return "optimiser" if op in self._optimiser_ops else "forward"

    def is_state(self, op: Op) -> bool:
        """Says whether an op is an argument of the program, or a part of the optimiser's update."""
        return op.opcode == "parameter" or self.phase(op) == "optimiser"

    def kernels_with(self, ops: Iterable[Op]) -> list[Kernel]:
        """Returns the kernels that run and that compute any of these ops."""
        wanted = set(ops)
        return [kernel for kernel in self.runs if not wanted.isdisjoint(kernel.body)]

    def seconds_of(self, kernels: Iterable[Kernel]) -> float:
        """Returns the time that these kernels add to the call."""
        return sum(self.seconds.get(kernel, 0) for kernel in kernels)

    def seconds_saved(self, kernel: Kernel, factors: Mapping[str, float]) -> float:
        """Returns the time that a call would save if a kernel did less work.

        Args:
            kernel: the kernel that would change.
            factors: what to multiply some of the roofline's terms by, as in `{"read": 0.5}`.
        """
        terms = self.work(kernel).terms
        present = list(terms.values())
        changed = [seconds * factors.get(term, 1) for term, seconds in terms.items()]
        before, after = self.model.roofline.seconds(np.array([present, changed]))
        return float(self.seconds[kernel] * (1 - after / before))

    def predicted_alone(
        self, function: Callable[..., object], args: Sequence[jax.ShapeDtypeStruct]
    ) -> Prediction:
        """Returns the prediction for another small program, on one of this program's devices."""
        cluster = Slice(self.plan.cluster.device)
        plan = plan_of(source_of(function, args, cluster), cluster)
        return self.model.predict(workload_of(plan.schedule, WorkCache(cluster)))

    def bytes_saved(self, scales: Mapping[Op, float], donated: Collection[int] = ()) -> int:
        """Returns by how much the peak of memory would fall after a change.

        Args:
            scales: what to multiply the sizes of these ops' results by.
            donated: the numbers of further arguments whose memory the program may reuse.
        """

        def scale(op: Op, leaf: int) -> float:
            producers = self.flow.producers(op, leaf)
            return min((scales.get(producer, 1) for producer in producers), default=1)

        return max(0, round(self._unchanged_peak_bytes - self._peak_bytes(scale, donated)))

    @cached_property
    def _optimiser_ops(self) -> set[Op]:
        return optimiser_ops(self.flow)

    def _fused_update_seconds(self, kernel: Kernel, updates: list[Op]) -> float:
        """Returns the time that a kernel would save if it wrote its gradient and did no update."""
        update_arrays = set(updates)
        for op in updates:
            update_arrays.update(op.operands)
        moved = [*kernel.reads, *kernel.outputs]
        other_bytes = sum(op.bytes for op in moved if op not in update_arrays) + kernel.hero.bytes
        other_share = min(1, other_bytes / max(1, sum(op.bytes for op in moved)))
        return self.seconds_saved(kernel, dict.fromkeys(UNITS["memory"], other_share))

    @cached_property
    def _unchanged_peak_bytes(self) -> float:
        """The peak, counted in the same way as after a change.

        The plan's peak would not do, since it may be the compiler's own account, which can differ.
        """
        return self._peak_bytes(lambda op, leaf: 1, ())

    def _peak_bytes(self, scale: Callable[[Op, int], float], donated: Collection[int]) -> float:
        usage = self.plan.usage
        buffers = Buffers(self.plan.cluster.device, scale)
        all_donated = {*usage.donated, *donated}
        return usage_of(self.plan.schedule, usage.arguments, all_donated, buffers).peak
