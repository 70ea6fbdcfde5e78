"""Adding up the estimates in compiled TPU code."""

import re
from functools import cache

_COMPUTATION = re.compile(r"^(ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_CYCLES = re.compile(r'"estimated_cycles":"?(\d+)')
_CONDITION = re.compile(r"\bcondition=%([\w.-]+)")
# How `scan` and `fori_loop` end up: a counter, from 0, is compared with a constant.
_BOUND = re.compile(
    r"(%[\w.-]+) = [su]\d+\[\]\S* constant\((\d+)\).*ROOT [^\n]* compare\(\S+, \1\), direction=LT",
    re.DOTALL,
)
_CALLED = re.compile(
    r"\b(?:body|condition|calls|to_apply|\w+_computations?)=(\{[^}]*\}|%[\w.-]+)",
)


def estimated_cycles(hlo: str) -> int:
    """Each instruction counts as often as it runs, where that is known.

    A loop without a constant bound counts once, and so does each branch.
    """
    computations = _COMPUTATION.findall(hlo)
    bodies = {name: body for _, name, body in computations}

    @cache
    def of_computation(name: str) -> int:
        return sum(map(of_instruction, bodies.get(name, "").splitlines()))

    def of_instruction(line: str) -> int:
        if own := _CYCLES.search(line):
            return int(own[1])
        called = re.findall(r"%([\w.-]+)", " ".join(_CALLED.findall(line)))
        condition = _CONDITION.search(line)
        bound = condition and _BOUND.search(bodies[condition[1]])
        return (int(bound[2]) if bound else 1) * sum(map(of_computation, called))

    return sum(of_computation(name) for entry, name, _ in computations if entry)
