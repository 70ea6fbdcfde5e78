"""Says what each op adds to its kernel's work, besides the bytes that the kernel moves.

A cost is a function that takes an op and the kernel's `Work`, and adds to that work. The modules
here register their costs when they are imported.
"""

from tpugraphs.timing.costs import custom_calls, factorisations, fourier, indexing, ops, sorting
from tpugraphs.timing.costs.registry import add_cost, register

__all__ = [
    "add_cost",
    "custom_calls",
    "factorisations",
    "fourier",
    "indexing",
    "ops",
    "register",
    "sorting",
]
