"""Data parallelism: each device takes its share of a step's lists, and all hold the same weights.

The functions that exchange data are collective: every process must make the same calls in the same
order, from its main thread. With a single process, they cost nothing.
"""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import ArrayLike

from tpugraphs.base.arrays import AnyArray, bucket, pad_rows
from tpugraphs.base.errors import InputError, first_line

_Result = TypeVar("_Result")
_Tree = TypeVar("_Tree")

# An error of JAX's that holds one of these words means that another process cannot be reached.
_LOST_PEER_WORDS = ("gloo", "nccl", "connection", "coordination", "unavailable")
_SHORTEST_MESSAGE_BYTES = 1024  # Shorter messages are padded, so they share one compiled exchange.

SHARDED = PartitionSpec("lists")  # Each device holds a stretch of the first axis.
REPLICATED = PartitionSpec()  # Each device holds the whole array.


def is_first() -> bool:
    """Says whether this is the first process, which writes the model and the log."""
    return jax.process_index() == 0


def local_share(count: int) -> range:
    """Returns the indices of this process's stretch of `count` items."""
    index = jax.process_index()
    processes = jax.process_count()
    return range(count * index // processes, count * (index + 1) // processes)


def largest(integers: ArrayLike) -> AnyArray:
    """Returns the elementwise maximum over all processes."""
    local_values = np.asarray(integers, np.int32)
    if jax.process_count() == 1:
        return local_values
    return multihost_utils.process_allgather(local_values).max(axis=0)


def gather(items: list[Any]) -> list[Any]:
    """Returns the items of all processes, in the order of the processes. They travel as JSON."""
    if jax.process_count() == 1:
        return items
    message = np.frombuffer(json.dumps(items).encode(), np.uint8)
    # An all-gather needs arrays of one length, and JSON ignores the spaces that pad them.
    longest = int(largest(len(message)))
    padded = pad_rows(message, bucket(max(longest, _SHORTEST_MESSAGE_BYTES)), ord(" "))
    gathered = []
    for received in multihost_utils.process_allgather(padded):
        gathered += json.loads(received.tobytes())
    return gathered


def require_same(value: object, name: str) -> None:
    """Raises an `InputError` unless every process has the same JSON value, which `name` names."""
    checksum = hashlib.sha256(json.dumps(value).encode()).hexdigest()
    if len(set(gather([checksum]))) > 1:
        raise InputError(f"the processes were given different {name}. Give all of them the same.")


def together(work: Callable[[], _Result]) -> _Result:
    """Returns `work()`. If it raises an `InputError` in any process, all processes raise one.

    Otherwise the other processes would wait for the failed one at their next exchange.
    """
    try:
        result = work()
    except InputError as error:
        gather([str(error)])
        raise
    errors_elsewhere = gather([])
    if errors_elsewhere:
        raise InputError(errors_elsewhere[0])
    return result


@contextmanager
def watching_peers() -> Iterator[None]:
    """Turns the failure of an exchange with another process into an error that says so."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        cause = first_line(error)
        has_lost_peer = any(word in cause.lower() for word in _LOST_PEER_WORDS)
        if jax.process_count() == 1 or not has_lost_peer:
            raise
        raise ConnectionError(
            "another process of this run has stopped. Start all of them again with --resume (in "
            f"Python, resume=True). JAX reported: {cause}"
        ) from error


def device_mesh() -> Mesh:
    """Returns a mesh with all devices along one axis, in the order of their processes."""
    devices = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
    return Mesh(np.array(devices), ("lists",))


def local_streams(streams: int) -> list[list[int]]:
    """Shares the streams evenly among all devices, and returns those of each local device.

    A stream is one position among a step's lists, followed over all steps.
    """
    shares = np.arange(streams).reshape(jax.device_count(), -1).tolist()
    return [
        share
        for share, device in zip(shares, device_mesh().devices, strict=True)
        if device.process_index == jax.process_index()
    ]


def sharded(by_device: Sequence[_Tree]) -> _Tree:
    """Joins a tree for each local device into one tree whose arrays span all devices.

    The trees must have equal shapes. Their arrays are joined along the first axis. No other process
    takes part, so any thread may call it.
    """
    sharding = NamedSharding(device_mesh(), SHARDED)
    if jax.device_count() == 1:
        return jax.device_put(by_device[0], sharding)
    local_tree = jax.tree.map(lambda *parts: np.concatenate(parts), *by_device)
    return jax.make_array_from_process_local_data(sharding, local_tree)


def replicated(tree: _Tree) -> _Tree:
    """Returns the tree with a copy of each array on every device."""
    sharding = NamedSharding(device_mesh(), REPLICATED)
    return jax.make_array_from_process_local_data(sharding, jax.device_get(tree))


def local_copy(tree: _Tree) -> _Tree:
    """Returns replicated arrays as plain ones on one device, for work that involves no other."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf).addressable_data(0), tree)


def local_rows(array: Array) -> AnyArray:
    """Returns the rows of a sharded array that lie on this process's devices, in order."""
    shards = sorted(array.addressable_shards, key=lambda shard: shard.index[0].start or 0)
    return np.concatenate([shard.data for shard in shards])
