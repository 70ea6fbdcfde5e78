"""Choosing the bench for a target."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from tpugraphs.errors import InputError
from tpugraphs.tuning.bench import Bench
from tpugraphs.tuning.measurement import Measurer
from tpugraphs.tuning.space import LayoutSpace
from tpugraphs.tuning.tpu.compiler import TOPOLOGIES, Compiler
from tpugraphs.tuning.tpu.estimates import Estimator


@contextmanager
def open_bench(
    space: LayoutSpace, args: tuple[Any, ...], estimate: str | None, repeats: int
) -> Iterator[Bench]:
    if estimate is None:
        yield Measurer(space, args, repeats)
        return
    if estimate not in TOPOLOGIES:
        raise InputError(f"there are no estimates for {estimate!r}, only: {', '.join(TOPOLOGIES)}.")
    with closing(Compiler(estimate)) as compiler:
        yield Estimator(space, args, compiler)
