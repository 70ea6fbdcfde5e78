"""Gives the cost of sorting, and of selecting the largest few elements (top-k).

A CPU sorts by comparisons. An accelerator runs a bitonic sorting network, and a GPU may call CUB's
radix sort in its place.
"""

from math import ceil, log2
from typing import NamedTuple

from tpugraphs.hardware.tiles import LANES
from tpugraphs.timing.costs.registry import register
from tpugraphs.timing.costs.work import MICROSECOND, Work
from tpugraphs.xla.program import Op
from tpugraphs.xla.shapes import Shape

_INDEX_BYTES = 4  # XLA's top-k returns its indices as int32.


class _Rows(NamedTuple):
    """Rows of equal length, each of which is sorted by itself.

    Attributes:
        number: The number of rows.
        length: The entries in each row.
        key_bits: The bits of one key.
        entry_bytes: The bytes of one key together with the values that move along with it.
        arrays: The number of arrays that hold the keys and those values.
    """

    number: float
    length: int
    key_bits: int
    entry_bytes: float
    arrays: int

    @property
    def elements(self) -> float:
        """The entries in all rows."""
        return self.number * self.length

    @property
    def bytes(self) -> float:
        """The bytes of all keys and values."""
        return self.elements * self.entry_bytes


@register("sort")
def _sort(op: Op, work: Work) -> None:
    """Adds the cost of XLA's sort, by the algorithm that the platform's compiler would choose."""
    keys = op.operands[0].shape
    axis = op.proto.dimensions[0] if op.proto.dimensions else -1
    rows = _rows_of(keys, axis, op.shapes)
    if not work.assumed.sorts_with_network:  # A comparison sort takes n log n steps.
        work.add_vector("sort", rows.elements * log2(max(2, rows.length)) * rows.arrays)
        return
    is_along_last_axis = axis in (-1, len(keys.dims) - 1)
    _add_parallel_sort(rows, work, may_use_radix=is_along_last_axis and _has_one_key(op))


@register(custom_call=r"(?i)\S*cub\S*sort")
def _library_sort(op: Op, work: Work) -> None:
    """Adds the cost of a call of CUB's radix sort, in a program that is already compiled."""
    arrays = tuple(operand.shape for operand in op.operands)
    _add_radix_sort(_rows_of(arrays[0], -1, arrays), work)
    work.mark_unchecked()


@register("topk", custom_call=r"(TopK|__gpu\$TopK) ")
def _top_k(op: Op, work: Work) -> None:
    """Adds the cost of finding the largest few elements of each row, with their indices."""
    assumed = work.assumed
    keys = op.operands[0].shape
    count = op.shape.dims[-1]
    rows = _rows_of(keys, -1, (keys,))
    rows = rows._replace(entry_bytes=rows.entry_bytes + _INDEX_BYTES, arrays=2)
    suits_small_kernel = count <= assumed.most_selected and rows.length >= assumed.fewest_candidates
    if assumed.top_k_method == "single pass":
        _partial_reduction(op, work)
    elif assumed.top_k_method == "bitonic":
        _add_bitonic_selection(rows, count, work)
    elif assumed.specialises_small_top_k and suits_small_kernel:
        # One core takes each row, and each of its threads inserts into a sorted list of its own.
        work.add_vector("sort", rows.elements * count * _idle_core_slowdown(rows, work))
        work.mark_unchecked()
    else:
        _add_parallel_sort(rows, work, may_use_radix=True)


@register(custom_call=r"(ApproxTopK|PartialReduce) ")
def _partial_reduction(op: Op, work: Work) -> None:
    """Adds the cost of one pass over the input that keeps the largest element of each bin."""
    elements = op.operands[0].shape.elements
    levels = log2(2 + op.shape.dims[-1])
    work.add_vector("sort", elements * work.assumed.selection_ops * levels)
    work.mark_unchecked()


def _rows_of(keys: Shape, axis: int, arrays: tuple[Shape, ...]) -> _Rows:
    """Returns the rows of a sort along this axis. `arrays` holds the keys and all values."""
    length = max(1, keys.dims[axis]) if keys.dims else 1
    entry_bytes = sum(array.bits for array in arrays) / 8
    return _Rows(keys.elements / length, length, keys.bits, entry_bytes, len(arrays))


def _has_one_key(sort: Op) -> bool:
    """Says whether a sort's comparator reads at most one of the arrays.

    An index that only breaks ties, to keep the sort stable, does not count as a key.
    """
    if not sort.called:
        return True
    compared = set()
    for op in sort.called[0].ops:
        for operand in op.operands:
            if operand.opcode == "parameter":  # The comparator has two parameters for each array.
                compared.add(operand.proto.parameter_number // 2)
    keys = [index for index in compared if not _is_iota(sort.operands[index])]
    return len(keys) <= 1


def _is_iota(op: Op) -> bool:
    """Says whether an op is an iota, looking through bitcasts and fusions."""
    while op.opcode in ("bitcast", "fusion") and (op.called or op.operands):
        op = op.called[0].root if op.called else op.operands[0]
    return op.opcode == "iota"


def _add_parallel_sort(rows: _Rows, work: Work, *, may_use_radix: bool) -> None:
    """Adds a bitonic sort, or CUB's radix sort if that is faster, as XLA's SortRewriter chooses."""
    if may_use_radix and _suits_radix_sort(rows, work):
        radix_work = Work(work.kernel, work.cluster, work.needed)
        _add_radix_sort(rows, radix_work)
        bitonic_work = Work(work.kernel, work.cluster, work.needed)
        _add_bitonic_sort(rows, bitonic_work)
        faster_work = min(radix_work, bitonic_work, key=Work.unfitted_seconds)
        work.add_terms(faster_work.terms)
    else:
        _add_bitonic_sort(rows, work)
    work.mark_unchecked()


def _suits_radix_sort(rows: _Rows, work: Work) -> bool:
    """Says whether the compiler has a radix sort for rows of this length and these types."""
    assumed = work.assumed
    if not assumed.uses_radix_sort or rows.length < assumed.shortest_radix_row:
        return False
    return rows.arrays == 1 or (rows.arrays == 2 and rows.key_bits <= assumed.widest_radix_key)


def _add_bitonic_sort(rows: _Rows, work: Work) -> None:
    """Adds the comparisons of Batcher's bitonic sort, and its passes through main memory."""
    assumed = work.assumed
    levels = log2(max(2, rows.length))
    work.add_vector("sort", rows.elements * _network_depth(levels) * rows.arrays)

    tile_entries: float = assumed.bitonic_tile
    if assumed.sorts_in_vector_memory:
        room_bytes = work.device.on_chip_mib * 2**20 * assumed.on_chip_array_share
        tile_entries = max(tile_entries, room_bytes / rows.entry_bytes)
    # A step that pairs entries of different tiles is a further pass through main memory. Each
    # level that has such steps ends with one more pass, for its steps within the tiles.
    levels_beyond_tile = max(0, levels - log2(tile_entries))
    work.add_passes(_network_depth(levels_beyond_tile) + levels_beyond_tile, rows.bytes)


def _add_radix_sort(rows: _Rows, work: Work) -> None:
    """Adds the passes of CUB's radix sort, one for each digit of the keys."""
    passes = ceil(rows.key_bits / work.assumed.radix_bits)
    slowdown = work.assumed.radix_slowdown
    if rows.number > 1:  # Each row then has one core, whereas a single row is shared by all cores.
        slowdown *= _idle_core_slowdown(rows, work)
    # The kernel's operands and results already count as one of the passes.
    work.add_passes(passes * slowdown - 1, rows.bytes)
    # The keys are read once more at the start, to count their digits.
    work.terms["read"] += rows.elements * rows.key_bits / 8 / work.device.memory_bandwidth
    work.terms["launch"] += passes * MICROSECOND


def _add_bitonic_selection(rows: _Rows, count: int, work: Work) -> None:
    """Adds the comparisons of a bitonic top-k.

    Blocks of at least a vector's width are sorted. They are then merged in pairs, and each merge
    keeps the larger half.
    """
    block = min(rows.length, max(count, LANES))
    levels = log2(max(2, block))
    merging_steps = (levels + 1) * (1 - block / rows.length)
    steps = _network_depth(levels) + merging_steps
    # Equal values are ordered by their indices, so the indices are compared as well as moved.
    operations_per_step = rows.arrays + 1
    work.add_vector("sort", rows.elements * steps * operations_per_step)
    work.mark_unchecked()


def _network_depth(levels: float) -> float:
    """Returns the steps of a bitonic network over two to the power of `levels` entries."""
    return levels * (levels + 1) / 2


def _idle_core_slowdown(rows: _Rows, work: Work) -> float:
    """Returns how many times longer the work takes because there are fewer rows than cores."""
    return max(1, work.device.cores / max(1, rows.number))
