"""Compiles for a GPU that is absent with XLA's own compiler, which needs only its description."""

import os
from contextlib import closing
from importlib.util import find_spec

from tpugraphs.assumptions.cards import USUAL_CARD
from tpugraphs.base.children import Child, ChildError
from tpugraphs.base.errors import warn
from tpugraphs.compiler.backend import Route, Source, blaming_xla
from tpugraphs.compiler.predicted import PredictedBackend
from tpugraphs.hardware.devices import Device
from tpugraphs.hardware.slices import Slice
from tpugraphs.xla import messages, protos
from tpugraphs.xla.computations import instructions_of
from tpugraphs.xla.internals import compilers
from tpugraphs.xla.shapes import leaves

_TIMEOUT_SECONDS = 600  # A GPU's compiler that takes longer is taken to hang.
_QUANTISED_BITS = 8  # A matrix whose elements are no wider is taken to be quantised.
_ATTENTION_TARGET = b"__cudnn$fmha"  # The targets of cuDNN's attention calls begin with this.
_IDLE_TARGET = b"AllocateBuffer"  # A custom call with this target does nothing.
_TARGET_MARK = b"/tpugraphs_target="  # In an op's name, this precedes its hidden target.
# The child process must leave alone any cards that this machine has.
_ENVIRONMENT_WITHOUT_CARDS = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}


def has_gpu_compiler() -> bool:
    """Says whether JAX's CUDA plugin is installed, and `TPUGRAPHS_GPU_COMPILER` allows its use."""
    is_wanted = os.environ.get("TPUGRAPHS_GPU_COMPILER") != "0"
    return is_wanted and find_spec("jax_cuda13_plugin") is not None


class GpuBackend:
    """The back end for a GPU that this machine lacks, if JAX's CUDA plugin is installed."""

    route: Route = "compiled"

    def compile(self, module: protos.HloModuleProto, devices: int, cluster: Slice) -> Source:
        """Compiles the module in a child process.

        If XLA refuses the program, the user is warned and its kernels are left to our passes. If
        XLA crashes or hangs, that is an error.
        """
        device = cluster.device
        serialised = _with_attention_hidden(module)
        flags = {
            "xla_gpu_enable_latency_hiding_scheduler": True,  # Tuned recipes turn it on.
            # Nothing can be autotuned without a card, so cuBLAS takes every matmul, unless there
            # are quantised matrices. Only a Triton matmul reads those without widening them first.
            "xla_gpu_enable_triton_gemm": _widens_quantised_matrices(module),
        }
        arguments = (serialised, _target_config(device), devices, device.per_host, flags)
        with (
            closing(Child(_ENVIRONMENT_WITHOUT_CARDS)) as child,
            blaming_xla("compile", _TIMEOUT_SECONDS),
        ):
            try:
                reply = child.call(compilers.compiled_for_gpu, *arguments, seconds=_TIMEOUT_SECONDS)
            except ChildError as error:
                if not child.is_alive:
                    raise
                warn(
                    f"XLA cannot compile it for {device.name} ({error}). Its kernels are predicted."
                )
                return PredictedBackend().compile(module, devices, cluster)
        peak_bytes, _, compiled = reply.partition(b" ")
        return Source(_with_attention_restored(compiled), "gpu", devices, int(peak_bytes))


def _widens_quantised_matrices(module: protos.HloModuleProto) -> bool:
    """Says whether the module converts any quantised array of two or more axes to another type."""
    for computation in module.computations:
        shapes = {op.id: op.shape for op in computation.instructions}
        for op in computation.instructions:
            if op.opcode == b"convert" and len(op.shape.dimensions) > 1:
                (operand,) = leaves(shapes[op.operand_ids[0]])
                if operand.bits <= _QUANTISED_BITS and operand.dtype != "pred":
                    return True
    return False


def _with_attention_hidden(module: protos.HloModuleProto) -> bytes:
    """Returns a serialised copy of the module in which XLA cannot recognise cuDNN's attention.

    Newer XLA has cuDNN plan its attention while compiling, which fails without a card. So each
    such call passes for one that does nothing, with the same operands and layouts. Its true target
    is kept at the end of its name.
    """
    hidden = messages.new(protos.HloModuleProto)
    hidden.CopyFrom(module)
    for op in instructions_of(hidden):
        if op.custom_call_target.startswith(_ATTENTION_TARGET):
            op.metadata.op_name += _TARGET_MARK + op.custom_call_target
            op.custom_call_target = _IDLE_TARGET
    return hidden.SerializeToString()


def _with_attention_restored(compiled: bytes) -> protos.HloModuleProto:
    """Parses a compiled module, and undoes `_with_attention_hidden` in it."""
    module = messages.parse_trusted(protos.HloModuleProto, compiled)
    for op in instructions_of(module):
        op_name, mark, true_target = op.metadata.op_name.partition(_TARGET_MARK)
        if mark:
            op.metadata.op_name = op_name
            if op.custom_call_target == _IDLE_TARGET:  # Ops made around the call share its name.
                op.custom_call_target = true_target
    return module


def _target_config(device: Device) -> str:
    """Returns XLA's description of a GPU, as the text of a `GpuTargetConfigProto`.

    What a core (a streaming multiprocessor) holds follows from the card's compute capability.
    """
    major, minor = _capability(device.compute_capability)
    reached = [
        row for row in USUAL_CARD.cores_by_capability if _capability(row[0]) <= (major, minor)
    ]
    _, shared_memory_kib, threads_per_core, fpus_per_core = reached[-1]

    # The other numbers are limits of CUDA itself, which are the same on every card.
    device_info = {
        "threads_per_block_limit": 1024,
        "threads_per_warp": 32,
        "threads_per_core_limit": threads_per_core,
        "shared_memory_per_block": 48 * 1024,
        "shared_memory_per_block_optin": (shared_memory_kib - 1) * 1024,  # CUDA reserves 1 KiB.
        "shared_memory_per_core": shared_memory_kib * 1024,
        "registers_per_core_limit": 2**16,
        "registers_per_block_limit": 2**16,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "core_count": device.cores,
        "fpus_per_core": fpus_per_core,
        "clock_rate_ghz": round(device.vector_ops / device.cores / fpus_per_core / 1e9, 3),
        "memory_bandwidth": int(device.memory_bandwidth),
        "l2_cache_size": int(device.on_chip_mib * 2**20),
        "device_memory_size": device.total_memory_bytes,
    }
    device_fields = " ".join(f"{name}: {value}" for name, value in device_info.items())
    extension = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    return f"""
        gpu_device_info {{
            {device_fields}
            cuda_compute_capability {{ major: {major} minor: {minor} {extension} }}
        }}
        platform_name: "CUDA"
        dnn_version_info {{ major: 9 minor: 10 }}
        runtime_version {{ major: 13 }}
    """


def _capability(text: str) -> tuple[int, int]:
    major, minor = text.split(".")
    return int(major), int(minor)
