"""Makes records from what a protobuf or a text holds: a program, or the dataset's runs of one.

A file may hold thousands of kernels, so each record is returned as a `PendingRecord`: a function
that makes it. Where a function takes a `name`, None means that the module's own name is used.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import Any

import numpy as np

from tpugraphs.base.arrays import frozen
from tpugraphs.base.errors import InputError
from tpugraphs.data.configs import Configs, configs_for
from tpugraphs.data.graph import Graph
from tpugraphs.data.hlo.layouts import legal_options, sample_configs
from tpugraphs.data.hlo.module import Module, axis_slots, holds_instructions, summarised
from tpugraphs.data.record import Record
from tpugraphs.data.schema import AXIS_SLOTS, LAYOUT_SLOTS, TILE_FEATURES, Kind
from tpugraphs.xla import messages, protos
from tpugraphs.xla.internals import stages
from tpugraphs.xla.text import MLIR_BYTECODE, parse_program

# A program comes without configs, so it is given this many to rank, and always the same ones.
CANDIDATES = 256
_TENSORS_PER_NODE = LAYOUT_SLOTS // AXIS_SLOTS

PendingRecord = Callable[[], Record]


def protobuf_records(content: bytes, name: str | None) -> list[PendingRecord]:
    """Returns the records in a `TuningData`, a `ModuleTuningData` or a serialised program."""
    tuning_data = messages.parse(protos.TuningData, content)
    kernels = tuning_data.modules if tuning_data is not None else []
    if any(holds_instructions(kernel.module) for kernel in kernels):
        return _kernel_records(kernels, name)

    module_data = messages.parse(protos.ModuleTuningData, content)
    if module_data is not None and holds_instructions(module_data.module):
        kind = _kind_of(module_data)
        if kind is None and name and name.startswith("tile:"):
            kind = "tile"
        if kind is not None:
            record_name = _record_name(name, module_data.module)
            return [partial(tuning_record, module_data, kind, record_name)]

    modules = modules_in(content)
    if not modules:
        raise InputError(
            "holds no readable HLO module: it is truncated, damaged or of another kind. Give a "
            "TpuGraphs .pb record, an HloModuleProto, HLO text, StableHLO or an .npz file."
        )
    return [partial(_program_record, modules[0], name)]


def _kernel_records(
    kernels: Sequence[protos.ModuleTuningData], name: str | None
) -> list[PendingRecord]:
    """Returns a record for each kernel. If there are several, fingerprints tell their ids apart."""
    records: list[PendingRecord] = []
    for kernel in kernels:
        record_name = _record_name(name, kernel.module)
        if len(kernels) > 1:
            record_name += f"_{kernel.fingerprint:x}"
        records.append(partial(tuning_record, kernel, _kind_of(kernel) or "tile", record_name))
    return records


def modules_in(content: bytes) -> list[protos.HloModuleProto]:
    """Returns the modules in these bytes, whichever message holds them."""
    candidates = []
    tuning_data = messages.parse(protos.TuningData, content)
    if tuning_data is not None:
        candidates += [kernel.module for kernel in tuning_data.modules]
    # `--xla_dump_hlo_as_proto` writes an `HloProto`, and a `ModuleTuningData` begins like one.
    dump = messages.parse(protos.HloProto, content)
    if dump is not None:
        candidates.append(dump.module)
    bare_module = messages.parse(protos.HloModuleProto, content)
    if bare_module is not None:
        candidates.append(bare_module)
    return [module for module in candidates if holds_instructions(module)]


def parsed_records(source: str | bytes, name: str | None) -> list[PendingRecord]:
    """Returns the record of HLO text, or of StableHLO text or bytecode, which is parsed lazily."""

    def make_record() -> Record:
        return _program_record(parse_program(source), name)

    return [make_record]


def program_records(program: Any) -> list[PendingRecord]:
    """Returns the records of text, bytes, a lowered function, a message or an MLIR module."""
    if hasattr(program, "mlir_module_serialized"):  # It comes from `jax.export`.
        program = program.mlir_module_serialized
    elif hasattr(program, "operation"):  # It is an MLIR module.
        program = str(program)
    is_bytecode = isinstance(program, bytes) and program.startswith(MLIR_BYTECODE)
    if isinstance(program, str) or is_bytecode:
        return parsed_records(program, None)
    return protobuf_records(_serialised(program), None)


def _serialised(program: Any) -> bytes:
    if isinstance(program, bytes):
        return program
    if hasattr(program, "SerializeToString"):
        return program.SerializeToString()
    content = stages.serialised_module(program)
    if content is None:
        raise InputError(
            f"cannot read a {type(program).__name__} as a record. Give a path, an HloModuleProto, "
            "or a lowered function, as from jax.jit(function).lower(*args)."
        )
    return content


def _kind_of(data: protos.ModuleTuningData) -> Kind | None:
    """Returns what the runs have tuned, or None if the message may be only a dumped program."""
    if data.configurable:
        return "layout"
    # A dump has its buffer assignment where the runs would be, but never a fingerprint or a time.
    for run in data.runs:
        if data.fingerprint or run.profile.compute_time_ns:
            return "layout" if run.HasField("layout") else "tile"
    return None


def _record_name(name: str | None, module: protos.HloModuleProto) -> str:
    return name or messages.text(module.name) or "program"


def _program_record(proto: protos.HloModuleProto, name: str | None) -> Record:
    """Returns an unlabelled record of a bare program, with a fixed sample of its layouts."""
    module = Module(proto, inline=True)
    options_by_node = legal_options(module)
    configs = sample_configs(list(options_by_node.values()), CANDIDATES, seed=0)
    return Record(_record_name(name, proto), module.graph(list(options_by_node)), configs)


def tuning_record(data: protos.ModuleTuningData, kind: Kind, name: str) -> Record:
    """Returns the record of a tuned program.

    Its configs are the runs that did not fail, in order, as in the dataset's `.npz`. If any of them
    has a time, those without one are left out.
    """
    successful_runs = [run for run in data.runs if not run.failed]
    timed_runs = [run for run in successful_runs if run.profile.compute_time_ns > 1]
    runs = timed_runs or successful_runs
    if not all(run.HasField(kind) for run in runs):
        raise InputError(f"has {kind} runs mixed with runs of another kind, or of none.")

    graph = Module(data.module).graph(list(data.configurable) if kind == "layout" else None)
    configs = _configs_of(runs, graph)
    failed_runs = [run for run in data.runs if run.failed and _states_a_config(run, graph)]
    failed = _configs_of(failed_runs, graph) if failed_runs else None
    default = next((index for index, run in enumerate(runs) if run.is_default), None)

    runtimes = None
    normalizers = None
    if timed_runs:
        runtimes = frozen(np.array([run.profile.compute_time_ns for run in runs], float))
        if kind == "tile" and default is not None:
            normalizers = frozen(np.full(len(runs), runtimes[default]))
    marked_default = None if default is None else configs[default]
    return Record(
        name, graph, configs, runtimes, normalizers, failed=failed, marked_default=marked_default
    )


def _states_a_config(run: protos.Run, graph: Graph) -> bool:
    if graph.node_config_ids is None:
        return run.HasField("tile")
    return len(run.layout.layouts.nodes) == len(graph.node_config_ids)


def _configs_of(runs: Sequence[protos.Run], graph: Graph) -> Configs:
    if graph.node_config_ids is not None:
        return _layout_configs(runs, len(graph.node_config_ids))
    rows = np.reshape([_tile_features(run.tile.sizes) for run in runs], (-1, TILE_FEATURES))
    return configs_for(graph, rows, "a tile size")


def _tile_features(sizes: protos.TileSizes) -> list[float]:
    """Returns a row of `config_feat`. A window that is absent is all zeros, even its product."""
    features: list[float] = []
    for window in (sizes.kernel, sizes.output, sizes.input):
        if window:
            features += summarised(window, AXIS_SLOTS)
        else:
            features += [0.0] * (AXIS_SLOTS + 2)
    return features


def _layout_configs(runs: Sequence[protos.Run], columns: int) -> Configs:
    """Returns the runs' configs. Options are told apart by their bytes, and each is parsed once."""
    # For each column, a dictionary gives each option that it has not seen the next number.
    numberings: list[dict[bytes, int]] = [defaultdict(count().__next__) for _ in range(columns)]
    choices = []
    for run in runs:
        nodes = run.layout.layouts.nodes
        if len(nodes) != columns:
            raise InputError(
                f"a run has layouts for {len(nodes)} nodes, but {columns} nodes are configurable."
            )
        # `map` keeps this loop over every node of every run out of the interpreter.
        choices.append(np.fromiter(map(dict.__getitem__, numberings, nodes), np.int32, columns))

    options = []
    for numbering in numberings:
        layouts = [_layout_slots(serialised) for serialised in numbering]
        options.append(np.reshape(layouts, (-1, LAYOUT_SLOTS)))
    configs = Configs.from_choices(options, np.reshape(choices, (len(runs), columns)))
    return configs.marked_as_search(None)


def _layout_slots(serialised: bytes) -> list[int]:
    """Returns the 18 slots of one node's serialised `NodeLayouts`."""
    node = messages.parse(protos.NodeLayouts, serialised)
    if node is None or len(node.tensors) > _TENSORS_PER_NODE:
        raise InputError("a run's layouts are damaged. Download or copy the file again.")
    slots = axis_slots(tensor.axes for tensor in node.tensors)
    return slots + [-1] * (LAYOUT_SLOTS - len(slots))
