import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

MIB = 2**20


def array(*shape, dtype=jnp.bfloat16, mesh=None, spec=()):
    sharding = mesh and NamedSharding(mesh, PartitionSpec(*spec))
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def dense(x, w):
    return jnp.tanh(x @ w)


def gradient_of_matmuls(*, checkpointed):
    def loss(w, x):
        return (x @ w @ w @ w).sum()

    policy = jax.checkpoint_policies.everything_saveable
    return jax.grad(jax.checkpoint(loss, policy=policy) if checkpointed else loss)


def opcodes(estimate):
    return sorted(kernel.opcode for kernel in estimate.kernels for _ in range(kernel.count))
