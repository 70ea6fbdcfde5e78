"""Data parallelism in Linen, with `pmap`."""

import jax
import numpy as np
import optax
from flax import jax_utils, linen
from flax.training.train_state import TrainState
from jax.sharding import NamedSharding, PartitionSpec as P

IMAGES = (256, 32, 32, 128)  # These are one device's.


class Net(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.relu(linen.Conv(256, (3, 3))(x))
        return linen.Dense(1000)(linen.Conv(256, (3, 3))(x).mean((1, 2)))


def make():
    weights = Net().init(jax.random.key(0), np.zeros((1, *IMAGES[1:]), np.float32))
    return TrainState.create(apply_fn=Net().apply, params=weights, tx=optax.sgd(0.1, 0.9))


def step(state, images):
    gradients = jax.grad(lambda weights: state.apply_fn(weights, images).var())(state.params)
    return state.apply_gradients(grads=jax.lax.pmean(gradients, "data"))


def build(mesh):
    def placed(shape, dtype, spec):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))

    state = jax.tree.map(lambda x: placed(x.shape, x.dtype, P()), jax.eval_shape(make))
    images = placed((mesh.size * IMAGES[0], *IMAGES[1:]), "float32", P("data"))
    specs = {"in_specs": (P(), P("data")), "out_specs": P()}
    return jax.jit(jax.shard_map(step, mesh=mesh, check_vma=False, **specs)), (state, images)


if __name__ == "__main__":
    state = jax_utils.replicate(make())
    parallel_step = jax.pmap(step, "data")
    for _ in range(1000):
        state = parallel_step(state, np.zeros((jax.local_device_count(), *IMAGES), np.float32))
