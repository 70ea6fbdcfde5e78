"""Looks up the function that counts an op's cost, by its opcode or its custom call's target."""

import re
from collections.abc import Callable

from tpugraphs.compiler import opcodes
from tpugraphs.timing.costs.work import Work
from tpugraphs.xla.messages import text
from tpugraphs.xla.program import Op

CostFunction = Callable[[Op, Work], None]  # It adds an op's work to that of the op's kernel.

_BY_OPCODE: dict[str, CostFunction] = {}
_BY_TARGET: dict[str, CostFunction] = {}  # The keys are regular expressions.


def register(*names: str, custom_call: str | None = None) -> Callable[[CostFunction], CostFunction]:
    """Returns a decorator that registers a cost function.

    Args:
        *names: the opcodes whose cost the function counts.
        custom_call: a regular expression for the custom calls whose cost it counts. It is matched
            at the start of "TARGET NAME", where a Pallas kernel's name is a part of NAME. If
            several patterns match, the one that was registered last counts.
    """

    def add(cost_function: CostFunction) -> CostFunction:
        for opcode in names:
            _BY_OPCODE[opcode] = cost_function
        if custom_call:
            _BY_TARGET[custom_call] = cost_function
        return cost_function

    return add


def add_cost(op: Op, work: Work) -> None:
    """Adds the op's work to its kernel's, or notes there that its cost is unknown."""
    cost_function = _custom_call_function(op) or _BY_OPCODE.get(op.opcode)
    if cost_function:
        cost_function(op, work)
    else:
        work.count_only_bytes(op.opcode)
    is_float64_array = op.shape.dtype in ("f64", "c128") and op.shape.elements > 1
    if is_float64_array and work.assumed.emulates_float64 and op.opcode not in opcodes.MOVES:
        work.unknown = "a TPU emulates float64, at a cost that is not known"


def _custom_call_function(op: Op) -> CostFunction | None:
    """Returns the last cost function whose pattern matches, if the op is a custom call."""
    if op.opcode != "custom-call":
        return None
    target = text(op.proto.custom_call_target)
    name = text(op.proto.metadata.op_name) or op.name
    for pattern, cost_function in reversed(_BY_TARGET.items()):
        if re.match(pattern, f"{target} {name}"):
            return cost_function
    return None
