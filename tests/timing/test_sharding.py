import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import tpugraphs as tg
from tests.timing.programs import MIB, array, dense, opcodes


def test_splitting_the_batch_divides_the_work_and_leaves_the_callers_jax_alone():
    devices, settings = jax.devices(), dict(jax.config.values)
    mesh = tg.simulated_mesh(data=16)
    args = array(65536, 4096, mesh=mesh, spec=["data"]), array(4096, 4096, mesh=mesh)
    found = tg.estimate(dense, *args, device="tpu-v5e")
    alone = tg.estimate(dense, array(4096, 4096), array(4096, 4096), device="tpu-v5e")
    assert (found.device, found.peak_bytes) == ("tpu-v5e:4x4", 3 * 32 * MIB)
    assert found.seconds == pytest.approx(alone.seconds)
    assert (jax.devices(), dict(jax.config.values)) == (devices, settings)
    with pytest.raises(tg.InputError, match="has 16 devices, but the slice tpu-v5e:2x4 has 8"):
        tg.estimate(dense, *args, device="tpu-v5e:2x4")


def test_splitting_the_contraction_adds_a_sum_over_the_network(tmp_path):
    mesh = tg.simulated_mesh(model=4)
    args = (
        array(8192, 512, mesh=mesh, spec=[None, "model"]),
        array(512, 8192, mesh=mesh, spec=["model"]),
    )
    found = tg.estimate(jnp.matmul, *args, device="tpu-v5e:2x2")
    assert opcodes(found) == ["all-reduce", "dot"]
    # A ring sends 2 * 3/4 of the 128 MiB, over links of 45 GB/s: at least one, and at most four.
    assert 1 / 4 < found.split["network"] / (1.5 * 128 * MIB / 45e9) < 1.3
    (path := tmp_path / "sharded.mlir").write_text(jax.jit(jnp.matmul).lower(*args).as_text())
    assert tg.estimate(path, device="tpu-v5e:2x2").seconds == pytest.approx(found.seconds)


def test_a_permute_hides_behind_a_matmul_that_does_not_need_it():
    mesh = tg.simulated_mesh(ring=4)

    def network_seconds(is_needed):
        def own(x, w):
            moved = jax.lax.ppermute(x, "ring", [(n, (n + 1) % 4) for n in range(4)])
            return (moved if is_needed else x) @ w, moved

        mapped = jax.shard_map(own, mesh=mesh, in_specs=(P("ring"), P()), out_specs=P("ring"))
        args = array(4096, 8192, mesh=mesh, spec=["ring"]), array(8192, 16384, mesh=mesh)
        return tg.estimate(mapped, *args, device="tpu-v5e:2x2").split["network"]

    assert network_seconds(False) == 0
    assert network_seconds(True) > 16 * MIB / 45e9 / 2


@pytest.mark.parametrize("axes", [{}, {"data": 0}, {"data": 1.5}, {"data": 10**6}])
def test_an_impossible_mesh_is_refused(axes):
    with pytest.raises(tg.InputError, match="mesh"):
        tg.simulated_mesh(**axes)
