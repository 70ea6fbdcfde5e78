"""Declares what is assumed of the work of a single kernel."""

from dataclasses import dataclass

from tpugraphs.assumptions.entries import by_platform, fact, guess, parameter, rule


@dataclass(frozen=True)
class KernelAssumptions:
    """How the hardware stores arrays, and what ordinary ops cost on it."""

    # Memory.
    pads_to_tiles: bool = fact(
        by_platform(tpu=True, gpu=False, cpu=False),
        "",
        "Arrays are padded to whole tiles in memory.",
        source="XLA's page on tiled layouts.",
    )
    lanes: int = fact(
        128,
        "elements",
        "A TPU's tile is this wide along an array's most minor axis.",
        source="XLA's page on tiled layouts.",
    )
    sublanes: int = fact(
        8,
        "rows",
        "A TPU's full tile is this high along an array's second most minor axis.",
        source="XLA's page on tiled layouts.",
    )
    tile_word_bits: int = fact(
        32,
        "bits",
        "A TPU packs the narrow elements of adjacent rows into words of this size.",
        source="XLA's page on tiled layouts.",
    )
    one_word_tile_generation: int = fact(
        4,
        "TPU generation",
        "From this generation on, a tile may be only one word high. Earlier tiles are at least "
        "two words high.",
        source="The tilings in jax/_src/pallas/mosaic/tpu_info.py.",
    )
    longest_untiled_vector: int = guess(
        512,
        "elements",
        "A TPU pads a vector of fewer elements than this to whole lanes, and any other vector to "
        "whole tiles.",
        source="The layouts in published profiles.",
    )
    memory_fraction: float = fact(
        by_platform(tpu=1.0, gpu=0.75, cpu=1.0),
        "share",
        "JAX takes this share of a device's memory, unless XLA_PYTHON_CLIENT_MEM_FRACTION is set.",
        source="JAX's page on GPU memory allocation.",
    )
    tight_share: float = guess(
        0.9,
        "share",
        "A peak that takes more than this share of the memory is called tight. A predicted peak "
        "is often several percent off, and an allocator loses some memory to fragmentation.",
    )
    has_host_link: bool = fact(
        by_platform(tpu=True, gpu=True, cpu=False),
        "",
        "The device reaches its host's memory over a link, so transfers take time.",
        source="Any accelerator's data sheet.",
    )

    # Elementwise ops.
    simple_cost: tuple[float, float] = guess(
        (1, 0),
        "vector and transcendental operations",
        "An addition, a comparison or a similar op costs this for each element.",
        source="Our count of the usual expansion.",
    )
    convert_cost: tuple[float, float] = guess(
        (0.5, 0),
        "vector and transcendental operations",
        "A change of type costs this for each element.",
        source="Our count of the usual expansion.",
    )
    rounding_cost: tuple[float, float] = guess(
        (2, 0),
        "vector and transcendental operations",
        "Rounding, clamping or taking a sign costs this for each element.",
        source="Our count of the usual expansion.",
    )
    exponential_cost: tuple[float, float] = guess(
        (1, 1),
        "vector and transcendental operations",
        "An exponential, a logarithm or a hyperbolic tangent costs this for each element.",
        source="Our count of the usual expansion.",
    )
    division_cost: tuple[float, float] = guess(
        (2, 1),
        "vector and transcendental operations",
        "A division or a square root costs this for each element.",
        source="Our count of the usual expansion.",
    )
    logistic_cost: tuple[float, float] = guess(
        (4, 2),
        "vector and transcendental operations",
        "The logistic function, expm1 or log1p costs this for each element.",
        source="Our count of the usual expansion.",
    )
    polynomial_cost: tuple[float, float] = guess(
        (12, 1),
        "vector and transcendental operations",
        "The error function or a division of whole numbers costs this for each element.",
        source="Our count of the usual expansion.",
    )
    power_cost: tuple[float, float] = guess(
        (12, 2),
        "vector and transcendental operations",
        "A power, a cube root, sinh or cosh costs this for each element.",
        source="Our count of the usual expansion.",
    )
    trigonometric_cost: tuple[float, float] = guess(
        (40, 1),
        "vector and transcendental operations",
        "A trigonometric function or its inverse costs this for each element.",
        source="Our count of the usual expansion.",
    )
    random_cost: tuple[float, float] = guess(
        by_platform(tpu=(2, 0), gpu=(30, 0), cpu=(30, 0)),
        "vector and transcendental operations",
        "Each random number from XLA's own generator costs this.",
        source="Our count of the usual expansion. A TPU has a generator in hardware.",
    )
    normalising_cost: tuple[float, float] = guess(
        (4, 0),
        "vector and transcendental operations",
        "Batch normalisation with known statistics costs this for each element.",
        source="Our count of the usual expansion.",
    )
    batch_norm_ops: tuple[float, float] = guess(
        (8, 12),
        "vector operations",
        "Batch normalisation with its sums over the batch costs the first number for each "
        "element, and its gradient costs the second.",
        source="Our count of the usual expansion.",
    )
    moving_ops: float = guess(
        0.5, "vector operations", "Slicing, padding or joining arrays costs this for each element."
    )
    complex_op_factor: float = guess(
        4,
        "ratio",
        "An elementwise op on complex numbers costs this many times one on real numbers.",
        source="The product of two complex numbers takes four real products.",
    )
    double_width_op_factor: float = guess(
        2, "ratio", "An elementwise op on 64-bit elements costs this many times one on 32 bits."
    )
    f64_ops_follow_peak_rate: bool = fact(
        by_platform(tpu=False, gpu=True, cpu=False),
        "",
        "An elementwise op on f64 is slower than on f32 by at least the ratio of the device's peak "
        "rates, since some cards have hardly any units for f64.",
        source="NVIDIA's data sheets.",
    )
    emulates_float16: bool = fact(
        by_platform(tpu=True, gpu=False, cpu=False),
        "",
        "The device has no float16, and converts such arrays before and after any work on them.",
        source="Google Cloud's page on bfloat16.",
    )
    emulates_float64: bool = fact(
        by_platform(tpu=True, gpu=False, cpu=False),
        "",
        "The device emulates float64, at a cost that is not known.",
        source="Google Cloud's page on bfloat16.",
    )
    cumulative_tree_ops: float = guess(
        by_platform(tpu=4, gpu=4, cpu=0),
        "vector operations for each level",
        "The compiler turns a long cumulative sum into a tree, each level of which costs this for "
        "each element. With 0, it builds no tree.",
        source="XLA's ReduceWindowRewriter. The cost is our judgement.",
    )

    # Reductions and loops.
    lane_reduction_ops: float = guess(
        128,
        "vector operations",
        "Reducing the most minor axis takes this many more for each result, to combine lanes.",
        source="That is one for each lane. The coefficient `reduction` scales it.",
    )
    longest_plain_window: int = guess(
        128,
        "elements",
        "A reduction over a longer window that keeps its array's shape is a cumulative sum.",
    )
    inner_loop_ops: tuple[float, float] = guess(
        (1, 1),
        "operations for each op and for each element",
        "Each round of a loop that a CPU's compiler has put inside a kernel takes this many.",
    )

    # Matmuls.
    unchecked_matmuls: tuple[str, ...] = fact(
        by_platform(tpu=("ragged-dot", "scaled-dot"), gpu=("scaled-dot",), cpu=()),
        "",
        "No measurement has checked the cost of these opcodes, so their interval is wide.",
        source="The model card lists what the shipped model has learned from.",
    )
    float32_matmul_types: tuple[str, str, str] = fact(
        by_platform(
            tpu=("bf16", "tf32", "f32"), gpu=("tf32", "tf32", "f32"), cpu=("f32", "f32", "f32")
        ),
        "",
        "float32 matrices are multiplied in these types, at the default, high and highest "
        "precision.",
        source="The documentation of jax.lax.Precision.",
    )
    wide_matmul_passes: tuple[int, int, int] = fact(
        by_platform(tpu=(3, 6, 24), gpu=(1, 1, 1), cpu=(1, 1, 1)),
        "passes",
        "Matmuls in tf32, float32 and float64 take this many passes of the matrix unit. A TPU "
        "splits each type into parts of bfloat16, and a float64 is counted as two float32.",
        source="The documentation of jax.lax.DotAlgorithmPreset.",
    )
    tile_loading_share: float = parameter(
        0.25,
        "share",
        "Loading a square of one operand into the matrix unit takes as long as streaming this "
        "share of the square's rows through it.",
        width=by_platform(tpu=0.7, gpu=0, cpu=0),
        labels="kernels",
        source="The centre is our judgement, with the published measurements in view.",
    )
    least_filter_fill: float = guess(
        0.5,
        "share",
        "A convolution holds its filter in the matrix unit if its output features fill at least "
        "this share of the unit's width, or if the filter is deeper than the unit.",
    )
    multiplies_thin_matrices_on_vector_unit: bool = rule(
        by_platform(tpu=True, gpu=False, cpu=False),
        "An outer product and a dot of two vectors run on the vector unit, and not on the matrix "
        "unit.",
        xla_pass="AlgebraicSimplifier's strength reduction of dots",
    )
    stacks_filter_taps: bool = rule(
        by_platform(tpu=True, gpu=True, cpu=False),
        "The gradient of a convolution's filter is one product, whose rows are all taps of all "
        "input features.",
        xla_pass="The convolution emitters, and cuDNN's implicit GEMM",
    )
    has_depthwise_kernels: bool = rule(
        by_platform(tpu=True, gpu=True, cpu=False),
        "A depthwise convolution and its gradients run on the vector unit, padding included.",
        xla_pass="The convolution emitters, and cuDNN's depthwise kernels",
    )
    depthwise_ops: float = parameter(
        by_platform(tpu=2, gpu=8, cpu=2),
        "vector operations",
        "A depthwise convolution on the vector unit takes this many operations for each FLOP.",
        width=by_platform(tpu=1, gpu=4, cpu=0),
        labels="steps",
        source="The centres were set with the published steps of EfficientNets in view.",
    )
    held_operand_share: float = parameter(
        0.25,
        "share",
        "A matmul reads its operands only once if the smaller one takes at most this share of the "
        "on-chip memory.",
        width=by_platform(tpu=0.5, gpu=0, cpu=0),
        labels="kernels",
        source="The centre is our judgement, with the published measurements in view.",
    )
    matmul_block: float = parameter(
        1600,
        "elements",
        "A matmul whose operands are too large for the chip computes its result in square blocks "
        "of this side, and so reads each operand several times.",
        width=by_platform(tpu=0.7, gpu=0, cpu=0),
        labels="kernels",
        source="A square of float32 sums of this side takes 10 MiB of the chip's own memory.",
    )

    # cuDNN's attention.
    forward_attention_matmuls: int = fact(
        2,
        "matmuls",
        "Fused attention does this many matmuls: one for the scores, and one with the values.",
        source="The paper on FlashAttention-2.",
    )
    backward_attention_matmuls: int = fact(
        5,
        "matmuls",
        "The backward pass of fused attention does this many matmuls: one that computes the "
        "scores again, and four for the gradients.",
        source="The paper on FlashAttention-2.",
    )
    backward_attention_slowdown: float = parameter(
        1.15,
        "ratio",
        "A FLOP takes this many times as long in the backward pass of cuDNN's attention as in its "
        "forward pass.",
        width=by_platform(tpu=0, gpu=0.15, cpu=0),
        labels="steps",
        source="The backward pass adds up the queries' gradient with atomic operations.",
    )
    attention_launches: float = guess(
        3, "kernels", "A call of cuDNN's attention launches this many kernels besides its main one."
    )

    # Pallas kernels.
    ops_with_exponential: float = parameter(
        2,
        "vector operations",
        "Between two matmuls of a Pallas kernel, each exponential comes with this many simple "
        "operations.",
        width=by_platform(tpu=0.7, gpu=0, cpu=0),
        labels="kernels",
        source="Our count of the usual expansion.",
    )
    fetch_seconds: float = guess(
        5e-07,
        "s",
        "A Pallas kernel waits this long from asking main memory for a block until its first byte "
        "arrives. The coefficient `fetch` scales this time.",
        source="The usual latency of HBM. It only centres the prior of the coefficient `fetch`.",
    )
    shares_grids_among_cores: bool = fact(
        by_platform(tpu=False, gpu=True, cpu=False),
        "",
        "All cores share a Pallas kernel's grid, even if its author has not declared it parallel.",
        source="The documentation of Pallas.",
    )
    paged_attention_ops: float = guess(
        4,
        "vector operations",
        "Paged attention does this many operations for each attention score.",
    )

    # Starting a kernel.
    light_launch_share: float = parameter(
        0.1,
        "share",
        "Launching a scalar kernel, or starting a transfer, takes this share of the time of an "
        "ordinary launch.",
        width=by_platform(tpu=1.0, gpu=0, cpu=0),
        labels="kernels",
        source="The centre is our judgement, with the published measurements in view.",
    )
    light_kernel_bytes: int = guess(
        64,
        "bytes",
        "A kernel with scalar results has the short launch only if it moves fewer bytes than this.",
    )
