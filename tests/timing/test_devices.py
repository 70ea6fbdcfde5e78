"""Names, memory and slices, against what their makers publish."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.pallas import tpu as pallas_tpu
from jax.sharding import PartitionSpec as P

import tpugraphs as tg
from tests.timing.programs import MIB, array, dense
from tpugraphs.hardware import machine
from tpugraphs.hardware.devices import device_of_kind, guessable_devices, known_devices
from tpugraphs.hardware.slices import slice_named
from tpugraphs.programs.meshes import within

GIB = 2**30


@pytest.mark.parametrize(
    ("device", "offered"),
    [("v3", 15.48), ("v4", 30.75), ("v5e", 15.75), ("v5p", 95.74), ("v6e", 31.25), ("7x", 94.75)],
)
def test_a_program_fits_in_what_a_chip_offers_and_not_in_its_nameplate(device, offered):
    def fits(gibibytes):
        x = array(int(gibibytes * 8192), 32768, dtype="float32")
        return tg.estimate(jax.jit(jnp.negative, donate_argnums=0), x, device=device).fits

    assert (fits(offered - 0.01), fits(offered + 0.01)) == (True, False)


@pytest.mark.parametrize(
    ("kind", "name", "gibibytes"),
    [
        ("NVIDIA A100-SXM4-40GB", "gpu-a100-40", 40),
        ("NVIDIA A100-PCIE-40GB", "gpu-a100-pcie-40", 40),
        ("NVIDIA A100 80GB PCIe", "gpu-a100-pcie", 80),
        ("NVIDIA H100 PCIe", "gpu-h100-pcie", 81559 / 1024),
        ("NVIDIA H100 NVL", "gpu-h100-nvl", 95830 / 1024),
        ("NVIDIA GB200", "gpu-gb200", 189471 / 1024),
        ("NVIDIA L4", "gpu-l4", 23034 / 1024),
        ("NVIDIA A10G", "gpu-a10g", 23028 / 1024),
        ("NVIDIA A100-SXM4-80GB", "gpu-a100", 80),
        ("NVIDIA H100 80GB HBM3", "gpu-h100", 81559 / 1024),
        ("NVIDIA H200", "gpu-h200", 140.4),
        ("NVIDIA L40S", "gpu-l40s", 46068 / 1024),
    ],
)
def test_a_gpu_is_known_by_its_whole_name(kind, name, gibibytes):
    device = device_of_kind(kind)
    assert device.name == name
    assert device.total_memory_bytes / GIB == pytest.approx(gibibytes, abs=0.01)
    assert device.memory_bytes / GIB == pytest.approx(0.75 * gibibytes, abs=0.01)


@pytest.mark.parametrize("kind", ["NVIDIA RTX A1000", "NVIDIA GH200 480GB", "NVIDIA H200 NVL"])
def test_another_gpu_borrows_no_name_and_tells_its_own_memory(kind, monkeypatch):
    stats = {"bytes_limit": 7 * GIB}
    card = SimpleNamespace(device_kind=kind, platform="gpu", memory_stats=lambda: stats)
    monkeypatch.setattr(jax, "local_devices", lambda: [card])
    for given in (None, "gpu", card):
        found = machine.named_or_local(given).device
        assert (found.name, found.memory_bytes) == ("gpu", 7 * GIB)


@pytest.mark.filterwarnings("ignore:The model knows no measurements")
def test_a_jax_device_names_a_device():
    x = array(64, 64, dtype="float32")
    assert (
        tg.estimate(dense, x, x, device=jax.devices()[0]).device == tg.estimate(dense, x, x).device
    )
    tpu = SimpleNamespace(device_kind="TPU v5 lite", platform="tpu")
    assert tg.estimate(dense, x, x, device=tpu).device == "tpu-v5e"
    with pytest.raises(tg.InputError, match="device is a list"):
        tg.estimate(dense, x, x, device=jax.devices())


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("v3-32", "tpu-v3:4x4"),
        ("v4-8", "tpu-v4:2x2x1"),
        ("v4-4096", "tpu-v4:8x16x16"),
        ("v5e-256", "tpu-v5e:16x16"),
        ("v5litepod-128", "tpu-v5e:8x16"),
        ("v5p-128", "tpu-v5p:4x4x4"),
        ("v5p-384", "tpu-v5p:4x4x12"),
        ("v5p-1920", "tpu-v5p:4x12x20"),
        ("v5p-9216", "tpu-v5p:12x16x24"),
        ("v5p-17920", "tpu-v5p:16x20x28"),
        ("v6e-8", "tpu-v6e:2x4"),
        ("v6e-4x2", "tpu-v6e:2x4"),
        ("tpu7x", "tpu-7x"),
        ("tpu7x-128", "tpu-7x:4x4x4"),
        ("tpu7x-18432", "tpu-7x:16x24x24"),
        ("tpu-v5p:4x4x16", "tpu-v5p:4x4x16"),
        ("gpu-a100-40:8", "gpu-a100-40:8"),
    ],
)
def test_google_clouds_names_give_the_slices_that_it_sells(name, expected):
    assert str(slice_named(name)) == expected
    assert slice_named(expected) == slice_named(name)


@pytest.mark.parametrize("name", known_devices())
def test_every_name_of_a_device_gives_that_device_with_its_count(name):
    device = known_devices()[name]
    for kind in (name, *device.kinds):
        assert slice_named(kind).device is device
        for count in (1, 4):
            named = slice_named(f"{kind}:{count}")
            assert (named.device, named.size) == (device, count)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("NVIDIA H100 80GB HBM3:8", "gpu-h100:8"),
        ("h100:8", "gpu-h100:8"),
        (" H100 : 8 ", "gpu-h100:8"),
        ("H100-80GB", "gpu-h100"),
        ("nvidia-h100-80gb:16", "gpu-h100:16"),
        ("NVIDIA_H100_SXM5", "gpu-h100"),
        ("H100-80GB-PCIe:2", "gpu-h100-pcie:2"),
        ("a100-80gb", "gpu-a100"),
        ("A100 40 GB:4", "gpu-a100-40:4"),
        ("A100-SXM4-40GB", "gpu-a100-40"),
        ("NVIDIA A100-PCIE-80GB", "gpu-a100-pcie"),
        ("nvidia-tesla-a100", "gpu-a100-40"),
        ("GB200 NVL72:72", "gpu-gb200:72"),
        ("TPU v5 lite:2x4", "tpu-v5e:2x4"),
        ("TPU v5 lite:2\N{MULTIPLICATION SIGN}4", "tpu-v5e:2x4"),
        ("TPU v5 lite:8", "tpu-v5e:2x4"),
        ("TPUv5e-8", "tpu-v5e:2x4"),
        ("tpu-v5-lite-podslice:4X4", "tpu-v5e:4x4"),
        ("TPU v5:2x2x1", "tpu-v5p:2x2x1"),
        ("TPU v4:8", "tpu-v4:2x2x2"),
        ("TPU v4 lite", "tpu-v4i"),
        ("TPU7:8", "tpu-7x:2x2x1"),
        ("v2-8", "tpu-v2:2x2"),
        ("tpu8t:9600", "tpu-8t:20x20x24"),
        ("NVIDIA RTX A1000:4", "gpu:4"),
        ("NVIDIA GeForce RTX 4090:2", "gpu:2"),
        ("Tesla V100-SXM2-16GB:8", "gpu:8"),
        ("AMD Instinct MI300X:8", "gpu:8"),
        ("NVIDIA A10:2", "gpu:2"),
        ("NVIDIA L40:2", "gpu:2"),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", "gpu"),
    ],
)
def test_a_device_is_known_as_people_spell_it(name, expected):
    assert str(slice_named(name)) == expected


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("tpu-v6e:32x32", "largest is 16x16"),
        ("v6e-512", "largest is 16x16"),
        ("tpu-v5p:4x6x8", "nearest is 4x4x12"),
        ("tpu-v5e:3x5", r"nearest is 2x4 \(8 chips\) or 4x4"),
        ("v5p-7", "no slice"),
        ("gpu-h100-8", "no such device. Put a count after a colon"),
        ("NVIDIA H100 80GB HBM3-8", "after a colon"),
        ("NVIDIA H100 80GB HBM3 x 8", "after a colon"),
        ("NVIDIA H100x8", "after a colon"),
        ("NVIDIA RTX A1000 x4", "after a colon"),
        ("NVIDIA RTX A1000-4", "after a colon"),
        ("8xH100", "after a colon"),
        ("NVIDIA H100 80GB HBM3:", "no slice of gpu-h100"),
        ("NVIDIA RTX A1000:2x4", "no slice of gpu,"),
        ("NVIDIA RTX A1000:4:2", "no slice of gpu,"),
        ("h100-40gb", "no such device"),
        ("a10", "no such device"),
        ("tpu-h100", "no such device"),
        ("tpu-v5", "no such device"),
        ("tpu-v5-8", "no such device"),
        ("", "no such device"),
        ("TPU v5 lite:6", "nearest is 2x2"),
    ],
)
def test_a_slice_that_does_not_exist_is_refused(name, message):
    with pytest.raises(tg.InputError, match=message):
        slice_named(name)


@pytest.mark.parametrize("chip", pallas_tpu.ChipVersion, ids=str)
def test_every_tpu_that_jax_knows_has_about_the_figures_that_jax_gives(chip):
    device = slice_named(f"tpu-{chip.value}").device
    core = pallas_tpu.get_tpu_info_for_chip(chip, device.cores)
    assert device.cores * device.devices_per_chip == chip.num_physical_tensor_cores_per_chip
    assert device.matrix_size == core.mxu_column_size
    # For the v3 and the v5p, Google Cloud's pages differ from JAX by an eighth.
    assert device.matrix_flops == pytest.approx(device.cores * core.bf16_ops_per_second, rel=0.13)
    bandwidth = device.cores * core.mem_bw_bytes_per_second
    assert device.memory_bandwidth == pytest.approx(bandwidth, rel=0.13)
    assert device.memory_bytes == pytest.approx(device.cores * core.hbm_capacity_bytes, rel=0.05)


@pytest.mark.parametrize("name", [name for name in known_devices() if "-" in name])
def test_a_large_matmul_runs_near_the_peak_on_every_device(name):
    estimate = tg.estimate(jnp.matmul, array(8192, 8192), array(8192, 8192), device=name)
    seconds_at_peak = 2 * 8192**3 / known_devices()[name].matrix_flops
    assert 0.95 < estimate.seconds / seconds_at_peak < 2


def test_a_profile_without_a_name_is_not_taken_for_a_relative_of_the_usual_devices():
    tpus = [device.name.removeprefix("tpu-") for device in guessable_devices("tpu")]
    gpus = [device.name.removeprefix("gpu-") for device in guessable_devices("gpu")]
    assert tpus == ["v3", "v4", "v5e", "v5p", "v6e", "7x"]
    assert gpus == ["a100", "a100-40", "h100", "h200", "b200", "l40s", "gpu"]


def summed(device, axis, **axes):
    """An all-reduce of 256 MiB over one axis."""
    mesh = tg.simulated_mesh(**axes)
    own = jax.shard_map(lambda x: jax.lax.psum(x, axis), mesh=mesh, in_specs=P(axis), out_specs=P())
    return tg.estimate(own, array(8192 * axes[axis], 16384, mesh=mesh, spec=[axis]), device=device)


@pytest.mark.parametrize(
    ("name", "count", "bytes_a_second"),
    [
        ("NVIDIA A100-SXM4-80GB", 8, 300e9),
        ("NVIDIA A100 80GB PCIe", 8, 32e9),
        ("NVIDIA A100-PCIE-40GB", 8, 32e9),
        ("NVIDIA H100 PCIe", 8, 64e9),
        ("NVIDIA GB200", 16, 900e9),
        ("TPU v2", 8, 62e9),
        ("TPU v4 lite", 4, 50e9),
        ("TPU8i", 8, 180e9),
    ],
)
def test_a_sum_is_bound_by_the_links_that_a_device_has(name, count, bytes_a_second):
    seconds = summed(f"{name}:{count}", "x", x=count).network_seconds
    seconds_at_peak = 2 * 256 * MIB * (count - 1) / count / bytes_a_second
    assert 1 < seconds / seconds_at_peak < 2


@pytest.mark.parametrize(
    ("name", "joined"),
    [("gb200:72", 72), ("gb200:128", 64), ("gb200:144", 72), ("h100:12", 6), ("h100:64", 8)],
)
def test_cards_are_spread_evenly_over_their_hosts(name, joined):
    assert slice_named(name).linked_devices == joined


def test_a_mesh_gets_a_slice_that_exists():
    assert summed("tpu-v5p", "x", x=192).device == "tpu-v5p:4x4x12"
    with pytest.warns(UserWarning, match="No slice has 24 devices"):
        assert summed("tpu-v6e", "x", x=24).device == "tpu-v6e:4x8"
    with pytest.raises(tg.InputError, match="largest slice, tpu-v6e:16x16, has 256"):
        summed("tpu-v6e", "x", x=512)


@pytest.mark.parametrize(("device", "count"), [("v5p-8192", 4096), ("tpu7x-18432", 18432)])
def test_the_largest_slices_are_estimated(device, count):
    mesh = tg.simulated_mesh(data=count // 4, model=4)
    with within(mesh):
        scale = jnp.ones(1024) + 1
        x = array(8 * count, 1024, mesh=mesh, spec=["data", "model"])
        found = tg.estimate(lambda x, scale: x.sum(0) * scale, x, scale, device=device)
    assert "all-reduce" in {kernel.opcode for kernel in found.kernels}
    assert found.peak_bytes < MIB


def test_each_axis_of_a_mesh_gets_whole_rings_of_the_torus_as_in_jax():
    def seconds(device, axis, **axes):
        members = axes[axis]
        return summed(device, axis, **axes).split["network"] * members / (members - 1)

    # JAX puts 8 on the long axis of 4x4x8, and 16 on the other two: just as 4 and 16 on 4x4x4.
    for axis in ("data", "model"):
        expected = seconds("tpu-v5p:4x4x4", axis, data=16, model=4)
        assert seconds("tpu-v5p:4x4x8", axis, data=16, model=8) == pytest.approx(expected, rel=0.02)
    # Either order of the axes, since neither is split.
    assert seconds("tpu-v6e:8x16", "a", a=8, b=16) == seconds("tpu-v6e:8x16", "a", b=16, a=8)


def test_pairs_across_a_ring_of_eight_share_its_links():
    """As in XProf's published profile of a v6e, where such an all-reduce takes twice as long."""
    across, beside = (summed("v6e-8", "x", **axes) for axes in ({"x": 2, "y": 4}, {"y": 4, "x": 2}))
    assert across.split["network"] / beside.split["network"] == pytest.approx(2, rel=0.02)


def test_a_permute_waits_for_the_link_that_most_pairs_share():
    def seconds(shift):
        mesh, pairs = tg.simulated_mesh(x=16, y=16), [(n, (n + shift) % 16) for n in range(16)]
        own = jax.shard_map(
            lambda x: jax.lax.ppermute(x, "x", pairs), mesh=mesh, in_specs=P("x"), out_specs=P("x")
        )
        return tg.estimate(
            own, array(2**17, 16384, mesh=mesh, spec=["x"]), device="v6e-256"
        ).seconds

    assert [seconds(shift) / seconds(1) for shift in (-1, 4)] == pytest.approx([1, 4], rel=0.02)
