"""Defines a record, which is a graph with its configs and runtimes, and how it is named."""

import io
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tpugraphs.base.arrays import AnyArray, checksum, frozen, integers, numbers
from tpugraphs.base.errors import InputError
from tpugraphs.base.files import StrPath, absolute, require_free, write_atomically
from tpugraphs.data.configs import (
    Configs,
    ConfigsLike,
    concatenate,
    configs_for,
    first_occurrences,
    option_table,
)
from tpugraphs.data.graph import Graph, check_layouts
from tpugraphs.data.schema import Kind

Times = NDArray[np.float64]

FORMAT_VERSION = 1  # This versions the keys that we add to the dataset's own.
ESTIMATED = "estimates"  # `measured_by` begins so when the runtimes are a compiler's cycles.
# The dataset's sample repeats each default 20 to 58 times. A search repeats others only by chance.
_FEWEST_RUNS_OF_A_DEFAULT = 10
# Times may be in any unit. Between this and its inverse, no ratio of two times overflows.
_LONGEST_TIME = 1e40

COLLECTIONS = (
    "layout:nlp:default",
    "layout:nlp:random",
    "layout:xla:default",
    "layout:xla:random",
    "tile:xla",
)
SPLITS = ("train", "valid", "test")

_ANY_COLLECTION = "|".join(COLLECTIONS)
_ANY_SPLIT = "|".join(SPLITS)
# The first is matched against a file's folders, joined by colons.
_COLLECTION_IN_FOLDERS = re.compile(f":({_ANY_COLLECTION})(?::(?:{_ANY_SPLIT}))?$")
_COLLECTION_IN_ID = re.compile(f"^({_ANY_COLLECTION}):")


@dataclass(frozen=True, eq=False, repr=False)
class Record:
    """A program with a list of compiler configurations, and perhaps the runtime of each.

    A *layout* record is a whole program, whose configs choose the layouts of some of its nodes. A
    *tile* record is one kernel, whose configs choose its tile sizes. Row `i` of every array belongs
    to config `i` of the source. Make a record with `load` or `Record.from_arrays`.

    Attributes:
        id: the Kaggle ID if the path tells the collection, and otherwise the file's stem.
        graph: the program.
        configs: its configs in the file's order, repeats included.
        runtimes: `[configs]` float64, which holds the dataset's nanoseconds exactly. NaN marks a
            config with no time. It is None if the record is unlabelled.
        normalizers: `[configs]` runtimes of a tile kernel with the compiler's default tile, or
            None. Training and evaluation divide each runtime by its normalizer.
        path: the file that the record was read from, or None.
        measured_by: the device and software behind the runtimes. It is None in the dataset's files.
        noise: `[configs]` estimates of each runtime's relative error, or None.
        failed: the configs that failed to compile or run, or None. They need not be in `configs`.
        marked_default: the one config that its file marks as the compiler's own choice, or None.

    Examples:
        >>> import numpy as np
        >>> import tpugraphs as tg
        >>> record = tg.Record.from_arrays(
        ...     node_feat=np.zeros((1, 140)),
        ...     node_opcode=[34],  # A dot.
        ...     edge_index=[],
        ...     config_feat=np.eye(2, 24),
        ...     config_runtime=[300, 200],
        ...     id="dot",
        ... )
        >>> record
        Record('dot', Graph(tile, 1 nodes, 0 edges), 2 configs, labelled)
        >>> record.with_measurements(np.ones((1, 24)), [250]).runtimes.tolist()
        [300.0, 200.0, 250.0]
    """

    id: str
    graph: Graph
    configs: Configs
    runtimes: Times | None = None
    normalizers: Times | None = None
    path: Path | None = None
    measured_by: str | None = None
    noise: Times | None = None
    failed: Configs | None = None
    marked_default: Configs | None = None

    @classmethod
    def from_arrays(
        cls,
        *,
        node_feat: ArrayLike,
        node_opcode: ArrayLike,
        edge_index: ArrayLike,
        node_config_ids: ArrayLike | None = None,
        node_config_feat: ConfigsLike | None = None,
        node_splits: ArrayLike | None = None,
        config_feat: ConfigsLike | None = None,
        config_runtime: ArrayLike | None = None,
        config_runtime_normalizers: ArrayLike | None = None,
        config_runtime_noise: ArrayLike | None = None,
        failed_node_config_feat: ConfigsLike | None = None,
        failed_config_feat: ConfigsLike | None = None,
        measured_by: ArrayLike | None = None,
        format_version: ArrayLike = FORMAT_VERSION,
        id: str = "record",
        default_node_config_feat: ConfigsLike | None = None,
        default_config_feat: ConfigsLike | None = None,
        from_search: ArrayLike | None = None,
        **extras: ArrayLike,
    ) -> Self:
        """Makes a record from arrays that are named as in the dataset's files.

        The arrays are checked and copied. A layout record has `node_config_ids` and
        `node_config_feat`, and a tile record has `config_feat`. The arguments after
        `config_runtime_normalizers`, but for `id`, are the keys that `convert` and `collect` add.

        Args:
            node_feat: `[nodes, 140]` features of the instructions.
            node_opcode: `[nodes]` numbers of their opcodes.
            edge_index: `[edges, 2]` rows of a consumer and the node that it consumes.
            node_config_ids: `[configurable nodes]`, the nodes whose layouts are chosen.
            node_config_feat: `[configs, configurable nodes, 18]` layouts, or a `Configs`.
            node_splits: the node numbers at which the graph divides into groups of HLO
                computations.
            config_feat: `[configs, 24]` tile sizes, or a `Configs`.
            config_runtime: `[configs]` times in any one unit, with 0 for a failed run. If they are
                absent or all zero, the record is unlabelled.
            config_runtime_normalizers: `[configs]` times by which the runtimes are divided.
            config_runtime_noise: `[configs]` estimates of each runtime's relative error.
            failed_node_config_feat: the layout configs that failed to compile or run.
            failed_config_feat: the tile configs that failed to compile or run.
            measured_by: a text that names the device and software behind the runtimes.
            format_version: the version of the added keys. One from a later release is refused.
            id: the record's name.
            default_node_config_feat: the compiler's own layout config, as a list of one.
            default_config_feat: the compiler's own tile config, as a list of one.
            from_search: True or False, to set `Configs.from_search` of the layout configs.
            **extras: further arrays of the graph, such as `dot_axes` or `node_names`.

        Returns:
            The record, whose arrays are read-only.
        """
        require_readable_version(format_version)
        if config_feat is None and node_config_feat is not None and node_config_ids is not None:
            key = "node_config_feat"
            features = node_config_feat
            failed = failed_node_config_feat
            default = default_node_config_feat
        elif config_feat is not None and node_config_feat is None and node_config_ids is None:
            key = "config_feat"
            features = config_feat
            failed = failed_config_feat
            default = default_config_feat
        else:
            raise InputError(
                "a record needs either node_config_ids and node_config_feat (layout), "
                "or config_feat alone (tile)."
            )
        graph = Graph.from_arrays(
            node_feat=node_feat,
            node_opcode=node_opcode,
            edge_index=edge_index,
            node_config_ids=node_config_ids,
            node_splits=node_splits,
            **extras,
        )
        configs = _checked_configs(graph, features, key)
        if from_search is not None:
            configs = configs.marked_as_search(_checked_truth("from_search", from_search))
        count = len(configs)
        runtimes = None
        if config_runtime is not None and np.size(config_runtime):
            runtimes = _times_if_any("config_runtime", config_runtime, count)
        normalizers = None
        if runtimes is not None and config_runtime_normalizers is not None:
            normalizers = _times_if_any(
                "config_runtime_normalizers", config_runtime_normalizers, count
            )
        noise = None
        if config_runtime_noise is not None:
            noise = numbers("config_runtime_noise", config_runtime_noise, (count,))
            noise = frozen(noise.astype(np.float64))
        if failed is not None:
            failed = _checked_configs(graph, failed, f"failed_{key}")
        if default is not None:
            default = _checked_configs(graph, default, f"default_{key}")
            if len(default) != 1:
                raise InputError(f"default_{key} must hold one config, not {len(default):,}.")
        return cls(
            id=id,
            graph=graph,
            configs=configs,
            runtimes=runtimes,
            normalizers=normalizers,
            measured_by=None if measured_by is None else str(measured_by),
            noise=noise,
            failed=failed,
            marked_default=default,
        )

    @property
    def kind(self) -> Kind:
        """What the record's configs choose: "layout" or "tile"."""
        return self.graph.kind

    @property
    def targets(self) -> Times | None:
        """The times that a model learns to rank: the runtimes, divided by any normalizers."""
        if self.runtimes is None or self.normalizers is None:
            return self.runtimes
        return self.runtimes / self.normalizers

    @property
    def default_config(self) -> int | None:
        """The index of the compiler's own choice, or None if the configs do not tell.

        If the file marks a config as the default, it is that one. Otherwise, in a tile record, it
        is config 0. In a layout record it is config 0 if that config leaves every layout to the
        compiler. Failing that, it is the config that occurs most often, provided that it occurs at
        least 10 times, since the dataset's labelled layout files repeat the default.
        """
        if self.marked_default is not None:
            with_default_last = concatenate(self.configs, self.marked_default)
            index = first_occurrences(with_default_last)[-1]
            return int(index) if index < len(self.configs) else None
        if len(self.configs) == 0:
            return None
        if self.kind == "tile" or (np.asarray(self.configs[0]) < 0).all():
            return 0
        repeats = np.bincount(first_occurrences(self.configs))
        if self.runtimes is None or repeats.max() < _FEWEST_RUNS_OF_A_DEFAULT:
            return None
        return int(repeats.argmax())

    def with_measurements(self, configs: ConfigsLike, runtimes: ArrayLike) -> Self:
        """Returns a record with further runs added after its own configs.

        Args:
            configs: the configs that were run.
            runtimes: `[configs]` times, in the unit of the record's own. NaN is a failed run, whose
                config also joins `failed`.

        Returns:
            A new record, in which the earlier configs keep their indices. Those of an unlabelled
            record get NaN for a runtime. New tile runs take the kernel's median normalizer.
        """
        new_configs = configs_for(self.graph, configs)
        count = len(new_configs)
        new_runtimes = _checked_times("runtimes", runtimes, count)
        earlier_runtimes = self.runtimes
        if earlier_runtimes is None:
            earlier_runtimes = np.full(len(self.configs), np.nan)
        normalizers = self.normalizers
        if normalizers is not None:
            normalizers = _padded(normalizers, np.nanmedian(normalizers), count)
        failed = self.failed
        newly_failed = failures(new_configs, new_runtimes)
        if newly_failed is not None:
            failed = newly_failed if failed is None else concatenate(failed, newly_failed)
        return replace(
            self,
            configs=concatenate(self.configs, new_configs),
            runtimes=frozen(np.concatenate([earlier_runtimes, new_runtimes])),
            normalizers=normalizers,
            noise=None if self.noise is None else _padded(self.noise, np.nan, count),
            failed=failed,
        )

    def save(self, path: StrPath, *, overwrite: bool = False) -> None:
        """Writes an `.npz` in the dataset's format, with the extras, which `load` reads back.

        The record's id is not stored: `load` takes it from the file's path.

        Args:
            path: the file to write.
            overwrite: whether to replace a file that is already there.
        """
        path = Path(path).expanduser()
        require_free(path, overwrite=overwrite)
        write_atomically(path, npz_bytes(self))

    def __repr__(self) -> str:
        labels = "unlabelled" if self.runtimes is None else "labelled"
        return f"Record({self.id!r}, {self.graph!r}, {len(self.configs)} configs, {labels})"


def failures(tried: Configs, runtimes: AnyArray) -> Configs | None:
    """Returns the configs whose runtime is NaN, or None if there are none."""
    has_failed = np.isnan(runtimes)
    return tried[has_failed] if has_failed.any() else None


def require_readable_version(format_version: ArrayLike) -> None:
    """Refuses a record that a later release has written."""
    version = integers("format_version", format_version, (), 1, 2**31)
    if version > FORMAT_VERSION:
        raise InputError(f"is of a later release, at format version {version}. Upgrade tpugraphs.")


def is_estimated(record: Record) -> bool:
    """Says whether the runtimes are a compiler's estimates, and not measured."""
    return (record.measured_by or "").startswith(ESTIMATED)


def name_of(record: Record) -> str:
    """Returns what a message calls the record: its file, and its id if that file holds several."""
    if record.path is None:
        return record.id
    is_alone = record.id.endswith(record.path.stem)
    return str(record.path) if is_alone else f"{record.path} ({record.id})"


def _checked_configs(graph: Graph, features: ConfigsLike, name: str) -> Configs:
    configs = configs_for(graph, features, name)
    check_layouts(graph, option_table(configs), name)
    return configs


def _checked_truth(name: str, value: ArrayLike) -> bool:
    array = np.asarray(value)
    if array.shape or array.item() not in (True, False):
        raise InputError(f"{name} must be True or False.")
    return bool(array)


def _checked_times(name: str, value: ArrayLike, count: int) -> Times:
    """Returns a read-only copy of `count` times, in which a failed run's 0 has become NaN."""
    times = numbers(name, value, (count,)).astype(np.float64)
    times[times == 0] = np.nan
    out_of_range = (times < 1 / _LONGEST_TIME) | (times > _LONGEST_TIME)
    if out_of_range.any():
        index = out_of_range.argmax()
        raise InputError(
            f"{name} has {times[index]:g} at [{index}], but a time is positive and "
            f"finite, from {1 / _LONGEST_TIME:g} to {_LONGEST_TIME:g}. Write 0 for a failed run."
        )
    return frozen(times)


def _times_if_any(name: str, value: ArrayLike, count: int) -> Times | None:
    """Returns the checked times, or None if no run has one."""
    times = _checked_times(name, value, count)
    return None if np.isnan(times).all() else times


def _padded(times: Times, value: float, count: int) -> Times:
    return frozen(np.pad(times, (0, count), constant_values=value))


def collection_at(path: Path) -> str | None:
    """Returns the collection that a file's folders name, if they name one."""
    folders = ":".join(absolute(path).parts[:-1]).lower()
    match = _COLLECTION_IN_FOLDERS.search(folders)
    return match[1] if match else None


def collections_named(name: str) -> list[str]:
    """Returns the collection of this name, or all the collections whose names begin with it.

    >>> collections_named("layout/xla")
    ['layout:xla:default', 'layout:xla:random']
    """
    prefix = name.lower().replace("/", ":").strip(":") + ":"
    matches = [collection for collection in COLLECTIONS if f"{collection}:".startswith(prefix)]
    if not matches:
        raise InputError(f"{name}: no such collection. Give one of: {', '.join(COLLECTIONS)}.")
    return matches


def record_id(path: Path) -> str:
    """Returns the Kaggle ID if the path tells the collection, and otherwise the file's stem.

    >>> record_id(Path("npz/layout/xla/default/train/resnet50.8x8.fp16.npz"))
    'layout:xla:default:resnet50.8x8.fp16'
    >>> record_id(Path("/data/resnet50.npz"))
    'resnet50'
    """
    collection = collection_at(path)
    return f"{collection}:{path.stem}" if collection else path.stem


def shared_collection(ids: Sequence[str]) -> tuple[str | None, list[str]]:
    """Returns the collection that all these ids begin with, if any, and what is left of each id.

    >>> shared_collection(["tile:xla:a", "tile:xla:b"])
    ('tile:xla', ['a', 'b'])
    >>> shared_collection(["tile:xla:a", "b"])
    (None, ['tile:xla:a', 'b'])
    """
    parts = [split_id(name) for name in ids]
    collections = {collection for collection, _ in parts}
    if len(collections) != 1:
        return None, list(ids)
    return collections.pop(), [stem for _, stem in parts]


def split_id(name: str) -> tuple[str | None, str]:
    """Returns the collection that an id names, or None, and the id's stem."""
    match = _COLLECTION_IN_ID.match(name)
    if match is None:
        return None, name
    return match[1], name[match.end() :]


def collection_of(record: Record) -> str | None:
    """Returns the collection that the record's id names, or None."""
    collection, _ = split_id(record.id)
    return collection


def with_mark_of_collection(record: Record) -> Record:
    """Marks the configs of a `default` collection as a search's, unless their file has said."""
    is_default = (collection_of(record) or "").endswith(":default")
    if not is_default or record.configs.from_search is not None:
        return record
    return replace(record, configs=record.configs.marked_as_search())


def stem_of(record: Record) -> str:
    """Returns the record's id without its collection."""
    _, stem = split_id(record.id)
    return stem


def program_of(record: Record) -> str:
    """Returns the name of the program that a record comes from, which collections share.

    That is the record's stem. For a tile kernel, it is the stem up to its last underscore.
    """
    stem = stem_of(record)
    if record.kind != "tile":
        return stem
    program, _, _ = stem.rpartition("_")
    return program or stem


def relative_path(record: Record) -> Path:
    """Returns where an `.npz` of the record belongs, so that it keeps its id and its split."""
    safe_stem = re.sub(r'[\x00-\x1f/\\:*?"<>|]', "_", stem_of(record))
    collection = collection_of(record)
    folders = collection.split(":") if collection else []
    if collection and record.path:
        split = record.path.parent.name.lower()
        if split in SPLITS:
            folders.append(split)
    return Path(*folders, f"{safe_stem}.npz")


def record_checksum(record: Record) -> str:
    """Returns a checksum of what training reads.

    `failed` is left out, so that the checksums that earlier releases' runs have stored still match.
    """
    graph = record.graph
    arrays: list[AnyArray | None] = [
        graph.node_feat,
        graph.node_opcode,
        graph.edge_index,
        graph.node_config_ids,
        option_table(record.configs).rows,
        record.configs.choices,
        record.targets,
    ]
    arrays += [graph.extras[name] for name in sorted(graph.extras)]
    return checksum(array for array in arrays if array is not None)


def npz_bytes(record: Record, *, extras: bool = True) -> bytes:
    """Returns the content of a compressed `.npz` that holds `record_arrays`."""
    stream = io.BytesIO()
    np.savez_compressed(stream, allow_pickle=False, **record_arrays(record, extras=extras))
    return stream.getvalue()


def record_arrays(record: Record, *, extras: bool = True) -> dict[str, Any]:
    """Returns the dataset's arrays in its own types, and with `extras` all else that is known."""
    graph = record.graph
    count = len(record.configs)
    configs_key = "config_feat" if record.kind == "tile" else "node_config_feat"
    arrays: dict[str, Any] = {
        "node_feat": graph.node_feat,
        "node_opcode": graph.node_opcode,
        "edge_index": graph.edge_index,
        "config_runtime": _stored_times(record.runtimes, np.zeros(count)),
        configs_key: np.asarray(record.configs),
    }
    if graph.node_config_ids is None:
        arrays["config_runtime_normalizers"] = _stored_times(record.normalizers, np.ones(count))
    else:
        arrays["node_config_ids"] = graph.node_config_ids
        if graph.node_splits is not None:
            arrays["node_splits"] = graph.node_splits[None]
    if extras:
        arrays |= _added_arrays(record, configs_key)
    return arrays


def _added_arrays(record: Record, configs_key: str) -> dict[str, AnyArray]:
    """Returns the arrays that the dataset's format lacks, with their version if there are any."""
    arrays = dict(record.graph.extras)
    if record.measured_by is not None:
        arrays["measured_by"] = np.array(record.measured_by)
    if record.noise is not None:
        arrays["config_runtime_noise"] = record.noise
    if record.failed is not None:
        arrays[f"failed_{configs_key}"] = np.asarray(record.failed)
    if record.marked_default is not None:
        arrays[f"default_{configs_key}"] = np.asarray(record.marked_default)
    if record.kind == "layout" and record.configs.from_search is not None:
        arrays["from_search"] = np.array(record.configs.from_search)
    if arrays:
        arrays["format_version"] = np.array(FORMAT_VERSION)
    return arrays


def _stored_times(times: AnyArray | None, default: AnyArray) -> AnyArray:
    """Returns times as a file has them: 0 for a failed run, and int64 unless that would round."""
    times = default if times is None else np.nan_to_num(times)
    fits_int64 = (times % 1 == 0).all() and (times < 2**63).all()
    return times.astype(np.int64) if fits_int64 else times
