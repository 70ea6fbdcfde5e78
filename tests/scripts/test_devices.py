"""What a script finds in JAX: the slice's devices, hollow arrays, and true small values."""

import os
import subprocess
import sys

import pytest

import tpugraphs as tg

# Each line's result has a sharding that only propagation decides.
SHARDINGS = """
mesh = jax.make_mesh((2, 2), ("a", "b"), (AxisType.Auto,) * 2)
x = jax.device_put(np.ones((512, 256), np.float32), NamedSharding(mesh, P("a", "b")))
w = jax.device_put(np.ones((256, 512), np.float32), NamedSharding(mesh, P(None, "b")))
both = jax.jit(lambda x, w: (x.T, x.sum(1), jnp.tanh(x @ w), x.reshape(4, 128, 256), x[:, 0] > 0))
results = [*both(x, w), x + 1, jnp.zeros_like(w), jnp.ones((512, 512)), x.astype(jnp.int4)]
results += both.lower(x, w).compile()(x, w)
keys = jax.jit(jax.vmap(jax.random.key))(x[:, 0].astype(jnp.uint32))
tell(
    shards=[it.sharding.shard_shape(it.shape) for it in [*results, keys]],
    described=[(str(it.dtype), it.committed, len(it.devices())) for it in [*results, keys]],
)
"""


def test_shardings_pass_between_programs_as_xla_propagates_them(script, told):
    path = script(SHARDINGS + "if jax.default_backend() == 'tpu': train(jnp.ones((4096, 4096)))")
    with pytest.warns(UserWarning, match="runs on one of"):
        tg.estimate_script(path, device="tpu-v5e:2x2")
    hollow = told()
    variables = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, path], env=variables, stdout=2, check=True)
    assert hollow == told()
    assert len(set(map(tuple, hollow["shards"]))) > 4


def test_a_script_finds_two_slices_of_tpus_and_holds_nothing_large(script, told):
    path = script("""
        import resource
        from jax.experimental import mesh_utils
        from jax.experimental.pallas.ops.tpu import flash_attention

        jax.config.update("jax_num_cpu_devices", 8)
        jax.distributed.initialize("10.0.0.1:1234", 8, 0)
        last = jax.devices()[-1]
        tell(
            backend=jax.default_backend(),
            counts=[jax.device_count(), len(jax.devices("tpu")), len(jax.devices("cpu"))],
            last=[last.platform, last.device_kind, last.coords, last.slice_index],
            host=jax.devices("cpu")[0].platform,
        )
        grid = mesh_utils.create_hybrid_device_mesh((1, 1, 16), (1, 2, 1))
        mesh = jax.sharding.Mesh(grid, ("unused", "slices", "data"))
        split = NamedSharding(mesh, P(("slices", "data")))

        def initialise(key):
            state = {"count": jnp.array(7), "key": jax.random.fold_in(key, 1)}
            return jax.random.normal(key, (1 << 17, 1 << 17)), state

        huge, state = jax.jit(initialise, out_shardings=(split, None))(jax.random.key(3))
        expected = jax.random.fold_in(jax.random.key(3), 1)
        copied = jax.device_put(np.asarray(huge), split)
        counter = jax.new_ref(jnp.array(1))
        jax.jit(lambda counter: counter.__setitem__(..., counter[...] + 1))(counter)
        tell(true=[int(state["count"] + 1), bool(state["key"] == expected), int(counter[...])])
        copied.delete()
        huge.block_until_ready()
        tell(gib=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20)

        def attend(x):
            return flash_attention.flash_attention(x, x, x) if last.platform == "tpu" else x

        specs = {"in_specs": split.spec, "out_specs": split.spec}
        sharded = jax.shard_map(attend, mesh=mesh, check_vma=False, **specs)
        x = jax.make_array_from_process_local_data(split, np.zeros((32, 4, 512, 128), np.float32))
        jax.jit(lambda w, x: w - jax.grad(lambda w: sharded(x * w).sum())(w))(jnp.ones(128), x)
    """)
    with pytest.warns(UserWarning, match=r"process_local_data at train.py.*float32\[32,4,512,128]"):
        estimate = tg.estimate_script(path, device="tpu-v6e:4x4", slices=2)
    facts = told()
    assert facts.pop("gib") < 2  # The arrays claim 128 GiB.
    assert facts == {
        "backend": "tpu",
        "counts": [32, 32, 1],
        "last": ["tpu", "TPU v6 lite", [3, 3, 0], 1],
        "host": "cpu",
        "true": [8, True, 2],
    }
    assert estimate.scenario.mesh == {"slices": 2, "data": 16}
    assert any(kernel.opcode == "custom-call" and kernel.flops for kernel in estimate.kernels)
    assert not estimate.unknown
    assert (estimate.buffers[0].bytes, estimate.buffers[0].source) == (
        2 * 2**30,
        "other arrays of the script",
    )
    assert "for all hosts together" in str(estimate)


def test_a_script_takes_its_gpu_branch_and_its_own_variables(tmp_path):
    (path := tmp_path / "gpu.py").write_text("""
import os
os.environ["XLA_FLAGS"] = "--xla_gpu_a_flag_that_no_cpu_knows=true"
os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.9"
os.environ["JAX_DEFAULT_PRNG_IMPL"] = "rbg"
import jax, jax.numpy as jnp

assert jax.random.key_data(jax.random.key(0)).shape == (4,)
assert jax.devices("gpu")[0].compute_capability == "9.0"

def loss(x):
    kind = "cudnn" if jax.default_backend() == "gpu" else "xla"
    return jax.nn.dot_product_attention(x, x, x, implementation=kind).astype("float32").sum()

jax.jit(lambda x: x - jax.grad(loss)(x))(jnp.ones((8, 4096, 8, 128), "bfloat16"))
""")
    estimate = tg.estimate_script(path, device="gpu-h100")
    assert estimate.kernels[0].opcode == "custom-call"
    assert (estimate.unknown, estimate.scenario.memory_fraction) == ([], 0.9)
