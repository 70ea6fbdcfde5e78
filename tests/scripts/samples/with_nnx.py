"""FSDP in NNX. The optimiser's state gets its shardings only by propagation."""

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P

BATCH, WIDTH = 8192, 2048


def make():
    rngs = nnx.Rngs(0)
    up, down = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs), nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)
    return nnx.Sequential(up, nnx.Dropout(0.1, rngs=rngs), nnx.relu, down)


@nnx.jit(donate_argnums=(0, 1))
def step(model, optimiser, x):
    loss, gradients = nnx.value_and_grad(lambda model: (model(x) ** 2).mean())(model)
    optimiser.update(model, gradients)
    return loss


def rows_split(mesh, array):
    return NamedSharding(mesh, P("data") if array.ndim == 2 else P())


def build(mesh):
    def both():
        model = make()
        return model, nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)

    def placed(array):
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=rows_split(mesh, array))

    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        graph, state = nnx.split(nnx.eval_shape(both))
    model, optimiser = nnx.merge(graph, jax.tree.map(placed, state))
    return step, (model, optimiser, placed(jax.ShapeDtypeStruct((BATCH, WIDTH), "float32")))


if __name__ == "__main__":
    jax.distributed.initialize()
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (AxisType.Auto,))
    model = make()
    nnx.update(
        model, jax.tree.map(lambda x: jax.device_put(x, rows_split(mesh, x)), nnx.state(model))
    )
    optimiser = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)
    while True:
        x = np.zeros((BATCH, WIDTH), np.float32)
        print(step(model, optimiser, jax.device_put(x, rows_split(mesh, x))))
