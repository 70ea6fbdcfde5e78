"""The cost of gathers and scatters, beyond the bytes that they move."""

from math import prod

from tpugraphs.timing.costs.registry import register
from tpugraphs.timing.costs.work import MICROSECOND, Work
from tpugraphs.xla.program import Op


@register("gather")
def _gather(op: Op, work: Work) -> None:
    rows = rows_of(op)
    device = work.device
    assumed = work.assumed
    if not assumed.moves_rows_singly:
        work.terms["index"] += rows * assumed.row_seconds
        return
    # Each row is a transfer of its own, unless the whole table is brought to the chip first.
    seconds = (rows + op.shape.elements / assumed.row_strip) * assumed.row_seconds
    table = op.operands[0]
    if table.bytes <= device.on_chip_mib * 2**20 * assumed.on_chip_array_share:
        fetching = 0 if table.shape.space else device.cores * table.bytes / device.memory_bandwidth
        seconds = min(seconds, fetching + seconds / assumed.on_chip_gather_speedup)
    work.terms["index"] += seconds / device.cores


@register("scatter")
def _scatter(op: Op, work: Work) -> None:
    """Each row is both read and written."""
    rows = rows_of(op)
    device = work.device
    assumed = work.assumed
    if not assumed.moves_rows_singly:
        work.terms["index"] += 2 * rows * assumed.row_seconds
        if assumed.adds_atomically and combines(op):
            _add_collisions(op, work)
    elif len(op.proto.scatter.window) > 1 and op.called and not combines(op):
        # Only rows are scattered. Blocks become a loop, which slices the indices and the updates.
        work.terms["launch"] += rows * assumed.block_scatter_kernels * MICROSECOND
    else:
        pieces = rows + op.operands[-1].shape.elements / assumed.row_strip
        work.terms["index"] += 2 * pieces * assumed.row_seconds / device.cores
    work.mark_unchecked()


def rows_of(op: Op) -> float:
    """Returns how many places a gather or a scatter is given."""
    axes = op.proto.gather if op.opcode == "gather" else op.proto.scatter
    indices = op.operands[len(op.operands) // 2].shape
    has_vectors = bool(op.proto.opcode) and axes.index_vector < len(indices.dims)
    return indices.elements / max(1, indices.dims[axes.index_vector] if has_vectors else 1)


def combines(scatter: Op) -> bool:
    """Says whether it adds to what is there, or the like, in place of overwriting it."""
    return bool(scatter.called) and len(scatter.called[0].ops) > 2


def _add_collisions(op: Op, work: Work) -> None:
    """The indices are taken to be spread evenly, which is the best case."""
    assumed = work.assumed
    table = op.operands[0].shape
    updates = op.operands[-1].shape.elements
    # Neighbours within a row are updated together, if rows lie along the table's last axes.
    last_indexed = max(op.proto.scatter.indexed, default=-1)
    row_elements = min(prod(table.dims[last_indexed + 1 :]), updates / max(1, rows_of(op)))
    sector_elements = assumed.sector_bytes * 8 / max(32, table.bits)
    requests = updates / max(1, min(row_elements, sector_elements))
    sectors = max(1, table.elements / sector_elements)
    is_narrow = table.bits < 32
    slowdown = assumed.compare_and_swap_slowdown if is_narrow else 1
    work.terms["index"] += requests / sectors * assumed.atomic_seconds * slowdown
    if is_narrow and updates < assumed.crowded_updates * table.elements:
        work.unknown = "a GPU may add 16-bit rows a thousand times slower where they collide"
