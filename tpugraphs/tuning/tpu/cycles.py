"""Adding up the estimates in compiled TPU code."""

import re
from functools import cache

_COMPUTATION = re.compile(r"^(ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_CYCLES = re.compile(r'"estimated_cycles":"?(\d+)')
_TRIPS = re.compile(r'"known_trip_count":\{"n":"?(\d+)')
_CALLED = re.compile(
    r"\b(?:body|condition|calls|to_apply|\w+_computations?)=(\{[^}]*\}|%[\w.-]+)",
)


def estimated_cycles(hlo: str) -> int:
    """Each instruction counts as often as it runs, where that is known.

    A loop whose length the compiler does not know counts once, and so does each branch.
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
        trips = _TRIPS.search(line)
        return (int(trips[1]) if trips else 1) * sum(map(of_computation, called))

    return sum(of_computation(name) for entry, name, _ in computations if entry)
