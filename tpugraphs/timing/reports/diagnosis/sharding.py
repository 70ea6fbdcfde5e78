"""Finds work and arrays that every device repeats, and transfers that are soon undone.

After partitioning, all devices run the same program. An op gives them different results only if it
depends on a sharded argument or on the device's ID. Such an op is *varying*. Every other op is
*replicated*: each device computes the same values.
"""

from collections import defaultdict
from collections.abc import Iterator

from tpugraphs.base.errors import first_few
from tpugraphs.compiler import opcodes
from tpugraphs.hardware.links import best_bandwidth, group_size
from tpugraphs.hardware.roofline import UNITS
from tpugraphs.timing.reports.diagnosis.buffers import argument_name
from tpugraphs.timing.reports.diagnosis.evidence import Evidence, Finding
from tpugraphs.xla.computations import depth_first
from tpugraphs.xla.kernels import COLLECTIVES, Kernel
from tpugraphs.xla.program import Op

# These are the *light* ops. They could work on one device's part of an array just as well as on all
# of it, so they are no reason to gather the array.
_LIGHT_OPCODES = {*opcodes.ELEMENTWISE, "reshape", "transpose", "copy"}
# Replicated arguments are normal in data parallelism, where each device has all the weights. They
# count as filling a device's memory only above this share of it.
_MOST_REPLICATED_SHARE_OF_MEMORY = 0.5
_MOST_ARGUMENTS_NAMED = 2


def find(evidence: Evidence) -> Iterator[Finding]:
    """Yields findings on replicated work, on replicated arguments and on needless resharding."""
    plan = evidence.plan
    devices = plan.devices or 1
    knows_shardings = len(plan.is_split) == len(plan.usage.arguments)
    if devices == 1 or not knows_shardings:
        return
    flow = evidence.flow
    device_ids = [op for op in flow.users if op.opcode in ("partition-id", "replica-id")]
    varying = _varying_ops(device_ids, evidence, devices)
    # A device slices out its own part of an array at offsets that it computes from its ID. So any
    # scalar that depends on the ID is taken to be such an offset.
    offsets = set(flow.downstream(device_ids, lambda op: op.shape.elements <= 1))
    yield from _replicated_work(evidence, varying, devices)
    yield from _replicated_arguments(evidence, offsets, devices)
    yield from _undone_transfers(evidence, offsets)


def _varying_ops(device_ids: list[Op], evidence: Evidence, devices: int) -> set[Op]:
    """Returns the ops whose results may differ from one device to the next."""
    plan = evidence.plan
    sharded = [op for op in plan.usage.arguments if plan.is_split[op.proto.parameter_number]]

    def may_vary(op: Op) -> bool:
        # Over all the devices, these two collectives leave the same result on every one.
        if op.opcode in ("all-gather", "all-reduce"):
            return group_size(op, plan.cluster) < devices
        return True

    return set(evidence.flow.downstream([*device_ids, *sharded], may_vary))


def _replicated_work(evidence: Evidence, varying: set[Op], devices: int) -> Iterator[Finding]:
    """Yields a finding if all devices compute the same matmuls, whose batch could be split."""
    flow = evidence.flow
    matmuls = [op for op in evidence.matmuls if op not in varying]
    if not matmuls:
        return
    slowest = max(matmuls, key=lambda op: evidence.seconds[flow.kernels[op]])
    rows = max(slowest.shape.dims[:-1], default=1)
    if rows < devices:
        return

    def is_replicated_work(op: Op) -> bool:
        return op not in varying and not evidence.is_state(op) and op.opcode not in COLLECTIVES

    replicated = flow.connected(matmuls, is_replicated_work)
    inputs = list(dict.fromkeys(source for op in replicated for source in flow.inputs[op]))
    needed_whole = _needed_whole(varying, evidence)
    gathers = [op for op in inputs if op.opcode == "all-gather" and op not in needed_whole]
    batch = _batch_argument(inputs, slowest)

    # A kernel gets faster only if its main op, its `hero`, is replicated work. One that merely has
    # a replicated op fused into other work would take as long as before.
    heroes = (set(replicated) - needed_whole) | set(matmuls)
    kernels = [kernel for kernel in evidence.runs if kernel.hero in heroes]
    saved_seconds = sum(_saved_by_splitting(kernel, batch, evidence, devices) for kernel in kernels)
    # The largest gather is taken to be that of the batch, which would become needless.
    largest_gather = sorted(gathers, key=lambda op: op.bytes)[-1:]
    saved_seconds += evidence.seconds_of(evidence.kernels_with(largest_gather))
    saved_seconds -= _seconds_to_gather(needed_whole.intersection(matmuls), evidence)

    arrays = [*replicated, *gathers]
    if batch:
        arrays.append(batch)
    scales = {op: 1 / devices for op in arrays if op not in needed_whole}
    advice = (
        f"All {devices:,} devices compute the same {slowest.shape}, since both its operands are "
        "replicated. Split its batch over the mesh."
    )
    yield Finding(
        "replication", slowest.origin.source, advice, saved_seconds, evidence.bytes_saved(scales)
    )


def _batch_argument(inputs: list[Op], matmul: Op) -> Op | None:
    """Returns the first argument among the inputs whose leading axis is that of the matmul."""
    for op in inputs:
        if op.opcode == "parameter" and op.shape.dims[:1] == matmul.shape.dims[:1]:
            return op
    return None


def _saved_by_splitting(
    kernel: Kernel, batch: Op | None, evidence: Evidence, devices: int
) -> float:
    """Returns the seconds that a kernel would save if each device took a part of its batch.

    Every device would still have to read all of the weights.
    """
    work = evidence.work(kernel)

    def is_weight(operand: Op) -> bool:
        producers = evidence.flow.behind(operand)
        return all(op.opcode == "parameter" and op is not batch for op in producers)

    weight_bytes = sum(op.bytes * work.needed[op] for op in kernel.reads if is_weight(op))
    weight_share = min(1, weight_bytes / max(1, work.bytes))
    factors = dict.fromkeys((*UNITS["matrix"], *UNITS["vector"]), 1 / devices)
    factors |= dict.fromkeys(UNITS["memory"], weight_share + (1 - weight_share) / devices)
    return evidence.seconds_saved(kernel, factors)


def _needed_whole(varying: set[Op], evidence: Evidence) -> set[Op]:
    """Returns the replicated ops that each device needs in full.

    A varying op reads all of a replicated input, as a matmul does whose weights alone are sharded.
    The exception is a dynamic slice. The ops that compute such an input are needed in full too,
    back to the matmuls and the collectives before them.
    """
    flow = evidence.flow
    whole_readers = [op for op in varying if op.opcode != "dynamic-slice"]
    inputs = [source for op in whole_readers for source in flow.inputs[op]]
    replicated_inputs = [op for op in inputs if op not in varying]

    def inputs_to_follow(op: Op) -> list[Op]:
        if op in evidence.matmuls or op.opcode in COLLECTIVES:
            return []
        return flow.inputs[op]

    return set(depth_first(replicated_inputs, inputs_to_follow))


def _seconds_to_gather(ops: set[Op], evidence: Evidence) -> float:
    """Returns the least time to gather the largest of these results again, once they are split."""
    kernels = evidence.flow.kernels
    bytes_per_call = (op.bytes * evidence.runs.get(kernels[op], 0) for op in ops if op in kernels)
    return max(bytes_per_call, default=0) / best_bandwidth(evidence.plan.cluster)


def _replicated_arguments(evidence: Evidence, offsets: set[Op], devices: int) -> Iterator[Finding]:
    """Yields a finding if each device holds all of some arguments that should be sharded.

    If memory is short, every replicated argument counts. Otherwise an argument counts only if each
    device uses nothing but its own part of it.
    """
    flow = evidence.flow
    plan = evidence.plan

    def could_be_sharded(op: Op) -> bool:
        if plan.is_split[op.proto.parameter_number] or not flow.users[op]:
            return False
        is_in_main_memory = not op.shape.space
        return op.shape.elements >= devices and is_in_main_memory

    arguments = [op for op in plan.usage.arguments if could_be_sharded(op)]
    memory_bytes = plan.cluster.device.memory_bytes
    replicated_bytes = sum(op.bytes for op in arguments)
    fills_memory = replicated_bytes > _MOST_REPLICATED_SHARE_OF_MEMORY * memory_bytes
    if plan.peak_bytes > memory_bytes or fills_memory:
        # Their gradients and updates, which have the same sizes, would be sharded too.
        argument_dims = {op.shape.dims for op in arguments}
        shrinking = arguments + [op for op in flow.kernels if op.shape.dims in argument_dims]
    else:
        arguments = [op for op in arguments if _only_parts_are_used(op, evidence, offsets)]
        shrinking = arguments
    if not arguments:
        return

    largest_first = sorted(arguments, key=lambda op: -op.bytes)
    nearest_users_first = reversed(flow.downstream([largest_first[0]]))
    lines = (op.origin.source for op in nearest_users_first if op.origin.source)
    names = first_few([argument_name(op) for op in largest_first], _MOST_ARGUMENTS_NAMED)
    advice = f"Each of {devices:,} devices holds all of {names}. Split each over the mesh."
    saved_bytes = evidence.bytes_saved(dict.fromkeys(shrinking, 1 / devices))
    yield Finding("replication", next(lines, None), advice, bytes=saved_bytes)


def _only_parts_are_used(op: Op, evidence: Evidence, offsets: set[Op]) -> bool:
    """Says whether each device, after some light ops, keeps only its own part of an op's result."""
    _, consumers = _light_ops_after(op, evidence)
    if not consumers:
        return False
    return all(_slices_devices_part(consumer, evidence, offsets) for consumer in consumers)


def _slices_devices_part(op: Op, evidence: Evidence, offsets: set[Op]) -> bool:
    return op.opcode == "dynamic-slice" and not offsets.isdisjoint(evidence.flow.inputs[op])


def _light_ops_after(start: Op, evidence: Evidence) -> tuple[list[Op], list[Op]]:
    """Returns two lists: `start` with the light ops that follow it, and their other consumers.

    Both are empty if the program returns the result of any op in the first list, since that result
    is needed with the sharding that it has.
    """
    flow = evidence.flow
    light_ops = flow.downstream([start], lambda op: op.opcode in _LIGHT_OPCODES)
    light_set = set(light_ops)
    if any(op in light_set for producers in flow.results for op in producers):
        return [], []
    users = dict.fromkeys(user for op in light_ops for user in flow.users[op])
    consumers = [user for user in users if user not in light_set]
    return light_ops, consumers


def _undone_transfers(evidence: Evidence, offsets: set[Op]) -> Iterator[Finding]:
    """Yields a finding for each line of source that reshards an array only for light ops.

    After those ops, the array goes back to its earlier sharding. An all-gather is undone when each
    device slices out its own part again, and an all-to-all is undone by a second all-to-all.
    """
    transfers_by_line: dict[str | None, list[Op]] = defaultdict(list)
    scales_by_line: dict[str | None, dict[Op, float]] = defaultdict(dict)
    for op in evidence.flow.kernels:
        if op.opcode == "all-gather" and _only_parts_are_used(op, evidence, offsets):
            light_ops, _ = _light_ops_after(op, evidence)
            scale = 1 / group_size(op, evidence.plan.cluster)
            scales_by_line[op.origin.source] |= dict.fromkeys(light_ops, scale)
            transfers_by_line[op.origin.source].append(op)
        elif op.opcode == "all-to-all":
            _, consumers = _light_ops_after(op, evidence)
            if consumers and all(_undoes(consumer, op, evidence) for consumer in consumers):
                transfers_by_line[op.origin.source] += [op, *consumers]

    for source, transfers in transfers_by_line.items():
        first = transfers[0]
        advice = (
            f"An {first.opcode} reshards {first.shape} for elementwise work alone, and then it is "
            "split as before. Drop the sharding constraint."
        )
        saved_seconds = evidence.seconds_of(evidence.kernels_with(transfers))
        saved_bytes = evidence.bytes_saved(scales_by_line[source])
        yield Finding("resharding", source, advice, saved_seconds, saved_bytes)


def _undoes(later: Op, transfer: Op, evidence: Evidence) -> bool:
    """Says whether a later op is the same collective, over as many devices."""
    if later.opcode != transfer.opcode:
        return False
    cluster = evidence.plan.cluster
    return group_size(later, cluster) == group_size(transfer, cluster)
