"""One device in Equinox. The step closes over a frozen matrix."""

import equinox as eqx
import jax
import optax

ADAM = optax.adamw(1e-3)


def make():
    model = eqx.nn.MLP(1024, 1024, 4096, 2, key=jax.random.key(0))
    frozen = jax.random.normal(jax.random.key(1), (4096, 1024))
    x = jax.random.normal(jax.random.key(2), (2048, 4096))
    return model, ADAM.init(eqx.filter(model, eqx.is_array)), frozen, x


def step(model, moments, frozen, x):
    gradients = eqx.filter_grad(lambda model: (jax.vmap(model)(x @ frozen) ** 2).mean())(model)
    changes, moments = ADAM.update(gradients, moments, eqx.filter(model, eqx.is_array))
    return eqx.apply_updates(model, changes), moments


def build():
    return eqx.filter_jit(step), eqx.filter_eval_shape(make)


if __name__ == "__main__":
    model, moments, frozen, x = make()
    train = eqx.filter_jit(lambda model, moments, x: step(model, moments, frozen, x))
    for _ in range(1000):
        model, moments = train(model, moments, x)
