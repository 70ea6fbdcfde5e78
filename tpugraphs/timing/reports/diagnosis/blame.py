"""Assigns each kernel's time to a phase of the step, a module and a line of source."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import pandas as pd

from tpugraphs.base.errors import InputError
from tpugraphs.timing.reports.diagnosis.dataflow import Dataflow
from tpugraphs.xla.kernels import FREE, MATMULS, Kernel
from tpugraphs.xla.program import Op

_PHASES = ("forward", "recomputation", "backward", "optimiser")  # They run in this order.
_NOT_STATED = "(not stated)"
_DOMINANT_OPCODES = {*MATMULS, "custom-call"}  # Such an op decides its kernel's phase.
_LONGEST_KEYS_CHARACTERS = 80  # A message cuts a longer list of keys short.


class Blame(NamedTuple):
    """The place in the user's program that some time is charged to.

    Attributes:
        phase: "forward", "recomputation", "backward" or "optimiser".
        module: the path of the user's module, as in "Block/gate".
        line: the user's "file:line".
    """

    phase: str
    module: str
    line: str


UNKNOWN_BLAME = Blame("forward", _NOT_STATED, _NOT_STATED)


def blames_of(
    kernels: Sequence[Kernel], flow: Dataflow, phase_of: Callable[[Op], str]
) -> dict[Kernel, Blame]:
    """Returns the blame of each kernel.

    A kernel that the compiler has added has no origin in the user's code. It takes the blame of a
    kernel that it reads from, or else of one that reads from it.
    """
    blames = {}
    for kernel in kernels:
        ops = _ops_to_blame(kernel, phase_of)
        if ops:
            blames[kernel] = blame_of(ops, phase_of(ops[0]))
    _inherit_blames(blames, kernels, flow.inputs, flow)
    _inherit_blames(blames, reversed(kernels), flow.users, flow)
    return {kernel: blames.get(kernel, UNKNOWN_BLAME) for kernel in kernels}


def blame_of(ops: Sequence[Op], phase: str) -> Blame:
    """Returns the blame of the first of these ops that has a line, or else of the first."""
    ops_with_lines = (op for op in ops if op.origin.source)
    origin = next(ops_with_lines, ops[0]).origin
    module = origin.module or _NOT_STATED
    is_bare_function = module.endswith(")")  # As in "train_step()", which would say little.
    if phase == "optimiser" and is_bare_function:
        module = "optimiser"
    return Blame(phase, module, origin.source or _NOT_STATED)


def optimiser_ops(flow: Dataflow) -> set[Op]:
    """Returns the ops of the optimiser's update.

    These are the ops that follow a gradient, and those that only serve such ops, as the decay of
    a moment does.
    """
    differentiated = [op for op in flow.kernels if op.origin.gradient_pass]
    backward = [op for op in differentiated if op.origin.gradient_pass == "backward"]
    if not backward:
        return set()
    from_gradient_on = flow.downstream(backward)
    up_to_gradient = set(flow.upstream(differentiated))
    with_their_inputs = flow.upstream(from_gradient_on, lambda op: op not in up_to_gradient)
    return set(with_their_inputs) - up_to_gradient


def require_breakdown_keys(keys: Sequence[str]) -> None:
    """Raises unless the keys are one or more of `Blame`'s fields, with none repeated."""
    if keys and all(key in Blame._fields and keys.count(key) == 1 for key in keys):
        return
    requested = ", ".join(map(str, keys))[:_LONGEST_KEYS_CHARACTERS] or "nothing"
    allowed = ", ".join(Blame._fields)
    raise InputError(f"the time cannot be listed by {requested}. Give any of: {allowed}.")


def breakdown(seconds_by_blame: Mapping[Blame, float], keys: Sequence[str]) -> pd.DataFrame:
    """Returns the `seconds` and their `share`, summed by some of `Blame`'s fields, most first."""
    require_breakdown_keys(keys)
    totals: dict[tuple[str, ...], float] = defaultdict(float)
    for blame, seconds in seconds_by_blame.items():
        group = tuple(getattr(blame, key) for key in keys)
        totals[group] += seconds
    longest_first = sorted(totals, key=lambda group: -totals[group])
    rows = [(*group, totals[group]) for group in longest_first]
    table = pd.DataFrame(rows, columns=[*keys, "seconds"]).set_index(list(keys))
    return table.assign(share=table.seconds / table.seconds.sum())


def _ops_to_blame(kernel: Kernel, phase_of: Callable[[Op], str]) -> list[Op]:
    """Returns the ops that tell where a kernel comes from. The most telling comes first."""
    ops = [op for op in (kernel.hero, *kernel.body) if _has_reliable_origin(op)]
    if not ops or ops[0].opcode in _DOMINANT_OPCODES:
        return ops
    # Any other kernel may compute cheap values of earlier phases anew, so its latest phase counts.
    latest_phase = max(map(phase_of, ops), key=_PHASES.index)
    return [op for op in ops if phase_of(op) == latest_phase]


def _has_reliable_origin(op: Op) -> bool:
    # XLA shares a constant, and its broadcast, among all lines that use the same number.
    if op.opcode in FREE or op.opcode == "broadcast":
        return False
    has_scope_path = "/" in (op.origin.scope or "")
    return bool(op.origin.source) or has_scope_path


def _inherit_blames(
    blames: dict[Kernel, Blame],
    kernels: Iterable[Kernel],
    neighbours: Mapping[Op, list[Op]],
    flow: Dataflow,
) -> None:
    """Gives each kernel that has no blame the blame of its first neighbour that has one."""
    for kernel in kernels:
        if kernel in blames:
            continue
        neighbouring_ops = (neighbour for op in kernel.body for neighbour in neighbours[op])
        for op in neighbouring_ops:
            neighbouring_kernel = flow.kernels.get(op)
            if neighbouring_kernel in blames:
                blames[kernel] = blames[neighbouring_kernel]
                break
