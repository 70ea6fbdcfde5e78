"""Reads the tables in this folder, and turns a row's program into a profile."""

import csv
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter

from tpugraphs.assumptions.table import Assumptions
from tpugraphs.compiler.planning import plan_of
from tpugraphs.compiler.sources import source_of
from tpugraphs.data.profiles.profile import Profile
from tpugraphs.hardware.slices import slice_named

FOLDER = Path(__file__).parent

_Row = TypeVar("_Row")


def read_table(name: str, row_type: type[_Row]) -> list[_Row]:
    """Returns a table's rows as instances of a dataclass. An empty cell takes its default."""
    adapter = TypeAdapter(row_type)
    with (FOLDER / f"{name}.csv").open(newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    return [adapter.validate_python({key: x for key, x in row.items() if x}) for row in rows]


def described(
    name: str,
    device: str,
    seconds: float,
    function: Callable[..., Any],
    *args: Any,
    assumptions: Assumptions | None = None,
) -> Profile:
    """Returns the profile of a program whose source gives only a description and a time.

    Its kernels are the ones that we predict under the `assumptions`, and none
    has a time of its own.
    """
    cluster = slice_named(device)
    if assumptions:
        cluster = cluster.assuming(assumptions)
    plan = plan_of(source_of(function, args, cluster), cluster)
    return Profile(name, device, seconds, {}, plan.schedule)
