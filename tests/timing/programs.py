import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

MIB = 2**20


def array(*shape, dtype=jnp.bfloat16, mesh=None, spec=()):
    sharding = mesh and NamedSharding(mesh, PartitionSpec(*spec))
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def dense(x, w):
    return jnp.tanh(x @ w)


def opcodes(estimate):
    return sorted(kernel.opcode for kernel in estimate.kernels for _ in range(kernel.count))
