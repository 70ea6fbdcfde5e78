"""What one kernel's work is taken to be."""

from dataclasses import dataclass

from tpugraphs.assumptions.entries import by_platform, fact, guess, parameter, rule


@dataclass(frozen=True)
class KernelAssumptions:
    """How the hardware works, and what ops cost on it. Each cost is for one element."""

    # Memory.
    pads_to_tiles: bool = fact(
        by_platform(tpu=True, gpu=False, cpu=False),
        "",
        "Arrays are stored in whole tiles.",
        source="XLA's page on tiled layouts.",
    )
    lanes: int = fact(
        128,
        "elements",
        "A tile's width along an array's most minor axis.",
        source="XLA's page on tiled layouts.",
    )
    sublanes: int = fact(8, "rows", "A tile's full height.", source="XLA's page on tiled layouts.")
    longest_untiled_vector: int = guess(
        512,
        "elements",
        "A shorter vector is padded to whole lanes, and a longer one to whole tiles.",
        source="The layouts in published profiles.",
    )
    memory_fraction: float = fact(
        by_platform(tpu=1.0, gpu=0.75, cpu=1.0),
        "share",
        "JAX takes so much of the memory, unless XLA_PYTHON_CLIENT_MEM_FRACTION is set.",
        source="JAX's page on GPU memory allocation.",
    )
    tight_share: float = guess(
        0.9,
        "share",
        "A peak that takes more of the memory is called tight. A predicted peak is often "
        "several percent off, and an allocator loses some to fragmentation.",
    )
    has_host_link: bool = fact(
        by_platform(tpu=True, gpu=True, cpu=False),
        "",
        "The host's memory lies beyond a link.",
        source="Any accelerator's data sheet.",
    )

    # Elementwise ops.
    simple_cost: tuple[float, float] = guess(
        (1, 0),
        "vector and transcendental operations",
        "An addition, a comparison or the like.",
        source="Our count of the usual expansion.",
    )
    convert_cost: tuple[float, float] = guess(
        (0.5, 0),
        "vector and transcendental operations",
        "A change of type.",
        source="Our count of the usual expansion.",
    )
    rounding_cost: tuple[float, float] = guess(
        (2, 0),
        "vector and transcendental operations",
        "Rounding, clamping or taking a sign.",
        source="Our count of the usual expansion.",
    )
    exponential_cost: tuple[float, float] = guess(
        (1, 1),
        "vector and transcendental operations",
        "An exponential, a logarithm or a hyperbolic tangent.",
        source="Our count of the usual expansion.",
    )
    division_cost: tuple[float, float] = guess(
        (2, 1),
        "vector and transcendental operations",
        "A division or a square root.",
        source="Our count of the usual expansion.",
    )
    logistic_cost: tuple[float, float] = guess(
        (4, 2),
        "vector and transcendental operations",
        "The logistic function, expm1 or log1p.",
        source="Our count of the usual expansion.",
    )
    polynomial_cost: tuple[float, float] = guess(
        (12, 1),
        "vector and transcendental operations",
        "The error function, or a division of whole numbers.",
        source="Our count of the usual expansion.",
    )
    power_cost: tuple[float, float] = guess(
        (12, 2),
        "vector and transcendental operations",
        "A power, a cube root, sinh or cosh.",
        source="Our count of the usual expansion.",
    )
    trigonometric_cost: tuple[float, float] = guess(
        (40, 1),
        "vector and transcendental operations",
        "A trigonometric function or an inverse one.",
        source="Our count of the usual expansion.",
    )
    random_cost: tuple[float, float] = guess(
        (30, 0),
        "vector and transcendental operations",
        "A random number from XLA's own generator.",
        source="Our count of the usual expansion.",
    )
    normalising_cost: tuple[float, float] = guess(
        (4, 0),
        "vector and transcendental operations",
        "Batch normalisation with given statistics.",
        source="Our count of the usual expansion.",
    )
    batch_norm_ops: tuple[float, float] = guess(
        (8, 12),
        "vector operations",
        "Batch normalisation with its sums over the batch, and its gradient.",
        source="Our count of the usual expansion.",
    )
    moving_ops: float = guess(0.5, "vector operations", "Slicing, padding or joining arrays.")
    emulates_float16: bool = fact(
        by_platform(tpu=True, gpu=False, cpu=False),
        "",
        "float16 is converted before and after any work on it.",
        source="Google Cloud's page on bfloat16.",
    )
    emulates_float64: bool = fact(
        by_platform(tpu=True, gpu=False, cpu=False),
        "",
        "float64 is emulated, at a cost that is not known.",
        source="Google Cloud's page on bfloat16.",
    )
    cumulative_tree_ops: float = guess(
        by_platform(tpu=4, gpu=0, cpu=0),
        "vector operations for each level",
        "The compiler makes a tree of a long cumulative sum. 0 is no tree.",
    )

    # Matmuls.
    float32_matmul_types: tuple[str, str, str] = fact(
        by_platform(
            tpu=("bf16", "tf32", "f32"), gpu=("tf32", "tf32", "f32"), cpu=("f32", "f32", "f32")
        ),
        "",
        "The type in which float32 is multiplied, at the default, high and highest precision.",
        source="The documentation of jax.lax.Precision.",
    )
    wide_matmul_passes: tuple[int, int, int] = fact(
        by_platform(tpu=(3, 6, 24), gpu=(1, 1, 1), cpu=(1, 1, 1)),
        "passes",
        "A TPU splits tf32, float32 and float64 into parts of bfloat16. A float64 is taken for "
        "two float32.",
        source="The documentation of jax.lax.DotAlgorithmPreset.",
    )
    tile_loading_share: float = guess(
        0.25,
        "share",
        "Loading a square into the matrix unit takes as long as streaming this share of its rows.",
        source="It was set with the published measurements in view, and no fit moves it.",
    )
    multiplies_thin_matrices_on_vector_unit: bool = rule(
        by_platform(tpu=True, gpu=False, cpu=False),
        "An outer product, a dot of two vectors and a depthwise convolution use no matrix unit.",
        xla_pass="AlgebraicSimplifier's strength reduction of dots",
    )
    held_operand_share: float = guess(
        0.25,
        "share",
        "A matmul reads its operands once if the smaller takes no more of the chip's own memory.",
        source="It was set with the published measurements in view, and no fit moves it.",
    )
    matmul_block: float = parameter(
        1600,
        "elements",
        "Otherwise it goes through them in blocks of this side, and reads each several times.",
        width=by_platform(tpu=0.7, gpu=0, cpu=0),
        labels="kernels",
        source="A square of float32 sums of this side takes 10 MiB of the chip's own memory.",
    )
    backward_attention_slowdown: float = parameter(
        1.15,
        "ratio",
        "cuDNN's backward pass runs so much further below the peak than its forward pass.",
        width=by_platform(tpu=0, gpu=0.15, cpu=0),
        labels="steps",
        source="It adds up the queries' gradient with atomic operations.",
    )
    attention_launches: float = guess(
        3, "kernels", "cuDNN's attention starts so many further kernels."
    )

    # Pallas kernels.
    ops_with_exponential: float = parameter(
        2,
        "vector operations",
        "So many go with each exponential between two matmuls.",
        width=by_platform(tpu=0.7, gpu=0, cpu=0),
        labels="kernels",
        source="Our count of the usual expansion.",
    )
    fetch_seconds: float = guess(
        5e-07,
        "s",
        "From asking main memory for a block to its first byte. The coefficient `fetch` scales it.",
        source="The usual latency of HBM. It was set with a report on small flash tiles in view.",
    )
    shares_grids_among_cores: bool = fact(
        by_platform(tpu=False, gpu=True, cpu=False),
        "",
        "All cores share a kernel's grid, even if its author has not declared it parallel.",
        source="The documentation of Pallas.",
    )
    paged_attention_ops: float = guess(
        4, "vector operations", "Paged attention does so many for each score."
    )

    # Starting a kernel.
    light_launch_share: float = guess(
        0.1,
        "share",
        "A scalar kernel, or the start of a transfer, takes this share of another's launch.",
        source="It was set with the published measurements in view, and no fit moves it.",
    )
    light_kernel_bytes: int = guess(64, "bytes", "A scalar kernel moves less than this.")
