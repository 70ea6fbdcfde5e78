"""Data parallelism: each device takes its own lists, and all hold the same weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tpugraphs.data.arrays import AnyArray
from tpugraphs.inputs.padding import Sizes, bucket_sizes, sizes_of
from tpugraphs.segment.objective import Batch
from tpugraphs.training import processes
from tpugraphs.training.batches import pad_batch

SPLIT = PartitionSpec("lists")
SAME = PartitionSpec()


@dataclass(frozen=True)
class Devices:
    mesh: Mesh

    @classmethod
    def all(cls) -> Self:
        ordered = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
        return cls(Mesh(np.array(ordered), ("lists",)))

    def own_lanes(self, lanes: int) -> list[list[int]]:
        """The lanes of each of this process's devices."""
        shares = np.arange(lanes).reshape(self.mesh.size, -1).tolist()
        own = [device.process_index == jax.process_index() for device in self.mesh.devices]
        return [share for share, is_own in zip(shares, own, strict=True) if is_own]

    def spread(self, batches: Sequence[Batch]) -> Batch:
        """One batch for all devices, from those of this process. All are padded alike."""
        sizes = _common_sizes([sizes_of(batch.plan) for batch in batches])
        padded = [pad_batch(batch, sizes) for batch in batches]
        if self.mesh.size == 1:
            return padded[0]
        own = jax.tree.map(lambda *parts: np.concatenate(parts), *padded)
        return jax.make_array_from_process_local_data(NamedSharding(self.mesh, SPLIT), own)

    def replicate(self, tree: Any) -> Any:
        sharding = NamedSharding(self.mesh, SAME)
        return jax.make_array_from_process_local_data(sharding, jax.device_get(tree))


def own_copy(tree: Any) -> Any:
    """Replicated arrays as plain ones on one device, for work that involves no other."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf).addressable_data(0), tree)


def own_rows(array: Array) -> AnyArray:
    """This process's part of an array that is split by lists."""
    shards = sorted(array.addressable_shards, key=lambda shard: shard.index[0].start or 0)
    return np.concatenate([shard.data for shard in shards])


def _common_sizes(needed: Sequence[Sizes]) -> Sizes:
    own = np.max([[sizes.nodes, *sizes.states, *sizes.messages] for sizes in needed], axis=0)
    nodes, *rest = processes.largest(own).tolist()
    layers = len(needed[0].states)
    return bucket_sizes(Sizes(nodes, tuple(rest[:layers]), tuple(rest[layers:])))
