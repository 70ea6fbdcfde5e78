"""Applies what a user knows and a program does not say: a kernel's cost, or a loop's count."""

import json
from collections.abc import Iterator, Mapping, Sequence

from tpugraphs.base.arrays import amount_of
from tpugraphs.base.errors import InputError, first_few
from tpugraphs.compiler.opcodes import is_idle
from tpugraphs.xla.attributes import StatedCost, backend_setting
from tpugraphs.xla.kernels import MATMULS, Kernel, Schedule
from tpugraphs.xla.messages import text

Cost = float | Mapping[str, float]  # The seconds of one run, or some fields of a `StatedCost`.

_MOST_LISTED_NAMES = 8  # An error lists no more of the names that the user could have meant.


def state_loops(schedules: Sequence[Schedule], loops: Mapping[str, float]) -> None:
    """Gives each named loop in the schedules the number of rounds that the user has stated."""
    for name, count in loops.items():
        all_loops = [kernel for kernel in _kernels_of(schedules) if kernel.op.opcode == "while"]
        for loop in _named(all_loops, name, noun="loop"):
            loop.stated = amount_of(f"the count of {name}", count, may_be_zero=True)


def state_costs(schedules: Sequence[Schedule], costs: Mapping[str, Cost]) -> None:
    """Gives each named kernel in the schedules the seconds or the work that the user has stated."""
    for name, cost in costs.items():
        kernels = [kernel for kernel in _kernels_of(schedules) if kernel.body]
        if isinstance(cost, Mapping):
            _state_work(kernels, name, cost)
        else:
            _state_seconds(kernels, name, cost)


def _kernels_of(schedules: Sequence[Schedule]) -> list[Kernel]:
    return [kernel for schedule in schedules for kernel in schedule.walk()]


def _state_seconds(kernels: list[Kernel], name: str, seconds: float) -> None:
    for kernel in _main_kernels(_named(kernels, name, noun="kernel")):
        kernel.stated = amount_of(f"the seconds of {name}", seconds, may_be_zero=True)


def _state_work(kernels: list[Kernel], name: str, work: Mapping[str, float]) -> None:
    """Stores the work in the named custom calls, just where a kernel's author would state it."""
    if not work or not set(work) <= set(StatedCost._fields):
        raise InputError(f"the cost of {name} must give any of: {', '.join(StatedCost._fields)}.")
    cost_estimate = {
        key: amount_of(f"the {key} of {name}", amount, may_be_zero=True)
        for key, amount in work.items()
    }
    custom_calls = [kernel for kernel in kernels if kernel.op.opcode == "custom-call"]
    for kernel in _named(custom_calls, name, noun="custom call"):
        kernel.op.proto.backend_config = json.dumps({"cost_estimate": cost_estimate}).encode()


def _main_kernels(kernels: list[Kernel]) -> list[Kernel]:
    """Returns the kernels that a user means, among all that share a name.

    One line of source may also give kernels that only count a loop or slice an input. The main
    ones are the custom calls, or else the matmuls, or else those with the most bytes to move.
    """
    custom_calls = [
        kernel
        for kernel in kernels
        if kernel.hero.opcode == "custom-call" and not is_idle(kernel.hero)
    ]
    if custom_calls:
        return custom_calls
    matmuls = [kernel for kernel in kernels if kernel.hero.opcode in MATMULS]
    if matmuls:
        return matmuls
    most_bytes = max(map(_moved_bytes, kernels))
    return [kernel for kernel in kernels if _moved_bytes(kernel) == most_bytes]


def _moved_bytes(kernel: Kernel) -> float:
    return sum(op.bytes for op in (*kernel.reads, *kernel.outputs))


def _named(kernels: list[Kernel], name: str, noun: str) -> list[Kernel]:
    """Returns the kernels that go by this name. If none does, the error calls them `noun`."""
    matches = [kernel for kernel in kernels if name and name in _names_of(kernel)]
    if matches:
        return matches
    known_names = dict.fromkeys(kernel.source or kernel.op.name for kernel in kernels)
    listed = first_few(list(known_names), _MOST_LISTED_NAMES)
    raise InputError(f"has no {noun} called {name[:80]!r}. It has: {listed}.")


def _names_of(kernel: Kernel) -> Iterator[str]:
    """Yields every name by which a user may mean a kernel. Some may be empty."""
    op = kernel.op
    yield op.name
    yield text(op.proto.custom_call_target)
    yield backend_setting(op, "name") or ""  # This is the name of a Pallas kernel's function.

    # JAX names an op by its scopes and then its primitive, as in "jit(step)/attention/exp".
    *scopes, _ = text(op.proto.metadata.op_name).split("/")
    if scopes:
        yield scopes[-1]

    # A line of source may be given with any number of its folders, as in "models/net.py:12".
    path_parts = (kernel.source or "").split("/")
    for first in range(len(path_parts)):
        yield "/".join(path_parts[first:])
