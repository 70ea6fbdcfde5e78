"""Gives the cost of gathers and scatters, beyond the bytes that they move."""

from math import prod

from tpugraphs.timing.costs.registry import register
from tpugraphs.timing.costs.work import MICROSECOND, Work
from tpugraphs.xla.program import Op

_COMBINER_PARAMETERS = 2  # A scatter's combiner is given the old value and the update.


@register("gather")
def _gather(op: Op, work: Work) -> None:
    """Adds the time to look up each of a gather's rows."""
    device = work.device
    assumed = work.assumed
    rows = rows_of(op)
    if not assumed.moves_rows_singly:
        work.terms["index"] += rows * assumed.row_seconds
        return

    # Each row is a transfer of its own, unless the whole table is brought to the chip first.
    transfers = rows + op.shape.elements / assumed.row_strip
    seconds = transfers * assumed.row_seconds
    table = op.operands[0]
    if table.bytes <= device.on_chip_mib * 2**20 * assumed.on_chip_array_share:
        fetched_bytes = 0 if table.shape.space else device.cores * table.bytes
        fetch_seconds = fetched_bytes / device.memory_bandwidth
        seconds = min(seconds, fetch_seconds + seconds / assumed.on_chip_gather_speedup)
    work.terms["index"] += seconds / device.cores


@register("scatter")
def _scatter(op: Op, work: Work) -> None:
    """Adds the time to update each of a scatter's rows, which is both read and written."""
    assumed = work.assumed
    rows = rows_of(op)
    overwrites_blocks = len(op.proto.scatter.window) > 1 and op.called and not combines(op)
    if not assumed.moves_rows_singly:
        work.terms["index"] += assumed.scatter_row_accesses * rows * assumed.row_seconds
        if assumed.adds_atomically and combines(op):
            _add_collisions(op, work)
    elif overwrites_blocks:
        # Only rows can be scattered. XLA's ScatterExpander turns blocks into a loop, which slices
        # the indices and the updates.
        work.terms["launch"] += rows * assumed.block_scatter_kernels * MICROSECOND
    else:
        transfers = rows + op.operands[-1].shape.elements / assumed.row_strip
        seconds = assumed.scatter_row_accesses * transfers * assumed.row_seconds
        work.terms["index"] += seconds / work.device.cores
    work.mark_unchecked()


def rows_of(op: Op) -> float:
    """Returns how many rows a gather or a scatter moves, which is its number of index vectors."""
    axes = op.proto.gather if op.opcode == "gather" else op.proto.scatter
    # The indices are a gather's second operand, and lie between a scatter's tables and updates.
    indices = op.operands[len(op.operands) // 2].shape
    # An op that was parsed from a profile's text has neither an opcode nor these axes in its proto.
    has_index_vectors = bool(op.proto.opcode) and axes.index_vector < len(indices.dims)
    vector_length = indices.dims[axes.index_vector] if has_index_vectors else 1
    return indices.elements / max(1, vector_length)


def combines(scatter: Op) -> bool:
    """Says whether a scatter combines its updates with the old values, and does not overwrite."""
    return bool(scatter.called) and len(scatter.called[0].ops) > _COMBINER_PARAMETERS


def _add_collisions(op: Op, work: Work) -> None:
    """Adds the time in which atomic updates of one sector of the cache wait for each other.

    The indices are taken to be distributed evenly over the table, which is the best case.
    """
    assumed = work.assumed
    table = op.operands[0].shape
    updates = op.operands[-1].shape.elements

    # Neighbours within a row are updated together, if rows lie along the table's last axes.
    last_indexed_axis = max(op.proto.scatter.indexed, default=-1)
    contiguous_elements = prod(table.dims[last_indexed_axis + 1 :])
    row_elements = min(contiguous_elements, updates / max(1, rows_of(op)))
    sector_elements = assumed.sector_bytes * 8 / max(assumed.narrowest_atomic_bits, table.bits)
    requests = updates / max(1, min(row_elements, sector_elements))
    sectors = max(1, table.elements / sector_elements)

    is_narrow = table.bits < assumed.narrowest_atomic_bits
    slowdown = assumed.compare_and_swap_slowdown if is_narrow else 1
    work.terms["index"] += requests / sectors * assumed.atomic_seconds * slowdown
    if is_narrow and updates < assumed.crowded_updates * table.elements:
        work.unknown = "a GPU may add 16-bit rows a thousand times slower where they collide"
