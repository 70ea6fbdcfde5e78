"""Converts records to and from TF-GNN `GraphTensor`s, in the official baseline's schema.

That schema has no place for `node_splits`, the extras or a record's origin. They travel in one
added context feature, `tpugraphs`, which holds a small `.npz` and which models can ignore.

TensorFlow is an optional extra that is imported on first use, so its types appear here as `Any`.
"""

import io
import os
from types import ModuleType
from typing import Any

import numpy as np

from tpugraphs.base.arrays import AnyArray
from tpugraphs.base.errors import InputError
from tpugraphs.data.record import Record, record_arrays

_NodeSets = dict[str, dict[str, Any]]  # These are the features of each node set, by name.
_Edges = dict[str, Any]  # These are the sources and the targets of each edge set, by name.

_CONTEXT_FEATURE = "tpugraphs"
_TIME_KEYS = ("config_runtime", "config_runtime_normalizers")
# Each edge set of the official schema leads from one node set to another.
_EDGE_SETS = {
    "layout": {
        "feed": ("op", "op"),
        "sampled_feed": ("op", "op"),
        "config": ("nconfig", "op"),
        "sampled_config": ("nconfig", "op"),
        "g_op": ("g", "op"),
        "g_config": ("g", "nconfig"),
    },
    "tile": {"feed": ("op", "op"), "g_op": ("g", "op"), "g_config": ("g", "config")},
}
# TF-GNN is built on Keras 2, and checks that as it is imported.
_LEGACY_KERAS_VARIABLE = "TF_USE_LEGACY_KERAS"


def graph_schema(record: Record) -> Any:
    """Returns the TF-GNN schema of `to_graph_tensor(record)`. This needs the `tfgnn` extra.

    All tile records share one schema. Layout records share one if they have equally many configs,
    since the configs are an axis inside the features.

    Args:
        record: a layout program or a tile kernel.

    Returns:
        A `tfgnn.GraphSchema`.

    Examples:
        >>> import tpugraphs as tg
        >>> schema = tg.graph_schema(tg.load("layout.npz"))  # doctest: +SKIP
        >>> sorted(schema.node_sets)  # doctest: +SKIP
        ['g', 'nconfig', 'op']
    """
    _, tfgnn = _import_tensorflow()
    return tfgnn.create_schema_pb_from_graph_spec(to_graph_tensor(record))


def to_graph_tensor(record: Record) -> Any:
    """Converts a whole record for TF-GNN. This needs the `tfgnn` extra.

    Args:
        record: a layout program or a tile kernel.

    Returns:
        A `tfgnn.GraphTensor` in the schema of the official TpuGraphs baseline. It stores every
        config's features in full, so it can be large.

    Examples:
        >>> import tpugraphs as tg
        >>> graph = tg.to_graph_tensor(tg.load("layout.npz"))  # doctest: +SKIP
        >>> sorted(graph.node_sets)  # doctest: +SKIP
        ['g', 'nconfig', 'op']
    """
    tf, tfgnn = _import_tensorflow()
    features, edges, other_arrays = _official_parts(record, tf.constant([record.id]))
    sizes = {name: _node_count(set_features) for name, set_features in features.items()}
    for name in ("g_op", "g_config"):  # These join the one node of `g` to every node of a set.
        _, target_set = _EDGE_SETS[record.kind][name]
        edges[name] = (np.zeros(sizes[target_set], int), np.arange(sizes[target_set]))

    stream = io.BytesIO()
    np.savez_compressed(stream, allow_pickle=False, **other_arrays)
    packed_arrays = tf.constant([stream.getvalue()])
    context = tfgnn.Context.from_fields(features={_CONTEXT_FEATURE: packed_arrays})

    node_sets = {}
    for name, tensors in tf.nest.map_structure(tf.convert_to_tensor, features).items():
        size = tf.constant([sizes[name]])
        node_sets[name] = tfgnn.NodeSet.from_fields(sizes=size, features=tensors)

    edge_sets = {}
    for name, (source_set, target_set) in _EDGE_SETS[record.kind].items():
        sources, targets = (tf.constant(ends, tf.int32) for ends in edges[name])
        adjacency = tfgnn.Adjacency.from_indices((source_set, sources), (target_set, targets))
        edge_sets[name] = tfgnn.EdgeSet.from_fields(sizes=tf.shape(sources), adjacency=adjacency)
    return tfgnn.GraphTensor.from_pieces(context, node_sets, edge_sets)


def _official_parts(record: Record, id_tensor: Any) -> tuple[_NodeSets, _Edges, dict[str, Any]]:
    """Divides a record into node features, edges, and the arrays that the schema lacks."""
    arrays = record_arrays(record)
    op_features = {"op": arrays.pop("node_opcode"), "feats": arrays.pop("node_feat")}
    edges: _Edges = {"feed": arrays.pop("edge_index").T}
    times = _official_times(arrays)
    # The exact times are kept as well, but only where the schema's whole numbers would round them.
    if all(arrays[key].dtype == np.int64 for key in _TIME_KEYS if key in arrays):
        for key in _TIME_KEYS:
            arrays.pop(key, None)

    features: _NodeSets
    if record.kind == "layout":
        configurable = arrays.pop("node_config_ids")
        edges["config"] = (np.arange(len(configurable)), configurable)
        # The baseline trains on a sample of the nodes. Here the sample is the whole graph.
        edges["sampled_feed"] = edges["feed"]
        edges["sampled_config"] = edges["config"]
        features = {
            "op": op_features | {"selected": np.ones(len(op_features["op"]), bool)},
            "nconfig": {"feats": arrays.pop("node_config_feat").transpose(1, 0, 2)},
            "g": {"graph_id": id_tensor, **times, "kept_node_ratio": np.ones(1, np.float32)},
        }
    else:
        features = {
            "op": op_features,
            "config": {"feats": arrays.pop("config_feat"), **times},
            "g": {"tile_id": id_tensor},
        }
    return features, edges, arrays


def _node_count(features: dict[str, Any]) -> int:
    """Returns the size of a node set, each of whose features has a row for every node."""
    first_feature = next(iter(features.values()))
    return len(first_feature)


def from_graph_tensor(graph: Any) -> Record:
    """Converts a TF-GNN graph to a record.

    Args:
        graph: a `tfgnn.GraphTensor` of exactly one graph, from `to_graph_tensor` or from the
            official TpuGraphs baseline.

    Returns:
        The record. After `to_graph_tensor`, it has all the arrays of the original.

    Examples:
        >>> import tpugraphs as tg
        >>> graph = tg.to_graph_tensor(tg.load("layout.npz"))  # doctest: +SKIP
        >>> tg.from_graph_tensor(graph).id  # doctest: +SKIP
        'layout'
    """
    kind = _kind_of(graph)
    if graph.rank != 0 or int(graph.num_components) != 1:
        raise InputError("the GraphTensor must hold exactly one graph. Unbatch it first.")

    arrays: dict[str, Any] = {
        "node_feat": _feature(graph, "op", "feats"),
        "edge_index": _edge_ends(graph, "feed"),
        "node_opcode": _feature(graph, "op", "op"),
    }
    if kind == "layout":
        columns, configurable = _edge_ends(graph, "config").T
        layouts = _feature(graph, "nconfig", "feats")[columns]  # [columns, configs, 18]
        times = {"runtimes": _feature(graph, "g", "runtimes")}
        arrays["node_config_ids"] = configurable
        arrays["node_config_feat"] = layouts.transpose(1, 0, 2)
        arrays["config_runtime"] = times["runtimes"][0]
    else:
        arrays["config_feat"] = _feature(graph, "config", "feats")
        times = {key: _feature(graph, "config", key) for key in ("runtimes", "normalizers")}
        arrays["config_runtime"] = _tile_runtimes(times["runtimes"], times["normalizers"])
        arrays["config_runtime_normalizers"] = times["normalizers"]

    if _CONTEXT_FEATURE in graph.context.features:
        arrays |= _context_arrays(graph, times)
    ids = _feature(graph, "g", "graph_id" if kind == "layout" else "tile_id")
    return Record.from_arrays(**arrays, id=ids[0].decode(errors="replace"))


def _kind_of(graph: Any) -> str:
    return "layout" if "nconfig" in graph.node_sets else "tile"


def _feature(graph: Any, node_set: str, key: str) -> AnyArray:
    if node_set not in graph.node_sets or key not in graph.node_sets[node_set].features:
        kind = _kind_of(graph)
        raise InputError(f"the GraphTensor lacks {node_set}/{key}, which a {kind} graph has.")
    return graph.node_sets[node_set][key].numpy()


def _edge_ends(graph: Any, edge_set: str) -> AnyArray:
    """Returns `[edges, 2]`: the source and the target of each edge."""
    if edge_set not in graph.edge_sets:
        raise InputError(f"the GraphTensor lacks the edge set {edge_set}.")
    adjacency = graph.edge_sets[edge_set].adjacency
    return np.stack([adjacency.source, adjacency.target], axis=1)


def _tile_runtimes(ratios: AnyArray, normalizers: AnyArray) -> AnyArray:
    """Undoes the division by the normalizers, and rounds if all results are nearly whole."""
    runtimes = ratios.astype(np.float64) * normalizers
    rounded = np.round(runtimes)
    return rounded if np.allclose(runtimes, rounded, rtol=1e-12, atol=0) else runtimes


def _context_arrays(graph: Any, tensor_times: dict[str, AnyArray]) -> dict[str, Any]:
    """Returns our context feature's arrays, without their times if the tensor's were edited."""
    packed_arrays = graph.context[_CONTEXT_FEATURE].numpy()[0]
    arrays = dict(np.load(io.BytesIO(packed_arrays), allow_pickle=False))
    if "config_runtime" not in arrays:
        return arrays
    original_times = _official_times(arrays)
    if all(np.array_equal(tensor_times[key], times) for key, times in original_times.items()):
        return arrays
    return {key: array for key, array in arrays.items() if not key.startswith("config_")}


def _official_times(arrays: dict[str, Any]) -> dict[str, Any]:
    """Returns the schema's times: nanoseconds for layouts, and ratios to normalizers for tiles."""
    runtimes = arrays["config_runtime"]
    normalizers = arrays.get("config_runtime_normalizers")
    if normalizers is None:
        return {"runtimes": _nanoseconds(runtimes)[None]}
    ratios = runtimes / np.where(normalizers > 0, normalizers, np.inf)
    return {"runtimes": ratios, "normalizers": _nanoseconds(normalizers)}


def _nanoseconds(times: AnyArray) -> AnyArray:
    """Returns whole nanoseconds. Times that are not whole numbers are taken to be seconds."""
    return times if times.dtype == np.int64 else np.round(times * 1e9).astype(np.int64)


def _import_tensorflow() -> tuple[ModuleType, ModuleType]:
    """Returns TensorFlow and TF-GNN, and leaves the environment as it was."""
    was_set = _LEGACY_KERAS_VARIABLE in os.environ
    os.environ.setdefault(_LEGACY_KERAS_VARIABLE, "1")
    try:
        import tensorflow
        import tensorflow_gnn
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            'TF-GNN exchange needs the tfgnn extra: pip install ".[tfgnn]" in a clone of tpugraphs.'
        ) from error
    finally:
        if not was_set:
            del os.environ[_LEGACY_KERAS_VARIABLE]
    return tensorflow, tensorflow_gnn
