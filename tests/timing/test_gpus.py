"""Absent GPUs without their compiler."""

import os
import signal
import time

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn

import tpugraphs as tg
from tests.timing.programs import array, dense, gradient_of_matmuls, opcodes
from tpugraphs.compiler import gpu
from tpugraphs.hardware.attention import Attention
from tpugraphs.xla.internals import compilers

PEAKS = {"a100": 312e12, "a100-40": 312e12, "h100": 989e12, "h200": 989e12, "b200": 2250e12}
SQUARES = [array(8192, 8192)] * 2


def attention(*args, **options):
    return jax.nn.dot_product_attention(*args, implementation="cudnn", **options)


def calls(found):
    assert found.unknown == []
    return [kernel for kernel in found.kernels if kernel.opcode == "custom-call"]


@pytest.mark.parametrize("name", PEAKS)
def test_a_large_matmul_runs_somewhat_below_the_peak(name):
    found = tg.estimate(jnp.matmul, *SQUARES, device=f"gpu-{name}")
    assert 1 < found.seconds / (2 * 8192**3 / PEAKS[name]) < 2
    assert (found.route, found.checked) == ("predicted", name != "h200")


def test_the_shipped_model_gives_published_times_as_users_would_ask_for_them(timings):
    def matmul(row):
        return lambda x, w: x @ w.T, array(row.m, row.k), array(row.n, row.k)

    def prefill(row):
        window = (row.window - 1, 0) if row.window else None
        shapes = (row.heads, row.kv_heads, row.kv_heads)
        args = (array(row.batch, row.keys, heads, row.head_dim) for heads in shapes)
        return lambda *xs: attention(*xs, is_causal=True, local_window_size=window), *args

    for table, program in (("matmul", matmul), ("attention_prefill", prefill)):
        rows = pd.read_csv(timings / f"gpu-kernels/{table}.csv.gz").query("device == 'gpu-h100'")
        rows = [*rows.sample(15, random_state=0).itertuples()]
        found = [
            tg.estimate(*program(row), device="gpu-h100").seconds * 1e6 / row.us for row in rows
        ]
        assert np.median(np.abs(np.log(found))) < 0.1


@pytest.mark.parametrize("window", [0, 1, 5, 40])
@pytest.mark.parametrize(("queries", "keys"), [(16, 16), (1, 16), (7, 16)])
def test_attention_counts_the_scores_that_its_mask_leaves(queries, keys, window):
    distances = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
    mask = (distances >= 0) & (distances < (window or keys))
    found = Attention(1, queries, keys, 1, 1, 64, True, window)
    assert (found.scores, found.read_share) == pytest.approx((mask.sum(), mask.any(0).mean()))


def test_cudnn_attention_is_split_as_its_arguments_are_and_jax_is_left_as_it_was():
    mesh, before = tg.simulated_mesh(data=4, model=2), dict(vars(cudnn))
    args = [array(8, 4096, n, 128, mesh=mesh, spec=("data", None, "model")) for n in (32, 8, 8)]
    gradient = jax.grad(
        lambda *xs: attention(*xs, is_causal=True).astype("float32").sum(), (0, 1, 2)
    )
    found = tg.estimate(gradient, *args, device="gpu-h100:8")
    one_matmul = 2 * 16 * 4096 * 4097 * 128
    assert [kernel.flops / one_matmul for kernel in calls(found)] == [5, 2]
    assert (found.network_seconds, vars(cudnn)) == (0, before)


def test_a_sum_over_hosts_is_bound_by_their_network():
    def seconds(**axes):
        mesh = tg.simulated_mesh(**axes)
        x = array(axes["across"], 2**28, mesh=mesh, spec=["across"])
        return tg.estimate(lambda x: x.sum(0), x, device="gpu-h100").network_seconds

    assert 1 < seconds(across=8) / (2 * 2**30 * 7 / 8 / 450e9) < 1.5
    assert 1 < seconds(across=8, within=8) / (2 * 2**30 * 7 / 8 / 50e9) < 2
    assert seconds(across=8) < seconds(across=64) < seconds(across=8, within=8) / 3


def test_a_sum_of_16_bit_rows_that_may_collide_is_unknown():
    def unknown(dtype):
        args = array(32000, 640, dtype=dtype), array(16384, dtype="int32")
        return tg.estimate(lambda x, at: x.at[at].add(x[at]), *args, device="gpu-h100").unknown

    assert (len(unknown("bfloat16")), unknown("float32")) == (1, [])


@pytest.mark.parametrize(
    "dtype", ["float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"]
)
@pytest.mark.parametrize(("exponent_loss", "mantissa_loss"), [(0, 0), (1, 0), (0, 1)])
def test_a_rounding_is_a_kernel_only_if_it_loses_bits(dtype, exponent_loss, mantissa_loss):
    widths = jnp.finfo(dtype)

    def rounded_between_matmuls(x):
        rounded = jax.lax.reduce_precision(
            x @ x, widths.nexp - exponent_loss, widths.nmant - mantissa_loss
        )
        return rounded @ x

    found = tg.estimate(rounded_between_matmuls, array(1024, 1024, dtype=dtype), device="gpu-h100")
    assert ("reduce-precision" in opcodes(found)) == bool(exponent_loss or mantissa_loss)


def test_a_checkpoint_that_saves_everything_adds_no_kernel():
    args = array(2048, 2048), array(2048, 2048)
    plain = tg.estimate(gradient_of_matmuls(checkpointed=False), *args, device="gpu-h100")
    saving = tg.estimate(gradient_of_matmuls(checkpointed=True), *args, device="gpu-h100")
    assert opcodes(saving) == opcodes(plain)


def test_a_transformer_trains_in_fp8_and_decodes():
    model, mesh = tg.Transformer(4, 4096, 32, 8, 128, 14336, 8192), tg.simulated_mesh(data=8)

    def estimated(job="train", **options):
        function, args, _ = model.build(mesh, job, length=4096, **options)
        return tg.estimate(function, *args, device="gpu-h100:8")

    wide, narrow, kept = estimated(), estimated(matmuls="fp8"), estimated(remat="attn_out")
    assert narrow.seconds < 0.9 * wide.seconds
    assert [sum(each.count for each in calls(found)) for found in (wide, kept)] == [12, 8]
    assert calls(estimated("decode")) == []


def test_a_card_that_differs_only_in_its_memory_runs_a_step_of_matmuls_as_fast():
    def chain(x):
        return jax.lax.scan(lambda y, _: (y @ x, None), x, length=200)[0]

    h100, h200 = (tg.estimate(chain, SQUARES[0], device=name) for name in ("gpu-h100", "gpu-h200"))
    assert h200.seconds == pytest.approx(h100.seconds, rel=0.06)


def with_compiler(monkeypatch, stand_in):
    monkeypatch.setattr(gpu, "find_spec", lambda name: name)
    monkeypatch.setattr(compilers, "compiled_for_gpu", stand_in)
    return tg.estimate(dense, *SQUARES, device="gpu-h100")


def test_a_compiler_that_crashes_or_hangs_is_an_error(monkeypatch):
    with pytest.raises(tg.InputError, match=r"XLA could not compile it \(crashed \(Killed"):
        with_compiler(monkeypatch, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    monkeypatch.setattr(gpu, "_TIMEOUT_SECONDS", 1)
    with pytest.raises(tg.InputError, match="did not finish with it in 1 s"):
        with_compiler(monkeypatch, lambda *_: time.sleep(600))


def test_what_the_compiler_refuses_is_predicted_and_it_sees_no_card(monkeypatch):
    def refusing(*_):
        raise ValueError(f"cards [{os.environ['CUDA_VISIBLE_DEVICES']}]")

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with pytest.warns(UserWarning, match=r"cards \[\].*predicted"):
        assert with_compiler(monkeypatch, refusing).route == "predicted"
