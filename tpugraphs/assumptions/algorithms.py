"""What the kernels are taken to cost whose work depends on an algorithm."""

from dataclasses import dataclass

from tpugraphs.assumptions.entries import by_platform, fact, guess, parameter


@dataclass(frozen=True)
class AlgorithmAssumptions:
    """Gathers, scatters, sorts, Fourier transforms and factorisations."""

    # Gathers and scatters.
    moves_rows_singly: bool = fact(
        by_platform(tpu=True, gpu=False, cpu=False),
        "",
        "Each row of a gather or a scatter is a transfer of its own.",
        source="The kernels of published profiles.",
    )
    row_seconds: float = guess(
        by_platform(tpu=1e-08, gpu=1e-11, cpu=1e-09),
        "s",
        "The cost of one row. The coefficient `index` scales it.",
        source="It was set with the published measurements in view, and no fit moves it.",
    )
    row_strip: float = parameter(
        4096,
        "elements",
        "A row lies across many tiles. So many elements take as long as a further row.",
        width=by_platform(tpu=1.0, gpu=0, cpu=0),
        labels="kernels",
        source="Four tiles' worth.",
    )
    on_chip_gather_speedup: float = parameter(
        6,
        "ratio",
        "Rows come so much faster from a table that has been brought to the chip.",
        width=by_platform(tpu=1.0, gpu=0, cpu=0),
        labels="kernels",
        source="The published gathers of rows.",
    )
    block_scatter_kernels: float = guess(
        4,
        "kernels",
        "A scatter of blocks becomes a loop, each round of which runs so many.",
        source="Our count of what XLA's ScatterExpander makes.",
    )
    adds_atomically: bool = fact(
        by_platform(tpu=False, gpu=True, cpu=False),
        "",
        "A scatter adds with atomic operations, which wait for each other where they collide.",
        source="XLA's code.",
    )
    sector_bytes: int = fact(
        32,
        "bytes",
        "A GPU's cache applies the atomic updates of one such sector in turn.",
        source="NVIDIA's CUDA programming guide.",
    )
    atomic_seconds: float = guess(
        1.2e-09,
        "s",
        "One such update takes two clocks of the cache.",
        source="It was set with one report in view: openxla/xla, issue 26371.",
    )
    compare_and_swap_slowdown: float = guess(
        19,
        "ratio",
        "Elements of under 32 bits are added by compare-and-swap, which starts over after a "
        "collision.",
        source="It was set with one report in view: openxla/xla, issue 26371.",
    )
    crowded_updates: float = guess(
        100,
        "updates for each element",
        "With so many, the number of collisions no longer depends on the indices.",
    )

    # Sorts.
    bitonic_tile: int = guess(
        2048,
        "elements",
        "A bitonic sort keeps at least so many of a row on the chip. A TPU keeps as many as "
        "`on_chip_array_share` allows.",
    )
    radix_bits: int = fact(
        8,
        "bits",
        "CUB's radix sort takes so many bits of the key in each pass.",
        source="CUB's documentation.",
    )
    radix_slowdown: float = guess(
        1.2,
        "ratio",
        "Its scattered writes reach less of the bandwidth than a plain copy does.",
        source="It was set with one report in view: jax-ml/jax, issue 34912.",
    )
    widest_radix_key: int = fact(
        32,
        "bits",
        "It sorts no wider keys if values go along with them.",
        source="jax-ml/jax, issue 34912.",
    )
    shortest_radix_row: int = fact(
        2048, "elements", "XLA does not take it for shorter rows.", source="XLA's SortRewriter."
    )
    most_selected: int = fact(
        16,
        "elements",
        "A GPU has a kernel of its own for a top-k of at most so many.",
        source="XLA's TopkSpecializer.",
    )
    fewest_candidates: int = fact(
        1024,
        "elements",
        "That kernel needs rows of at least so many.",
        source="XLA's TopkSpecializer.",
    )
    selection_ops: float = guess(
        4,
        "vector operations for each level",
        "An approximate top-k, and any on a CPU, does so many for each element.",
    )

    # Fourier transforms.
    fft_flops: float = fact(
        5,
        "FLOPs for each point and level",
        "The count of the radix-2 Cooley-Tukey algorithm.",
        source="Any textbook.",
    )
    fft_points_per_pass: int = guess(
        4096, "points", "So many fit in the shared memory of a GPU's core."
    )
    largest_fft_radix: int = fact(
        127,
        "",
        "cuFFT takes a length with a larger prime factor by Bluestein's method.",
        source="cuFFT's documentation.",
    )
    bluestein_slowdown: float = guess(
        6, "ratio", "That is three transforms of at least twice the length."
    )
    fft_passes_per_stage: float = guess(
        3,
        "passes through memory",
        "A TPU's stage is a matmul, a product with twiddle factors and a transposition.",
        source="It was set with one report in view: vllm-project/tpu-inference, pull request 2967.",
    )

    # Factorisations. Each has its FLOPs in n³, and the microseconds for which a column holds up an
    # accelerator, however short it is. On a CPU it has its vector operations in n³ instead.
    cholesky_cost: tuple[float, float] = guess(
        by_platform(tpu=(1 / 3, 0.5), gpu=(1 / 3, 0.5), cpu=(0.2, 0.1)),
        "n³, and µs for each column",
        "Cholesky's factorisation.",
        source="The FLOPs are the textbook count, and the rest is our judgement.",
    )
    triangular_solve_cost: tuple[float, float] = guess(
        by_platform(tpu=(1, 0.2), gpu=(1, 0.2), cpu=(0.5, 0.1)),
        "n³, and µs for each column",
        "Solving with a triangular matrix.",
        source="The FLOPs are the textbook count, and the rest is our judgement.",
    )
    lu_cost: tuple[float, float] = guess(
        by_platform(tpu=(2 / 3, 2.5), gpu=(2 / 3, 2.5), cpu=(0.4, 0.1)),
        "n³, and µs for each column",
        "Gaussian elimination with pivoting.",
        source="The FLOPs are the textbook count, and the rest is our judgement.",
    )
    householder_cost: tuple[float, float] = guess(
        by_platform(tpu=(4 / 3, 1), gpu=(4 / 3, 1), cpu=(1, 0.1)),
        "n³, and µs for each column",
        "Multiplying out Householder reflectors.",
        source="The FLOPs are the textbook count, and the rest is our judgement.",
    )
    qr_cost: tuple[float, float] = guess(
        by_platform(tpu=(4 / 3, 4), gpu=(4 / 3, 4), cpu=(1, 0.1)),
        "n³, and µs for each column",
        "Householder's QR factorisation.",
        source="The FLOPs are the textbook count, and the rest is our judgement.",
    )
    eigh_cost: tuple[float, float] = guess(
        by_platform(tpu=(6, 12), gpu=(6, 12), cpu=(6, 0.1)),
        "n³, and µs for each column",
        "The eigenvectors of a symmetric matrix.",
        source="It was set with one report in view: ROCm/rocm-jax, issue 278.",
    )
    svd_cost: tuple[float, float] = guess(
        by_platform(tpu=(120, 80), gpu=(120, 80), cpu=(6, 0.1)),
        "n³, and µs for each column",
        "The singular values, by about ten sweeps of Jacobi's method.",
        source="It was set with one report in view: ROCm/rocm-jax, issue 278.",
    )
    eigh_rereads: float = fact(
        1 / 3,
        "n³ elements",
        "Tridiagonalising reads what is left of the matrix for each column.",
        source="Any textbook.",
    )
    largest_batched_side: float = fact(
        by_platform(tpu=2**31, gpu=32, cpu=2**31),
        "",
        "Above this side, QR, eigenvalues and singular values take the matrices of a batch in "
        "turn.",
        source="cuSOLVER's documentation.",
    )
    pivot_seconds: float = guess(
        1e-07, "s", "One thread turns each pivot into an entry of a permutation."
    )
