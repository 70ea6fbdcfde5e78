"""Each fault is planted, named at its line, and mended as advised, for the predicted gain."""

import linecache
import re
from functools import partial

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas.ops.tpu import flash_attention as flash, splash_attention as splash
from jax.sharding import NamedSharding, PartitionSpec as P

import tpugraphs as tg
from tests.timing.programs import array, dense


def check(kind, code, faulty, mended, *gains, rel=0.25, leaves=()):
    (finding,) = (each for each in faulty.findings if each.kind == kind)
    file, line = finding.source.rsplit(":", 1)
    assert code in linecache.getline(file, int(line))
    if "seconds" in gains:
        assert finding.seconds == pytest.approx(faulty.seconds - mended.seconds, rel=rel)
    if "bytes" in gains:
        assert finding.bytes == pytest.approx(faulty.peak_bytes - mended.peak_bytes, rel=rel)
    assert [each.kind for each in mended.findings if each.kind not in leaves] == []
    return finding.advice


@pytest.mark.parametrize("device", ["tpu-v5p", "tpu-v4"])
def test_padding(device):
    def summed(x, w):
        return jnp.einsum("mk,kn->mn", x, w).max()

    def of(rows, depth):
        return tg.estimate(summed, array(rows, depth), array(depth, 16384), device=device)

    assert "136" in check("padding", "einsum", of(128 * 512, 136), of(136 * 512, 128), "seconds")


def sgd(weights, x):
    gradients = jax.grad(lambda w: dense(dense(x, w["up"]), w["down"]).sum())(weights)
    return jax.tree.map(lambda w, g: w - 0.1 * g, weights, gradients)


def remember(cache, new, position):
    return jax.lax.dynamic_update_slice(cache, new, (position, 0))


@pytest.mark.parametrize("device", ["tpu-v6e", "gpu-h100", "cpu"])
@pytest.mark.filterwarnings("ignore:The model knows no")
@pytest.mark.parametrize("wrap", [jax.jit, lambda function: function])
def test_a_missing_donation_of_weights(device, wrap):
    square = array(2048, 2048, dtype="float32")
    args = {"up": square, "down": square}, array(16, 2048, dtype="float32")
    steps = wrap(sgd), jax.jit(sgd, donate_argnums=0)
    found = (tg.estimate(step, *args, device=device) for step in steps)
    assert "updates weights," in check("donation", "0.1 * g", *found, "bytes")


def test_a_missing_donation_of_a_cache():
    args = array(65536, 4096), array(1, 4096), array(dtype="int32")
    steps = jax.jit(remember), jax.jit(remember, donate_argnums=0)
    found = (tg.estimate(step, *args, device="tpu-v6e") for step in steps)
    assert "updates cache," in check("donation", "update_slice", *found, "bytes", "seconds")


MESH = tg.simulated_mesh(data=8)
on_slice = partial(tg.estimate, device="tpu-v5e:2x4")
sharded = partial(array, mesh=MESH)


def constrained(x, *spec):
    return jax.lax.with_sharding_constraint(x, NamedSharding(MESH, P(*spec)))


def test_a_batch_that_every_device_computes():
    w = sharded(4096, 4096)
    found = (on_slice(dense, sharded(65536, 4096, spec=spec), w) for spec in ((), ("data",)))
    check("replication", "x @ w", *found, "seconds", "bytes")


def test_an_argument_of_which_each_device_uses_a_part():
    def masked(x, mask):
        return x * mask

    x = sharded(65536, 4096, spec=("data",))
    found = (on_slice(masked, x, mask) for mask in (sharded(65536, 4096), x))
    assert "all of mask" in check("replication", "x * mask", *found, "bytes")


def test_an_optimisers_state_that_fills_every_device():
    def step(weights, moments, x):
        def loss(weights):
            layer = jax.checkpoint(lambda x, w: (dense(x, constrained(w)), None))
            return jax.lax.scan(layer, x, weights)[0].sum()

        changes, moments = optax.adam(1e-3).update(jax.grad(loss)(weights), moments)
        return optax.apply_updates(weights, changes), moments

    def split(*spec):
        weights = sharded(96, 4096, 4096, spec=spec)
        moments = (
            optax.ScaleByAdamState(sharded(dtype="int32"), weights, weights),
            optax.EmptyState(),
        )
        args = weights, moments, sharded(1024, 4096, spec=("data",))
        kept = jax.tree.map(lambda leaf: leaf.sharding, args[:2])
        return on_slice(jax.jit(step, donate_argnums=(0, 1), out_shardings=kept), *args)

    check("replication", "jax.lax.scan", split(), split(None, "data"), "bytes")


@pytest.mark.parametrize("spec", [(), (None, "data")], ids=["gathered", "exchanged"])
def test_resharding_there_and_back(spec):
    def layers(x, w, spec):
        hidden = constrained(x @ w, "data")
        hidden = jnp.tanh(constrained(hidden, *spec))
        return constrained(constrained(hidden, *spec), "data") @ w

    args = sharded(65536, 4096, spec=("data",)), sharded(4096, 4096)
    found = (on_slice(partial(layers, spec=each), *args) for each in (spec, ("data",)))
    check("resharding", "with_sharding_constraint", *found, "seconds")


def test_each_line_that_reshards_claims_only_the_memory_that_it_wastes():
    whole = NamedSharding(MESH, P())

    def step(large, small):
        large = jnp.tanh(jax.lax.with_sharding_constraint(large, whole))
        small = jnp.exp(jax.lax.with_sharding_constraint(small, whole))
        return constrained(constrained(large), "data"), constrained(constrained(small), "data")

    estimate = on_slice(step, *(sharded(rows, 4096, spec=("data",)) for rows in (65536, 16384)))
    of_large, of_small = (x for x in estimate.findings if x.kind == "resharding")
    assert of_large.bytes > 0
    assert of_small.bytes == 0  # The peak is reached while the large array is whole.


def plain_attention(query, key, value):
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, key)
    shares = jax.nn.softmax(jnp.where(jnp.tri(4096, dtype=bool), scores, -1e9))
    return jnp.einsum("bhqk,bkhd->bqhd", shares, value)


def splash_attention(blocks, *args):
    mask = splash.MultiHeadMask([splash.CausalMask((4096, 4096))] * 16)
    kernel = splash.make_splash_mha_single_device(mask, block_sizes=blocks)
    return jax.vmap(kernel)(*(x.swapaxes(1, 2) for x in args)).swapaxes(1, 2)


def as_advised(advice):
    """Takes the arguments from the advice's own words."""
    if found := re.search(r"CausalMask and (BlockSizes\(.*\))", advice):
        return partial(splash_attention, eval(found[1], vars(splash)))
    keywords = re.search(r"jax.nn.dot_product_attention\(\.\.\., (.*)\)", advice)[1]
    return partial(jax.nn.dot_product_attention, **eval(f"dict({keywords})"))


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("device", ["tpu-v6e", "gpu-h100"])
def test_attention_that_stores_its_scores(device, is_training):
    def of(attend):
        gradient = jax.grad(lambda *args: jnp.square(attend(*args)).sum(), (0, 1, 2))
        args = [array(4, 4096, 16, 128)] * 3
        return tg.estimate(gradient if is_training else attend, *args, device=device)

    faulty = of(plain_attention)
    mended = of(as_advised(faulty.findings[0].advice))
    check("attention", "softmax", faulty, mended, "seconds", "bytes")


def test_a_flash_kernel_in_small_blocks():
    def of(side):
        blocks = flash.BlockSizes(side, side, side, 1)

        def attend(*args):
            return flash.flash_attention(*args, block_sizes=blocks)

        return tg.estimate(attend, *[array(8, 16, 4096, 128)] * 3, device="tpu-v5e")

    advice = check("blocks", "flash_attention(*args", of(128), of(512), "seconds")
    assert "blocks of 128 by 128" in advice
    assert "is 512 or more" in advice


def test_splash_in_its_default_blocks_while_training():
    def of(blocks):
        gradient = jax.grad(lambda *args: splash_attention(blocks, *args).sum(), (0, 1, 2))
        return tg.estimate(gradient, *[array(4, 4096, 16, 128)] * 3, device="tpu-v6e")

    faulty, mended = of(splash.BlockSizes.get_default()), of(splash.BlockSizes(*[512] * 8))
    check("blocks", "vmap(kernel)", faulty, mended, "seconds")


def test_a_kernel_of_ones_own_in_small_blocks():
    def double(x, out):
        out[...] = 2 * x[...]

    def of(rows):
        block = pl.BlockSpec((rows, 1024), lambda step: (step, 0))

        def doubled(x):
            grid = (len(x) // rows,)
            call = partial(pl.pallas_call, grid=grid, in_specs=[block], out_specs=block)
            return call(double, array(*x.shape))(x)

        return tg.estimate(doubled, array(65536, 1024), device="tpu-v6e")

    faulty = of(16)
    growth = int(re.search(r"hold (\d+) times", faulty.findings[0].advice)[1])
    check("blocks", "call(double", faulty, of(16 * growth), "seconds")


@pytest.mark.parametrize("device", ["tpu-v5e", "gpu-h100"])
def test_a_scatter_into_few_slots(device):
    def scattered(x, indices):
        return jax.ops.segment_sum(x, indices, 16)

    def multiplied(x, indices):
        return jnp.matmul(jax.nn.one_hot(indices, 16).T, x, precision="highest")

    args = array(2**22, dtype="float32"), array(2**22, dtype="int32")
    found = (tg.estimate(each, *args, device=device) for each in (scattered, multiplied))
    advice = check("scatter", "segment_sum", *found, "seconds", leaves=["padding"])
    assert "one_hot(indices, 16)" in advice


def test_a_scatter_of_very_many_rows():
    def scattered(x, indices):
        return jax.ops.segment_sum(x, indices, 2**16)

    def summed(x, indices):
        return x.reshape(2**16, -1, 128).sum(axis=1)

    args = array(2**20, 128, dtype="float32"), array(2**20, dtype="int32")
    found = (tg.estimate(each, *args, device="tpu-v6e") for each in (scattered, summed))
    assert "reshape and sum" in check("scatter", "segment_sum", *found, "seconds")


def test_a_small_repeated_matmul_is_not_blamed_for_the_kernels_that_use_it():
    def routed(x, router, w):
        return (x * jax.nn.softmax(x @ router).max(-1, keepdims=True)) @ w

    args = sharded(64, 4096), sharded(4096, 8), sharded(4096, 2**19, spec=(None, "data"))
    assert on_slice(routed, *args).findings == []


def test_splitting_a_batch_is_not_advised_where_the_time_goes_to_reading_weights():
    found = on_slice(dense, sharded(16, 16384), sharded(16384, 16384))
    assert [each for each in found.findings if each.seconds] == []


@pytest.mark.parametrize(
    ("device", "rows", "width"), [("tpu-v6e", 1 << 18, 512), ("gpu-h100", 16384, 4096)]
)
def test_float32_where_the_rest_is_bfloat16(device, rows, width):
    def loss(weights, scale, x):
        x = dense(x, weights[0])
        x = x * scale
        return jnp.square(dense(dense(x, weights[1]), weights[2])).sum()

    def of(dtype):
        args = [array(width, width)] * 3, array(width, dtype=dtype), array(rows, width)
        return tg.estimate(jax.grad(loss), *args, device=device)

    check("precision", "x * scale", of("float32"), of("bfloat16"), "seconds", "bytes")


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (dense, [array(4096, 4096)] * 2),
        (dense, [array(4096, 4096, dtype="float32")] * 2),
        (dense, [array(8, 4096), array(4096, 4096)]),
        (lambda x, w: x + dense(x, w) @ w, [array(65536, 1024), array(1024, 1024)]),
        (jax.grad(lambda w, x: dense(x, w).sum() + (w * w).sum()), [array(4096, 4096)] * 2),
        (
            jax.grad(lambda w, x: jax.nn.logsumexp((x @ w).astype("float32"), -1).sum()),
            [array(256, 32768), array(4096, 256)],
        ),
    ],
    ids=["dense", "all float32", "small batch", "residual", "gradient", "logits"],
)
def test_a_sound_program_gets_none(function, args):
    assert tg.estimate(function, *args, device="tpu-v6e").findings == []


@pytest.mark.parametrize(
    ("mesh", "job"),
    [({"replica": 8}, "train"), ({"data": 4, "model": 2}, "train"), ({"model": 8}, "decode")],
)
def test_a_sound_language_model_gets_none(mesh, job):
    model = tg.Transformer(4, 2048, 16, 8, 128, 8192, 32768)
    step, args, _ = model.build(tg.simulated_mesh(**mesh), job)
    assert on_slice(step, *args).findings == []


@pytest.mark.parametrize("job", ["prefill", "decode"])
def test_serving_mixtral_gets_none(job):
    model = tg.Transformer(32, 4096, 32, 8, 128, 14336, 32000, experts=8, experts_per_token=2)
    step, args, _ = model.build(tg.simulated_mesh(model=4), job)
    assert tg.estimate(step, *args, device="v5p-8").findings == []


@pytest.mark.parametrize("device", ["tpu-v5p", "gpu-h200"])
def test_a_whole_llama_with_plain_attention_gains_what_is_promised(device):
    model = tg.Transformer(16, 2048, 32, 8, 64, 8192, 128256, tied_embeddings=True)

    def of(attention):
        step, args, _ = model.build(batch=4, length=4096, attention=attention)
        return tg.estimate(step, *args, device=device)

    faulty = of("dot")
    (finding,) = (each for each in faulty.findings if each.kind == "attention")
    assert finding.seconds == pytest.approx(faulty.seconds - of("flash").seconds, rel=0.25)


@pytest.mark.parametrize("depth", [40, 155, 256])
@pytest.mark.parametrize("device", ["tpu-v5e", "gpu-a100"])
def test_attention_of_any_depth_is_examined_without_an_error(device, depth):
    gradient = jax.grad(lambda *args: plain_attention(*args).sum())
    found = tg.estimate(gradient, *[array(1, 4096, 4, depth)] * 3, device=device)
    assert "attention" in [each.kind for each in found.findings] or depth > 128


def test_at_most_three_are_told_and_the_largest_first():
    def awkward(*arrays):
        return [(x @ x.T).max() for x in arrays]

    sizes = {130: 20000, 132: 24000, 134: 22000, 136: 26000, 138: 18000}
    found = tg.estimate(awkward, *(array(n, size) for size, n in sizes.items()), device="tpu-v5p")
    assert [int(each.advice.split()[3]) for each in found.findings] == [136, 132, 134]
