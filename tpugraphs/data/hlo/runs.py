"""The dataset's `ModuleTuningData`: a module with the runs that were measured on it."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np

from tpugraphs.data.arrays import frozen
from tpugraphs.data.configs import Configs, configs_for
from tpugraphs.data.hlo import messages
from tpugraphs.data.hlo.features import axis_slots, summarised
from tpugraphs.data.hlo.module import Module
from tpugraphs.data.record import Record
from tpugraphs.data.schema import AXIS_SLOTS, LAYOUT_SLOTS, TILE_FEATURES, Kind
from tpugraphs.errors import InputError


def tuning_record(data: Any, kind: Kind, name: str) -> Record:
    """Its configs are the runs that did not fail, in order, as in the dataset's `.npz`."""
    runs = [run for run in data.runs if not run.failed]
    timed = [run for run in runs if run.profile.compute_time_ns > 1]
    runs = timed or runs
    if not all(run.HasField(kind) for run in runs):
        raise InputError(f"has {kind} runs mixed with runs of another kind, or of none.")
    runtimes = frozen(np.array([run.profile.compute_time_ns for run in runs], float))

    graph = Module(data.module).graph(list(data.configurable) if kind == "layout" else None)
    if kind == "layout":
        configs = _layout_configs(runs, len(data.configurable))
    else:
        rows = np.reshape([_tile_features(run.tile.sizes) for run in runs], (-1, TILE_FEATURES))
        configs = configs_for(graph, rows, "a tile size")
    if not timed:
        return Record(name, graph, configs)
    defaults = runtimes[[run.is_default for run in runs]]
    normalizers = None
    if kind == "tile" and len(defaults):
        normalizers = frozen(np.full(len(runs), defaults[0]))
    return Record(name, graph, configs, runtimes, normalizers)


def _tile_features(sizes: Any) -> list[float]:
    lists = (sizes.kernel, sizes.output, sizes.input)
    empty = [0.0] * (AXIS_SLOTS + 2)
    return [x for bounds in lists for x in (summarised(bounds, AXIS_SLOTS) if bounds else empty)]


def _layout_configs(runs: Sequence[Any], columns: int) -> Configs:
    numbers: list[dict[bytes, int]] = [defaultdict(count().__next__) for _ in range(columns)]
    choices = []
    for run in runs:
        nodes = run.layout.layouts.nodes
        if len(nodes) != columns:
            raise InputError(
                f"a run has layouts for {len(nodes)} nodes, but {columns} nodes are configurable."
            )
        choices.append(np.fromiter(map(dict.__getitem__, numbers, nodes), np.int32, columns))
    options = [np.reshape([*map(_layout_slots, known)], (-1, LAYOUT_SLOTS)) for known in numbers]
    return Configs.from_choices(options, np.reshape(choices, (len(runs), columns)))


def _layout_slots(serialised: bytes) -> list[int]:
    node = messages.parse("NodeLayouts", serialised)
    if node is None or len(node.tensors) > 3:
        raise InputError("a run's layouts are damaged. Download or copy the file again.")
    return axis_slots([*(tensor.axes for tensor in node.tensors), (), (), ()][:3])
