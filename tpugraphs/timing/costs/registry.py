"""Which cost belongs to which opcode or custom call."""

import re
from collections.abc import Callable

from tpugraphs.compiler import opcodes
from tpugraphs.timing.costs.work import Work
from tpugraphs.xla.messages import text
from tpugraphs.xla.program import Op

Cost = Callable[[Op, Work], None]

_BY_OPCODE: dict[str, Cost] = {}
_BY_TARGET: dict[str, Cost] = {}


def register(*names: str, custom_call: str | None = None) -> Callable[[Cost], Cost]:
    """Registers a cost for these opcodes, and for the custom calls that the pattern matches.

    It is matched at the start of "TARGET NAME", where the name of a Pallas kernel is in the second.
    Of several that match, the one that was registered last counts.
    """

    def add(cost: Cost) -> Cost:
        _BY_OPCODE.update(dict.fromkeys(names, cost))
        if custom_call:
            _BY_TARGET[custom_call] = cost
        return cost

    return add


def add_cost(op: Op, work: Work) -> None:
    """Adds the op's work to its kernel's, or notes there that its cost is unknown."""
    cost = _cost_of_custom_call(op) or _BY_OPCODE.get(op.opcode)
    if cost:
        cost(op, work)
    else:
        work.count_only_bytes(op.opcode)
    is_double = op.shape.dtype in ("f64", "c128") and op.shape.elements > 1
    if is_double and work.assumed.emulates_float64 and op.opcode not in opcodes.MOVES:
        work.unknown = "a TPU emulates float64, at a cost that is not known"


def _cost_of_custom_call(op: Op) -> Cost | None:
    if op.opcode != "custom-call":
        return None
    name = f"{text(op.proto.custom_call_target)} {text(op.proto.metadata.op_name) or op.name}"
    matches = [cost for pattern, cost in _BY_TARGET.items() if re.match(pattern, name)]
    return matches[-1] if matches else None
