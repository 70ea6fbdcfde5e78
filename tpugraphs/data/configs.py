"""Stores compiler configurations as option tables and small integers, and exports them to XLA.

A config has a *column* for each configurable node. Each column has a few *options*, and a config
holds one *choice* among them. That takes about a byte a node, where the dataset takes 18 floats.

A layout option is 18 numbers: six for each of the node's output and its first two operands. The six
list the tensor's axes from minor (contiguous in memory) to major, and are padded with -1. A tile
option is 24 numbers: eight for each of three *windows*, which are XLA's tiles of the filter, the
output and the input. The eight are the window's first six sizes, and the sum and product of all.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from tpugraphs.base.arrays import (
    AnyArray,
    first_equal_rows,
    first_index,
    floats,
    frozen,
    integers,
    numbered,
    numbers,
    starts_of,
)
from tpugraphs.base.errors import InputError
from tpugraphs.data.graph import Graph
from tpugraphs.data.options import OptionTable, choice_type
from tpugraphs.data.schema import (
    AXIS_SLOTS,
    LARGEST_AXIS,
    LAYOUT_SLOTS,
    OPCODE_IDS,
    TILE_FEATURES,
    Kind,
)
from tpugraphs.data.tabulating import tabulate_rows

# These are XLA's names for the three windows of a tile config, in the dataset's order.
_WINDOW_FIELDS = ("kernel_window_bounds", "output_window_bounds", "input_window_bounds")
_LAYOUTS_PER_BLOCK = 2**13  # This many layouts fit in the processor's cache.


@dataclass(frozen=True, eq=False, repr=False)
class Configs:
    """An immutable list of compiler configurations for one graph.

    A layout config has a column for each configurable node, and chooses one of that node's options.
    A tile config applies to the whole kernel, so it has one column, whose options are the distinct
    rows of `config_feat`.

    Indexing with a number, a slice or an array always gives a `Configs`. `np.asarray` gives the
    dataset's own shape: `[configs, nodes, 18]` for layouts, and `[configs, 24]` for tiles. The 18
    numbers are three layouts of 6 each, for a node's output and its two operands. The 24 are the
    tile's sizes in three tensors, each as 6 sizes followed by their sum and their product.

    Attributes:
        choices: `[configs, columns]` indices into each column's `options`.
        from_search: whether the configs come from a search that bred the fastest by measurement,
            as the dataset's `default` collections do. Only then does a model read search signs
            from them. It is False for configs from `from_choices`, until you say otherwise with
            `marked_as_search`. It is None for a file or an array that does not say, and a model
            then reads signs only if the configs look like one of the dataset's genetic searches.

    Examples:
        >>> import numpy as np
        >>> import tpugraphs as tg
        >>> keep = [1, 0] + [-1] * 16
        >>> swap = [0, 1] + [-1] * 16
        >>> configs = tg.Configs.from_choices([[keep, swap], [keep]], [[0, 0], [1, 0], [1, 0]])
        >>> configs[1:]
        Configs(layout, 2 configs, 2 columns, 3 options)
        >>> np.asarray(configs).shape
        (3, 2, 18)
    """

    _table: OptionTable
    choices: AnyArray
    # This is the result of `first_occurrences`, if it was stored with the configs in the cache.
    _first_occurrences: AnyArray | None = None
    from_search: bool | None = False

    @staticmethod
    def from_choices(options: Sequence[ArrayLike], choices: ArrayLike) -> "Configs":
        """Makes configs of your own. Their options need not occur in any file.

        Args:
            options: for each node of `graph.node_config_ids`, its `[options, 18]` layouts. For a
                tile kernel, a list of a single `[options, 24]` table.
            choices: `[configs, len(options)]` integers, each an index into its column's options.

        Returns:
            A config for each row of `choices`.
        """
        table = _checked_options(options)
        indices = integers("choices", choices, ("configs", len(options)), 0, 2**31 - 1, np.int32)
        out_of_range = indices >= table.counts
        if out_of_range.any():
            config, column = first_index(out_of_range)
            raise InputError(
                f"choices has {indices[config, column]} at {[config, column]}, "
                f"but options[{column}] has only {table.counts[column]} rows."
            )
        return with_table(table, indices)

    def marked_as_search(self, from_search: bool | None = True) -> "Configs":
        """Says how the configs were chosen, which decides whether a model reads search signs.

        Mark them only if real measurements decided which configs were bred further. An option that
        is common is then likely to be fast. That is not so among mutations of one config, nor in a
        search that a model has guided.

        Args:
            from_search: the new value of the attribute `from_search`.

        Returns:
            The same configs with that mark. Indexing keeps it, and `Record.save` stores it.
        """
        return replace(self, from_search=from_search)

    @property
    def options(self) -> tuple[AnyArray, ...]:
        """For each column, its `[options, 18]` layouts or `[options, 24]` tile sizes."""
        return self._table.by_column

    @property
    def kind(self) -> Kind:
        """What the configs choose: "layout" or "tile"."""
        return self._table.kind

    def __len__(self) -> int:
        return len(self.choices)

    def __getitem__(self, index: int | slice | ArrayLike) -> "Configs":
        if isinstance(index, slice):
            return self._with_choices(self.choices[index])
        rows = np.atleast_1d(index)
        if rows.ndim > 1 or isinstance(index, tuple):
            raise IndexError("configs have one axis; index `choices` to select columns")
        if rows.size == 0:  # An empty list becomes an array of floats, which cannot be an index.
            return self[:0]
        return self._with_choices(self.choices[rows])

    def _with_choices(self, choices: AnyArray) -> "Configs":
        return Configs(self._table, frozen(choices), from_search=self.from_search)

    def __iter__(self) -> Iterator["Configs"]:
        return (self[index] for index in range(len(self)))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> AnyArray:
        if copy is False:
            raise ValueError("configs are stored compactly, so an array of them is always a copy")
        option_rows = self._table.rows.astype(dtype or np.float32)
        dense = option_rows[_chosen_rows(self)]
        return dense[:, 0] if self.kind == "tile" else dense

    def __repr__(self) -> str:
        return (
            f"Configs({self.kind}, {len(self)} configs, {self.choices.shape[1]} columns, "
            f"{len(self._table.rows)} options)"
        )


ConfigsLike = Configs | ArrayLike


def configs_for(graph: Graph, configs: ConfigsLike, name: str = "configs") -> Configs:
    """Checks a `Configs`, or an array in the dataset's shape, against the graph that it is for."""
    columns = 1 if graph.node_config_ids is None else len(graph.node_config_ids)
    if not isinstance(configs, Configs):
        if graph.kind == "tile":
            return _from_tiles(_tile_rows(name, configs))
        layouts = numbers(name, configs, ("configs", columns, LAYOUT_SLOTS))
        return _from_layouts(name, layouts).marked_as_search(None)
    if configs.kind != graph.kind:
        raise InputError(f"these are {configs.kind} configs, but the graph takes {graph.kind}s.")
    if configs.choices.shape[1] != columns:
        raise InputError(
            f"the configs cover {configs.choices.shape[1]} nodes, but the graph has {columns} "
            "configurable nodes. Do they belong to another graph?"
        )
    return configs


def one_config(graph: Graph, config: ConfigsLike) -> Configs:
    """Checks a single config as `configs_for` does. An array may leave out the axis of configs."""
    if not isinstance(config, Configs):
        array = np.asarray(config)
        axes_of_one_config = 1 if graph.kind == "tile" else 2
        config = array[None] if array.ndim == axes_of_one_config else array
    configs = configs_for(graph, config, "config")
    if len(configs) != 1:
        raise InputError(f"expected one config, such as configs[0], not {len(configs)}.")
    return configs


def option_table(configs: Configs) -> OptionTable:
    """Returns the options of all columns in one table, for use inside the package."""
    return configs._table


def first_occurrences(configs: Configs) -> AnyArray:
    """Returns, for each config, the index of the first config that equals it."""
    if configs._first_occurrences is not None:
        return configs._first_occurrences
    return first_equal_rows(_canonical_choices(configs))


def merge_repeats(configs: Configs) -> tuple[Configs, NDArray[np.intp]]:
    """Returns the distinct configs, and for each of the given ones its position among them."""
    choices = _canonical_choices(configs)
    firsts = configs._first_occurrences
    if firsts is None:
        firsts = first_equal_rows(choices)
    distinct, inverse = numbered(firsts)
    if len(distinct) < len(choices):
        choices = choices[distinct]
    return with_table(configs._table, choices).marked_as_search(configs.from_search), inverse


def fixed_sample(configs: Configs, count: int) -> Configs:
    """Returns a sample that does not depend on the order of the configs or of their options.

    Each config's content is hashed with a random linear function, whose overflow mixes the bits.
    The sample is the configs with the lowest hashes.
    """
    table = configs._table
    rng = np.random.default_rng(0)
    factors = rng.integers(2**63, size=(len(table.counts), TILE_FEATURES))  # [columns, slots]
    slots = table.rows.shape[1]
    option_hashes = (table.rows.astype(np.int64) * factors[table.columns, :slots]).sum(axis=1)
    config_hashes = option_hashes[_chosen_rows(configs)].sum(axis=1)
    return configs[np.argsort(config_hashes, kind="stable")[:count]]


def _chosen_rows(configs: Configs) -> AnyArray:
    """Returns `[configs, columns]`: the row of the option table that each choice stands for."""
    return configs.choices + configs._table.starts[:-1]


def _canonical_choices(configs: Configs) -> AnyArray:
    """Returns the choices. Where a column has equal options, all become the first one's index."""
    table = configs._table
    all_distinct = (table.first_equal == np.arange(len(table.rows))).all()
    if all_distinct:
        return configs.choices
    return table.first_equal[_chosen_rows(configs)] - table.starts[:-1]


def concatenate(first: Configs, second: Configs) -> Configs:
    """Joins two lists. `first` keeps its option numbers, and new options are added after them."""
    table = first._table.extended(second._table)
    new_option_numbers = table.find(second._table) - table.starts[second._table.columns]
    second_choices = new_option_numbers[_chosen_rows(second)]
    joined = with_table(table, np.concatenate([first.choices, second_choices]))
    # A few further configs, such as new measurements, do not change what the list as a whole is.
    longer = first if len(first) >= len(second) else second
    return joined.marked_as_search(longer.from_search)


def with_table(table: OptionTable, choices: AnyArray) -> Configs:
    """Makes configs without checking the arguments.

    `choices` is copied only if its type or memory order is wrong, so do not change it afterwards.
    """
    return Configs(table, frozen(np.ascontiguousarray(choices, choice_type(table.counts))))


def rows_per_block(columns: int) -> int:
    """Returns how many configs to handle at once, so that they stay in the processor's cache."""
    return max(1, _LAYOUTS_PER_BLOCK // max(columns, 1))


def layout_rows(name: str, block: AnyArray, origin: tuple[int, ...] | int = 0) -> AnyArray:
    """Checks a block of layouts, and returns it as int8.

    For the error message, `origin` is where the block starts in the array called `name`.
    """
    return integers(name, block, block.shape, -1, LARGEST_AXIS, np.int8, origin)


def _checked_options(options: Sequence[ArrayLike]) -> OptionTable:
    # A search loop calls this for every batch, so all columns are checked at once if they can be.
    with suppress(ValueError, TypeError):
        rows = numbers("options", np.concatenate(options), ("options", LAYOUT_SLOTS))
        counts = np.array([len(layouts) for layouts in options])  # type: ignore[arg-type]
        return OptionTable(frozen(layout_rows("options", rows)), frozen(starts_of(counts)))

    # That failed, so the options are either tile sizes or invalid. Checking one column at a time
    # accepts tile sizes, and lets an error name the column at fault.
    tables: list[AnyArray] = []
    for column, column_options in enumerate(options):
        name = f"options[{column}]"
        rows = numbers(name, column_options, ("options", "slots"))
        if len(options) == 1 and rows.shape[1] == TILE_FEATURES:
            tables.append(_tile_rows(name, rows))
        else:
            tables.append(layout_rows(name, numbers(name, rows, ("options", LAYOUT_SLOTS))))
    return OptionTable.stack(tables)


def _tile_rows(name: str, rows: ArrayLike) -> AnyArray:
    """Checks `[configs, 24]` tile sizes, and returns them as float32."""
    # Adding zero turns -0.0 into 0.0, so that equal rows have equal bytes.
    return floats(name, rows, ("configs", TILE_FEATURES)) + np.float32(0)


def _from_tiles(rows: AnyArray) -> Configs:
    distinct, choices = numbered(first_equal_rows(rows))
    return with_table(OptionTable.stack([rows[distinct]]), choices[:, None])


def _from_layouts(name: str, layouts: AnyArray) -> Configs:
    count, columns, _ = layouts.shape
    step = rows_per_block(columns)
    blocks = (
        layout_rows(name, layouts[first : first + step], origin=(first, 0, 0))
        for first in range(0, count, step)
    )
    table, choices = tabulate_rows(blocks, count, columns)
    return with_table(table, choices)


def export_config(graph: Graph, config: ConfigsLike) -> dict[str, Any]:
    """Returns one config in the JSON form of the protobuf message in which XLA keeps it.

    To apply layouts to a JAX function, use `LayoutSpace` instead.

    Args:
        graph: the graph that the config is for.
        config: one config, such as `record.configs[0]`, or its array in the dataset's shape.

    Returns:
        For a layout config, an `HloModuleConfigProto`, whose `layout_config` has the axes of each
        configurable node's tensors, from minor to major. For a tile config, the `backend_config` of
        the kernel's instruction.

    Examples:
        >>> import numpy as np
        >>> import tpugraphs as tg
        >>> graph = tg.Graph.from_arrays(
        ...     node_feat=np.zeros((1, 140)), node_opcode=[34], edge_index=[], node_config_ids=[0]
        ... )
        >>> tg.export_config(graph, [[0, 1] + [-1] * 16])
        {'layout_config': [{'lists': [{'vals': [0, 1]}, {'vals': []}, {'vals': []}]}]}
    """
    row = np.asarray(one_config(graph, config), np.int64)[0]
    if graph.node_config_ids is not None:
        opcodes = graph.node_opcode[graph.node_config_ids]
        nodes = [
            {"lists": _exported_layouts(slots, opcode)}
            for slots, opcode in zip(row, opcodes, strict=True)
        ]
        return {"layout_config": nodes}
    windows = [_window_bounds(summary) for summary in row.reshape(len(_WINDOW_FIELDS), -1)]
    return {"window_config": dict(zip(_WINDOW_FIELDS, windows, strict=True))}


def _exported_layouts(slots: AnyArray, opcode: int) -> list[dict[str, list[int]]]:
    """Returns the axes, from minor to major, of a node's output and then of each operand."""
    tensors = slots.reshape(-1, AXIS_SLOTS)
    if opcode == OPCODE_IDS["reshape"]:  # It has only one operand.
        tensors = tensors[:2]
    return [{"vals": axes[axes >= 0].tolist()} for axes in tensors]


def _window_bounds(summary: AnyArray) -> list[int]:
    """Returns a window's sizes, from its leading six sizes, their sum and their product."""
    leading_sizes = summary[:AXIS_SLOTS]
    sum_of_sizes = summary[AXIS_SLOTS]
    if leading_sizes.sum() != sum_of_sizes:
        raise InputError(
            f"this config's window has over {AXIS_SLOTS} axes, but a config stores no more."
        )
    return np.trim_zeros(leading_sizes.tolist(), "b")
