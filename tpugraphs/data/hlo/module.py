"""An HLO module as a graph."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tpugraphs.data.arrays import starts_of
from tpugraphs.data.extras import WIDTHS, packed_names
from tpugraphs.data.graph import Graph
from tpugraphs.data.hlo.features import ELEMENT_TYPES, extra_features, official_features
from tpugraphs.data.hlo.messages import text
from tpugraphs.data.limits import check_size
from tpugraphs.data.opcodes import OPCODE_IDS
from tpugraphs.data.schema import NODE_FEATURES
from tpugraphs.errors import InputError, first_few, warn

_SPLIT_AFTER = (b"cluster", b"while", b"cond")


def holds_instructions(module: Any) -> bool:
    """Protobuf is not self-describing: other messages can parse as a module, but not with these."""
    return any(i.opcode for computation in module.computations for i in computation.instructions)


class Module:
    """An `HloModuleProto`, with its instructions numbered as the dataset numbers nodes.

    Attributes:
        instructions: computation by computation, instruction by instruction.
        operands: for each instruction, the numbers of its operands, in order.
    """

    def __init__(self, proto: Any) -> None:
        self._computations = proto.computations
        self.instructions: list[Any] = []
        self.operands: list[list[int]] = []
        self._roots: dict[int, int] = {}
        for computation in proto.computations:
            own, first = list(computation.instructions), len(self.instructions)
            numbers = {instruction.id: first + place for place, instruction in enumerate(own)}
            if len(numbers) < len(own) or computation.id in self._roots:
                raise _damaged(computation, "repeats an id")
            self._roots[computation.id] = _find(numbers, computation.root_id, computation, "root")
            self.instructions += own
            self.operands += [[_find(numbers, o, i, "operand") for o in i.operand_ids] for i in own]

    def graph(self, configurable: Sequence[int] | None) -> Graph:
        """A layout graph with these configurable nodes, or for None a tile kernel."""
        count, roots = len(self.instructions), set(self._roots.values())
        check_size("node_feat", (count,))
        features = np.empty((count, NODE_FEATURES))
        extras = {name: np.empty((count, width), np.int64) for name, width in WIDTHS.items()}
        edges = []
        for node, instruction in enumerate(self.instructions):
            features[node] = official_features(instruction, is_root=node in roots)
            for name, row in extra_features(instruction).items():
                extras[name][node] = row
            called = [
                _find(self._roots, computation, instruction, "called computation")
                for computation in instruction.called_computation_ids
            ]
            edges += [(node, other) for other in sorted({*self.operands[node], *called})]
        operands = [(node, other) for node, own in enumerate(self.operands) for other in own]

        opcodes = [text(instruction.opcode) for instruction in self.instructions]
        graph = Graph.from_arrays(
            node_feat=features,
            node_opcode=[OPCODE_IDS.get(opcode, OPCODE_IDS["unknown"]) for opcode in opcodes],
            edge_index=edges,
            node_config_ids=configurable,
            node_splits=None if configurable is None else self._splits(),
            operands=np.array(operands, np.int64).reshape(-1, 2),
            node_names=packed_names([instruction.name for instruction in self.instructions]),
            **extras,
        )
        types = {instruction.shape.element_type for instruction in self.instructions}
        unknown = [f"opcode {opcode!r}" for opcode in sorted(set(opcodes) - set(OPCODE_IDS))]
        unknown += [f"XLA element type {number}" for number in sorted(types - set(ELEMENT_TYPES))]
        if unknown:
            warn(f'Newer than the dataset, so read as "unknown": {first_few(unknown, 10)}.')
        return graph

    def _splits(self) -> list[int]:
        ends = starts_of(np.array([len(c.instructions) for c in self._computations]))[1:]
        marked = [any(word in c.name for word in _SPLIT_AFTER) for c in self._computations]
        return sorted({0, *ends[marked].tolist(), len(self.instructions)})


def _find(numbers: dict[int, int], wanted: int, owner: Any, role: str) -> int:
    if wanted not in numbers:
        raise _damaged(owner, f"has id {wanted} as its {role}, which does not exist")
    return numbers[wanted]


def _damaged(owner: Any, fault: str) -> InputError:
    return InputError(f"the HLO is damaged: {text(owner.name)[:80]!r} {fault}. Export it again.")
