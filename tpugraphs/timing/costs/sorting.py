"""The cost of sorting, and of selecting the largest few."""

from math import ceil, log2
from typing import NamedTuple

from tpugraphs.hardware.tiles import LANES
from tpugraphs.timing.costs.registry import register
from tpugraphs.timing.costs.work import MICROSECOND, Work
from tpugraphs.xla.program import Op
from tpugraphs.xla.shapes import Shape

_INDEX_BYTES = 4


class _Rows(NamedTuple):
    """So many rows of such a length are each sorted by themselves.

    Attributes:
        key_bits: of each key.
        entry_bytes: of a key with all that moves along with it.
        arrays: how many arrays those are.
    """

    number: float
    length: int
    key_bits: int
    entry_bytes: float
    arrays: int

    @property
    def elements(self) -> float:
        return self.number * self.length

    @property
    def bytes(self) -> float:
        return self.elements * self.entry_bytes


@register("sort")
def _sort(op: Op, work: Work) -> None:
    keys = op.operands[0].shape
    axis = op.proto.dimensions[0] if op.proto.dimensions else -1
    rows = _rows_of(keys, axis, op.shapes)
    if work.device.platform == "cpu":
        work.add_vector("sort", rows.elements * log2(max(2, rows.length)) * rows.arrays)
        return
    is_along_rows = axis in (-1, len(keys.dims) - 1)
    _add_sort(rows, work, may_use_radix=is_along_rows and _has_one_key(op))


@register(custom_call=r"(?i)\S*cub\S*sort")
def _library_sort(op: Op, work: Work) -> None:
    keys = op.operands[0].shape
    _add_radix_sort(_rows_of(keys, -1, tuple(operand.shape for operand in op.operands)), work)
    work.mark_unchecked()


@register("topk", custom_call=r"(TopK|__gpu\$TopK) ")
def _top_k(op: Op, work: Work) -> None:
    keys = op.operands[0].shape
    count = op.shape.dims[-1]
    rows = _rows_of(keys, -1, (keys,))
    rows = rows._replace(entry_bytes=rows.entry_bytes + _INDEX_BYTES, arrays=2)
    if work.device.platform == "cpu":
        _partial_reduction(op, work)
    elif work.device.platform == "tpu":
        _add_bitonic_selection(rows, count, work)
    elif count <= work.assumed.most_selected and rows.length >= work.assumed.fewest_candidates:
        # One core takes each row, and each of its threads inserts into a sorted list of its own.
        work.add_vector("sort", rows.elements * count * _idleness(rows, work))
        work.mark_unchecked()
    else:
        _add_sort(rows, work, may_use_radix=True)


@register(custom_call=r"(ApproxTopK|PartialReduce) ")
def _partial_reduction(op: Op, work: Work) -> None:
    """One pass keeps the largest of each bin."""
    work.add_vector(
        "sort",
        op.operands[0].shape.elements * work.assumed.selection_ops * log2(2 + op.shape.dims[-1]),
    )
    work.mark_unchecked()


def _rows_of(keys: Shape, axis: int, arrays: tuple[Shape, ...]) -> _Rows:
    length = max(1, keys.dims[axis]) if keys.dims else 1
    entry_bytes = sum(array.bits for array in arrays) / 8
    return _Rows(keys.elements / length, length, keys.bits, entry_bytes, len(arrays))


def _has_one_key(sort: Op) -> bool:
    """An index that only breaks ties, to keep a sort stable, is no further key."""
    if not sort.called:
        return True
    read = (operand for op in sort.called[0].ops for operand in op.operands)
    compared = {op.proto.parameter_number // 2 for op in read if op.opcode == "parameter"}
    return sum(not _is_iota(sort.operands[place]) for place in compared) <= 1


def _is_iota(op: Op) -> bool:
    while op.opcode in ("bitcast", "fusion") and (op.called or op.operands):
        op = op.called[0].root if op.called else op.operands[0]
    return op.opcode == "iota"


def _add_sort(rows: _Rows, work: Work, *, may_use_radix: bool) -> None:
    """On a GPU, XLA's SortRewriter takes CUB's radix sort where that is the faster."""
    has_kernel = rows.arrays == 1 or (
        rows.arrays == 2 and rows.key_bits <= work.assumed.widest_radix_key
    )
    is_candidate = may_use_radix and has_kernel and rows.length >= work.assumed.shortest_radix_row
    if work.device.platform == "gpu" and is_candidate:
        by_radix, by_network = (Work(work.kernel, work.cluster, work.needed) for _ in range(2))
        _add_radix_sort(rows, by_radix)
        _add_bitonic_sort(rows, by_network)
        work.add_terms(min(by_radix, by_network, key=Work.expected_seconds).terms)
    else:
        _add_bitonic_sort(rows, work)
    work.mark_unchecked()


def _add_bitonic_sort(rows: _Rows, work: Work) -> None:
    """A step that pairs entries of different tiles is a further pass through main memory."""
    device = work.device
    levels = log2(max(2, rows.length))
    work.add_vector("sort", rows.elements * _steps(levels) * rows.arrays)
    tile: float = work.assumed.bitonic_tile
    if device.platform == "tpu":
        tile = max(
            tile, device.on_chip_mib * 2**20 * work.assumed.on_chip_array_share / rows.entry_bytes
        )
    levels_beyond_tile = max(0, levels - log2(tile))
    work.add_passes(_steps(levels_beyond_tile) + levels_beyond_tile, rows.bytes)


def _add_radix_sort(rows: _Rows, work: Work) -> None:
    """The kernel's operands and results already count as one of its passes."""
    passes = ceil(rows.key_bits / work.assumed.radix_bits)
    # Several rows are sorted by one core each, and a single row by all cores together.
    slowdown = work.assumed.radix_slowdown * (_idleness(rows, work) if rows.number > 1 else 1)
    work.add_passes(passes * slowdown - 1, rows.bytes)
    # The keys are read once more at the start, to count their digits.
    work.terms["read"] += rows.elements * rows.key_bits / 8 / work.device.memory_bandwidth
    work.terms["launch"] += passes * MICROSECOND


def _add_bitonic_selection(rows: _Rows, count: int, work: Work) -> None:
    """Blocks of at least a vector's width are sorted, and then merged in pairs, keeping half."""
    block = min(rows.length, max(count, LANES))
    levels = log2(max(2, block))
    merging_steps = (levels + 1) * (1 - block / rows.length)
    # Equal values go by their indices, so those are compared as well as moved.
    work.add_vector("sort", rows.elements * (_steps(levels) + merging_steps) * (rows.arrays + 1))
    work.mark_unchecked()


def _steps(levels: float) -> float:
    """Returns the depth of a bitonic network over two to the power of `levels` entries."""
    return levels * (levels + 1) / 2


def _idleness(rows: _Rows, work: Work) -> float:
    """Returns the factor by which too few rows leave a GPU's cores unused."""
    return max(1, work.device.cores / max(1, rows.number))
