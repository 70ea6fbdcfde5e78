import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tpugraphs as tg
from benchmarks import rewritable
from tests.tuning.test_space import FUNCTIONS, W, X, assert_close
from tpugraphs.tuning.space import RewriteSpace, changes_of


def rewritten(space, name=None):
    """The function under each rewrite in turn, at every site that has so many."""
    for option in range(max(map(len, space.options), default=0)):
        choices = [min(option, len(rows) - 1) for rows in space.options]
        config = tg.Configs.from_choices(space.options, [choices])
        names = changes_of(space, config).rewrites.values()
        if names and (name is None or name in names):
            yield space.apply(config)


def random(rng, *shape):
    return rng.normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("seed", range(6))
def test_every_rewrite_of_a_dot_gives_what_numpy_does(seed):
    rng = np.random.default_rng(seed)
    batch, summed, rows, columns = (
        letters[: rng.integers(least, 3)]
        for letters, least in [("ab", 0), ("ij", 1), ("mn", 1), ("pq", 0)]
    )
    sizes = dict(zip("abijmnpq", rng.integers(2, 4, 8), strict=True))
    left, right = ("".join(rng.permutation([*batch, *summed, *own])) for own in (rows, columns))
    x, y = (random(rng, *map(sizes.get, axes)) for axes in (left, right))
    numbers = [[[*map(axes.index, own)] for axes in (left, right)] for own in (summed, batch)]
    free = [axis for axis in left + right if axis in rows + columns]
    expected = np.einsum(f"{left},{right}->{batch}{''.join(free)}", x, y)
    functions = [*rewritten(RewriteSpace(lambda x, y: lax.dot_general(x, y, numbers), x, y))]
    assert functions
    for function in functions:
        assert_close(function(x, y), expected)


@pytest.mark.parametrize("names", [("NCHW", "OIHW", "NCHW"), ("CWNH", "WOHI", "HCWN")])
def test_every_rewrite_of_a_convolution_and_its_gradient_keeps_the_values(names):
    rng = np.random.default_rng(0)
    sizes = {"N": 2, "C": 4, "H": 7, "W": 6}, {"O": 6, "I": 2, "H": 3, "W": 2}
    x, k = (random(rng, *map(own.get, axes)) for own, axes in zip(sizes, names, strict=False))

    @jax.value_and_grad
    def function(pair):
        y = lax.conv_general_dilated(*pair, (2, 1), [(1, 0), (2, 1)], (1, 1), (1, 2), names, 2)
        return jnp.sin(y).sum()

    functions = [*rewritten(RewriteSpace(function, (x, k)))]
    assert functions
    for each in functions:
        assert_close(each((x, k)), function((x, k)))


@pytest.mark.parametrize("name", ["scan", "unrolled", "while", "cond", "custom_vjp", "gradient"])
def test_rewrites_work_at_any_depth(name):
    function, _ = FUNCTIONS[name]
    changed = next(rewritten(RewriteSpace(function, X, W), "columns by columns, swapped"))
    assert_close(changed(X, W), function(X, W))


@pytest.mark.parametrize("loop", ["scan", "while", "nested"])
def test_a_loop_keeps_its_state_and_constants_in_the_new_order(loop):
    rng = np.random.default_rng(0)
    x, k = random(rng, 2, 3, 5, 6), random(rng, 3, 3, 1, 1)

    def function(x, k):
        def step(_, x):
            return rewritable.block(x, k, k[:, 0, 0, 0])

        if loop == "while":
            limit = k.size * jnp.sign(abs(k).sum()) / 3
            return lax.while_loop(lambda c: c[0] < limit, lambda c: (c[0] + 1, step(*c)), (0, x))[1]
        body = step if loop == "scan" else lambda _, x: lax.fori_loop(0, 2, step, x)
        return lax.fori_loop(0, 3, body, x)

    changed = next(rewritten(RewriteSpace(function, x, k), "channels last"))
    assert_close(changed(x, k), function(x, k))
    loops = [
        line for line in changed.lower(x, k).as_text().split("\n") if "stablehlo.while" in line
    ]
    assert len(loops) == 1 + (loop == "nested")
    for line in loops:
        assert "2x5x6x3xf32" in line
        assert "1x1x3x3xf32" in line
        assert "2x3x5x6xf32" not in line
    if loop == "scan":
        assert_close(*(jax.grad(lambda k, f=f: f(x, k).sum())(k) for f in (changed, function)))
