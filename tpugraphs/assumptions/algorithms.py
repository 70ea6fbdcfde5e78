"""Declares the assumed costs of the kernels whose work depends on the choice of an algorithm."""

from dataclasses import dataclass
from typing import Literal

from tpugraphs.assumptions.entries import by_platform, fact, guess, parameter, rule

_FACTORISATION_UNIT = "n³ FLOPs (on a CPU, vector operations), and µs of waiting for each column"


@dataclass(frozen=True)
class AlgorithmAssumptions:
    """What gathers, scatters, sorts, Fourier transforms and factorisations are taken to cost."""

    # All of these algorithms.
    calibrates_algorithms: bool = fact(
        by_platform(tpu=False, gpu=False, cpu=True),
        "",
        "The model is calibrated on the user's own machine, so a cost that comes from an algorithm "
        "alone is not reported as unchecked.",
        source="`tpugraphs calibrate` times sorts and scatters on a CPU. It times no Fourier "
        "transforms or factorisations.",
    )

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
        "Looking up one row of a gather or a scatter takes this long. The coefficient `index` "
        "scales this time.",
        source="It only centres the prior of the coefficient `index`, which is fitted.",
    )
    row_strip: float = parameter(
        4096,
        "elements",
        "A long row of a gather or a scatter lies across many tiles, so each run of this many "
        "elements takes as long as a further row.",
        width=by_platform(tpu=1.0, gpu=0, cpu=0),
        labels="kernels",
        source="Four tiles' worth.",
    )
    scatter_row_accesses: float = guess(
        2,
        "rows",
        "Each row of a scatter costs as much as this many rows of a gather, since it is both read "
        "and written.",
    )
    on_chip_gather_speedup: float = parameter(
        6,
        "ratio",
        "A gather is this many times as fast if its table has been brought to the chip.",
        width=by_platform(tpu=1.0, gpu=0, cpu=0),
        labels="kernels",
        source="The published gathers of rows.",
    )
    block_scatter_kernels: float = guess(
        4,
        "kernels",
        "A scatter that overwrites blocks becomes a loop, each round of which launches this many "
        "kernels.",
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
        "A GPU's cache is divided into sectors of this size, and applies the atomic updates of "
        "one sector in turn.",
        source="NVIDIA's CUDA programming guide.",
    )
    atomic_seconds: float = parameter(
        1.2e-09,
        "s",
        "One atomic update of a sector of a GPU's cache takes this long, which is two clocks of "
        "the cache.",
        width=by_platform(tpu=0, gpu=0.7, cpu=0),
        labels="kernels",
        source="The centre comes from one report: openxla/xla, issue 26371.",
    )
    narrowest_atomic_bits: int = fact(
        32,
        "bits",
        "A GPU's scatter adds elements of at least this width with one atomic operation, and "
        "narrower ones by compare-and-swap.",
        source="openxla/xla, issue 26371.",
    )
    compare_and_swap_slowdown: float = parameter(
        19,
        "ratio",
        "A GPU adds elements that are too narrow for its atomic operations by compare-and-swap, "
        "which starts over after a collision. That takes this many times as long.",
        width=by_platform(tpu=0, gpu=0.7, cpu=0),
        labels="kernels",
        source="The centre comes from one report: openxla/xla, issue 26371.",
    )
    crowded_updates: float = guess(
        100,
        "updates for each element",
        "If a scatter has at least this many updates for each element of its table, the number of "
        "collisions does not depend on the indices.",
    )

    # Sorts.
    sorts_with_network: bool = fact(
        by_platform(tpu=True, gpu=True, cpu=False),
        "",
        "The compiler's own sort is a bitonic network, and not a comparison sort of n log n steps.",
        source="XLA's code for GPUs and CPUs. A TPU is taken to sort as a GPU does.",
    )
    bitonic_tile: int = guess(
        2048,
        "elements",
        "A bitonic sort keeps at least this many entries of a row on the chip.",
    )
    sorts_in_vector_memory: bool = fact(
        by_platform(tpu=True, gpu=False, cpu=False),
        "",
        "A bitonic sort keeps as much of a row on the chip as `on_chip_array_share` allows, if "
        "that is more than `bitonic_tile`.",
        source="A TPU's compiler manages its vector memory. That a sort fills it is our judgement.",
    )
    uses_radix_sort: bool = rule(
        by_platform(tpu=False, gpu=True, cpu=False),
        "A sort by one key becomes a call of CUB's radix sort, where that is faster.",
        xla_pass="SortRewriter",
    )
    radix_bits: int = fact(
        8,
        "bits",
        "CUB's radix sort handles this many bits of the key in each pass.",
        source="CUB's documentation.",
    )
    radix_slowdown: float = parameter(
        1.2,
        "ratio",
        "A pass of a radix sort takes this many times as long as a plain copy, since its writes "
        "are scattered.",
        width=by_platform(tpu=0, gpu=0.3, cpu=0),
        labels="kernels",
        source="The centre comes from one report: jax-ml/jax, issue 34912.",
    )
    widest_radix_key: int = fact(
        32,
        "bits",
        "XLA uses a radix sort for keys with values only if the keys are at most this wide.",
        source="jax-ml/jax, issue 34912.",
    )
    shortest_radix_row: int = fact(
        2048,
        "elements",
        "XLA uses a radix sort only for rows of at least this length.",
        source="XLA's SortRewriter.",
    )
    top_k_method: Literal["bitonic", "sort", "single pass"] = fact(
        by_platform(tpu="bitonic", gpu="sort", cpu="single pass"),
        "",
        "An exact top-k merges sorted blocks in a bitonic network, sorts each whole row, or keeps "
        "the largest elements in a single pass.",
        source="XLA's code for GPUs and CPUs, and our judgement for TPUs.",
    )
    specialises_small_top_k: bool = rule(
        by_platform(tpu=False, gpu=True, cpu=False),
        "A top-k of a few elements from long rows has a special kernel, and needs no sort.",
        xla_pass="TopkSpecializer",
    )
    most_selected: int = fact(
        16,
        "elements",
        "A GPU's special kernel for a small top-k selects at most this many elements.",
        source="XLA's TopkSpecializer.",
    )
    fewest_candidates: int = fact(
        1024,
        "elements",
        "A GPU's special kernel for a small top-k needs rows of at least this length.",
        source="XLA's TopkSpecializer.",
    )
    selection_ops: float = guess(
        4,
        "vector operations for each level",
        "An approximate top-k, and any top-k on a CPU, does this many operations for each element "
        "and each doubling of k.",
    )

    # Fourier transforms.
    fft_method: Literal["matmuls", "cufft", "butterflies"] = fact(
        by_platform(tpu="matmuls", gpu="cufft", cpu="butterflies"),
        "",
        "A Fourier transform runs as stages of matmuls, as a call of cuFFT, or as plain "
        "Cooley-Tukey butterflies.",
        source="XLA's code for GPUs and CPUs. For TPUs, vllm-project/tpu-inference, pull request "
        "2967.",
    )
    butterfly_ops: float = guess(
        2,
        "vector operations for each point and level",
        "A CPU's Fourier transform of n points takes this many times n log2(n) operations. The "
        "coefficient `sort` scales their time.",
    )
    fft_flops: float = fact(
        5,
        "FLOPs for each point and level",
        "A radix-2 Cooley-Tukey transform of n points takes this many times n log2(n) FLOPs.",
        source="Any textbook.",
    )
    fft_points_per_pass: int = guess(
        4096,
        "points",
        "cuFFT transforms up to this many points in one pass, since they fit in the shared memory "
        "of a GPU's core.",
    )
    largest_fft_radix: int = fact(
        127,
        "",
        "cuFFT uses Bluestein's algorithm for a length that has a prime factor above this.",
        source="cuFFT's documentation.",
    )
    bluestein_slowdown: float = guess(
        6,
        "ratio",
        "Bluestein's algorithm takes this many times as long as a plain Fourier transform, since "
        "it does three transforms of at least twice the length.",
    )
    fft_passes_per_stage: float = parameter(
        3,
        "passes through memory",
        "Each stage of a TPU's Fourier transform makes this many passes: a matmul, a product with "
        "twiddle factors and a transposition.",
        width=by_platform(tpu=0.7, gpu=0, cpu=0),
        labels="kernels",
        source="The centre comes from one report: vllm-project/tpu-inference, pull request 2967.",
    )

    # Factorisations. Each cost is a pair: the arithmetic as a multiple of n³, and the microseconds
    # for which each column holds up the device, however short that column is.
    factorises_with_lapack: bool = fact(
        by_platform(tpu=False, gpu=False, cpu=True),
        "",
        "Factorisations are calls of LAPACK, whose arithmetic is counted as vector operations and "
        "not as FLOPs of a matrix unit.",
        source="JAX's lowering rules for jax.lax.linalg.",
    )
    cholesky_cost: tuple[float, float] = guess(
        by_platform(tpu=(1 / 3, 0.5), gpu=(1 / 3, 0.5), cpu=(0.2, 0.1)),
        _FACTORISATION_UNIT,
        "Cholesky's factorisation of an n x n matrix costs this.",
        source="The FLOPs are the textbook count, and the rest is our judgement.",
    )
    triangular_solve_cost: tuple[float, float] = guess(
        by_platform(tpu=(1, 0.2), gpu=(1, 0.2), cpu=(0.5, 0.1)),
        _FACTORISATION_UNIT,
        "Solving with an n x n triangular matrix for n vectors costs this.",
        source="The FLOPs are the textbook count, and the rest is our judgement.",
    )
    lu_cost: tuple[float, float] = guess(
        by_platform(tpu=(2 / 3, 2.5), gpu=(2 / 3, 2.5), cpu=(0.4, 0.1)),
        _FACTORISATION_UNIT,
        "The LU factorisation of an n x n matrix, by Gaussian elimination with pivoting, costs "
        "this.",
        source="The FLOPs are the textbook count, and the rest is our judgement.",
    )
    householder_cost: tuple[float, float] = guess(
        by_platform(tpu=(4 / 3, 1), gpu=(4 / 3, 1), cpu=(1, 0.1)),
        _FACTORISATION_UNIT,
        "Multiplying out the Householder reflectors of an n x n matrix costs this.",
        source="The FLOPs are the textbook count, and the rest is our judgement.",
    )
    qr_cost: tuple[float, float] = guess(
        by_platform(tpu=(4 / 3, 4), gpu=(4 / 3, 4), cpu=(1, 0.1)),
        _FACTORISATION_UNIT,
        "Householder's QR factorisation of an n x n matrix costs this.",
        source="The FLOPs are the textbook count, and the rest is our judgement.",
    )
    eigh_cost: tuple[float, float] = guess(
        by_platform(tpu=(6, 12), gpu=(6, 12), cpu=(6, 0.1)),
        _FACTORISATION_UNIT,
        "Finding the eigenvectors of a symmetric n x n matrix costs this.",
        source="It was set with one report in view: ROCm/rocm-jax, issue 278.",
    )
    svd_cost: tuple[float, float] = guess(
        by_platform(tpu=(120, 80), gpu=(120, 80), cpu=(6, 0.1)),
        _FACTORISATION_UNIT,
        "The singular value decomposition of an n x n matrix costs this. An accelerator makes "
        "about ten sweeps of Jacobi's method.",
        source="It was set with one report in view: ROCm/rocm-jax, issue 278.",
    )
    eigh_rereads: float = fact(
        1 / 3,
        "n³ elements",
        "Tridiagonalising a symmetric n x n matrix reads this many elements, since it reads what "
        "is left of the matrix for each column.",
        source="Any textbook.",
    )
    largest_batched_side: float = fact(
        by_platform(tpu=2**31, gpu=32, cpu=2**31),
        "",
        "The routines for QR, eigenvalues and singular values work through a batch one matrix at "
        "a time if the matrices' side is larger than this.",
        source="cuSOLVER's documentation.",
    )
    pivot_seconds: float = guess(
        1e-07,
        "s",
        "One thread takes this long to turn each pivot of an LU factorisation into an entry of a "
        "permutation.",
    )
