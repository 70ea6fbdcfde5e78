"""Makes a model's step of training or of inference, in either of two ways that people write one.

With `jit`, the step is written for global arrays, and their shardings tell the compiler how to
split it. With `pmap`, it is written for one device, and averages its gradients itself.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

from benchmarks.models.base import Batch, Model

# No setting here changes a cost, except that momentum has a state.
OPTIMISERS = {
    "sgd": optax.sgd(0.1, momentum=0.9),
    "lars": optax.lars(0.1, weight_decay=1e-4),
    "lamb": optax.lamb(1e-4, weight_decay=0.01),
    "rmsprop": optax.rmsprop(0.01, momentum=0.9),
    "adam": optax.adam(1e-4),
    "adamw": optax.adamw(1e-4),
    "adamw+ema": optax.chain(optax.adamw(1e-4), optax.ema(0.999)),
}
# Tensor parallelism splits this axis, counted from the last, of the kernels of these dense layers.
_TENSOR_AXES = {
    "query": -2,
    "key": -2,
    "value": -2,
    "out": -3,
    "up": -1,
    "gate": -1,
    "down": -2,
    "logits": -1,
}
_PMAP_AXIS = "devices"

Variables = dict[str, Array]  # They go by their path, as in "params/Dense_0/kernel".


class Program(NamedTuple):
    """A function with the shapes of its arguments."""

    function: Callable[..., Any]
    args: tuple[Any, ...]


class Training(NamedTuple):
    """How a model is trained.

    Attributes:
        optimiser: its optimiser.
        microbatches: over how many parts of the batch its gradients are accumulated.
        generator: JAX's name for the generator of its random numbers.
    """

    optimiser: optax.GradientTransformation
    microbatches: int = 1
    generator: str = "threefry2x32"


class State(NamedTuple):
    """The `trained` weights, the optimiser's `moments`, and the model's `other` variables."""

    trained: Variables
    moments: optax.OptState
    other: Variables


def jitted_step(model: Model, batch: int, training: Training | None) -> Program:
    """Returns a step over the mesh of the model's settings. Without `training` it only predicts."""
    settings = model.settings
    variables = _variables_of(model, batch)
    inputs = model.inputs(batch)
    if settings.mesh:
        mesh = settings.mesh
        variables = {
            path: _placed(shape, mesh, _spec_of(path, shape.shape, mesh))
            for path, shape in variables.items()
        }
        inputs = {name: _placed(x, mesh, P(settings.batch_axes)) for name, x in inputs.items()}
    if training is None:
        return Program(jax.jit(partial(_predict, model)), (variables, inputs))

    state = _state_of(model, variables, training)
    shardings = jax.tree.map(lambda shape: shape.sharding, state)
    step = partial(_train_step, model, training, None)
    jitted = jax.jit(step, donate_argnums=0, out_shardings=(shardings, None))
    return Program(jitted, (state, inputs, jax.ShapeDtypeStruct((), jnp.int32)))


def pmapped_step(model: Model, batch: int, training: Training, mesh: Mesh) -> Program:
    """Returns a training step in which each device of the mesh has all the weights."""
    local_batch = batch // mesh.size
    state = _state_of(model, _variables_of(model, local_batch), training)
    args = (state, model.inputs(local_batch), jax.ShapeDtypeStruct((), jnp.int32))
    stacked = jax.tree.map(lambda x: jax.ShapeDtypeStruct((mesh.size, *x.shape), x.dtype), args)
    step = partial(_train_step, model, training, _PMAP_AXIS)
    return Program(
        jax.pmap(step, _PMAP_AXIS, devices=list(mesh.devices.flat), donate_argnums=0), stacked
    )


def _variables_of(model: Model, batch: int) -> dict[str, jax.ShapeDtypeStruct]:
    variables = jax.eval_shape(model.init, jax.random.key(0), model.inputs(batch))
    return flatten_dict(variables, sep="/")


def _state_of(model: Model, variables: dict[str, Any], training: Training) -> State:
    """Returns the shapes of the state."""
    trained = {
        path: shape
        for path, shape in variables.items()
        if path.startswith("params/") and model.trains(path)
    }
    moments = moments_of(training.optimiser, trained)
    return State(trained, moments, {path: variables[path] for path in variables.keys() - trained})


def moments_of(optimiser: optax.GradientTransformation, weights: Any) -> optax.OptState:
    """Returns the shapes of an optimiser's state. Each moment is sharded as its weight is."""
    moments = jax.eval_shape(optimiser.init, weights)
    return optax.tree_map_params(optimiser, lambda _, weight: weight, moments, weights)


def _placed(shape: jax.ShapeDtypeStruct, mesh: Mesh, spec: P) -> jax.ShapeDtypeStruct:
    return shape.update(sharding=NamedSharding(mesh, spec))


def _spec_of(path: str, dims: tuple[int, ...], mesh: Mesh) -> P:
    """Returns how a weight is split: by its layer's name, or for FSDP along its longest axis."""
    *_, layer, name = path.split("/")
    axes: list[str | None] = [None] * len(dims)
    if "tensor" in mesh.shape and name == "kernel" and layer in _TENSOR_AXES:
        axes[_TENSOR_AXES[layer]] = "tensor"
    elif "fsdp" in mesh.shape and name in ("kernel", "embedding"):
        axes[dims.index(max(dims))] = "fsdp"
    return P(*axes)


def _predict(model: Model, variables: Variables, batch: Batch) -> Any:
    return model.apply(unflatten_dict(variables, sep="/"), batch)


def _train_step(
    model: Model, training: Training, axis: str | None, state: State, batch: Batch, number: Array
) -> tuple[State, Array]:
    """Takes the step of this number. Gradients are averaged over `axis`, if there is one."""
    key = jax.random.fold_in(jax.random.key(0, impl=training.generator), number)

    def loss_of(trained: Variables, batch: Batch, key: Array) -> tuple[Array, Variables]:
        variables = unflatten_dict(trained | state.other, sep="/")
        outputs, changed = model.apply(variables, batch, rngs=key, mutable=["batch_stats"])
        return model.loss(outputs, batch), flatten_dict(changed, sep="/")

    differentiate = partial(jax.value_and_grad(loss_of, has_aux=True), state.trained)
    (loss, changed), gradients = _accumulated(differentiate, batch, key, training.microbatches)
    if axis:
        loss, gradients = jax.lax.pmean((loss, gradients), axis)
    updates, moments = training.optimiser.update(gradients, state.moments, state.trained)
    return State(optax.apply_updates(state.trained, updates), moments, state.other | changed), loss


def _accumulated(
    differentiate: Callable[[Batch, Array], Any], batch: Batch, key: Array, count: int
) -> Any:
    """Returns the mean of the function's results over so many microbatches."""
    if count == 1:
        return differentiate(batch, key)

    def split(array: Array) -> Array:
        # Adjacent examples go to different microbatches, so that each device has its part of each.
        return array.reshape(-1, count, *array.shape[1:]).swapaxes(0, 1)

    def add(totals: Any, inputs: tuple[Batch, Array]) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, totals, differentiate(*inputs)), None

    inputs = (jax.tree.map(split, batch), jax.random.split(key, count))
    shapes = jax.eval_shape(differentiate, *jax.tree.map(lambda array: array[0], inputs))
    totals, _ = jax.lax.scan(add, optax.tree.zeros_like(shapes), inputs)
    return jax.tree.map(lambda total: total / count, totals)
