"""What a device's compiler is taken to do, where our own passes stand in for it."""

from dataclasses import dataclass

from tpugraphs.assumptions.entries import by_platform, fact, guess, parameter, rule


@dataclass(frozen=True)
class PassAssumptions:
    """The rules of our compiler passes, and the limits within which they apply."""

    # Simplification.
    merges_repeated_ops: bool = rule(
        True, "Ops that compute the same value are computed once.", xla_pass="HloCSE"
    )
    most_merge_candidates: int = guess(
        8,
        "ops",
        "To find a repeated op, its attributes are compared with those of at most this many "
        "earlier ops that have the same opcode, shapes and operands.",
    )
    drops_lossless_roundings: bool = rule(
        by_platform(tpu=False, gpu=True, cpu=False),
        "A rounding to the array's own precision is dropped. `jax.checkpoint` puts one on each "
        "result that it saves, which would otherwise be a kernel between two library calls.",
        xla_pass="AlgebraicSimplifier",
    )
    reassociates_all_reduces: bool = rule(
        True,
        "Partial sums are added on each device, so that one all-reduce serves for several.",
        xla_pass="AllReduceReassociate",
    )
    creates_reduce_scatters: bool = rule(
        True,
        "An all-reduce of which each device keeps only its own part becomes a reduce-scatter.",
        xla_pass="ReduceScatterCreator",
    )
    copies_into_layouts: bool = rule(
        True,
        "Arguments and results are copied to and from the layouts that matmuls need.",
        xla_pass="LayoutAssignment",
    )
    fuses_copies: bool = rule(
        by_platform(tpu=False, gpu=True, cpu=False),
        "If several loops start from the same constant array, all their copies of it are made at "
        "once, before the first of them.",
        xla_pass="CopyFusion",
    )
    rematerialises: bool = rule(
        by_platform(tpu=True, gpu=False, cpu=False),
        "If memory is short, arrays that wait for the backward pass are freed and computed again.",
        xla_pass="HloRematerialization",
    )
    rematerialisation_rounds: int = guess(
        8, "rounds", "Arrays are chosen for computing again at no more than this many peaks."
    )
    regathers_weights: bool = rule(
        True,
        "If memory is short, sharded weights are gathered anew for each use.",
        xla_pass="HloRematerialization",
    )
    expands_ragged_dots: bool = fact(
        by_platform(tpu=False, gpu=True, cpu=False),
        "",
        "A ragged dot becomes a dense one over a masked copy of its rows for each group.",
        source="XLA's RaggedDotRewriter.",
    )
    largest_folded_constant: int = guess(
        1024,
        "elements",
        "An op on constants is computed while compiling if its result is at most this large.",
    )
    longest_convolution_tail: int = guess(
        64,
        "ops",
        "A result takes a convolution's layout if a search back through its elementwise ops "
        "finds the convolution within this many ops.",
    )

    # Fusion.
    fuses_around_matmuls: bool = rule(
        by_platform(tpu=True, gpu=False, cpu=True),
        "A matmul takes in its cheap inputs, its elementwise tail and its first reductions. "
        "Where this is off, a matmul is a library call, which takes in only views and widenings.",
        xla_pass="InstructionFusion",
    )
    fuses_library_sums: bool = rule(
        by_platform(tpu=False, gpu=True, cpu=False),
        "A library's matmul or convolution adds a bias, or a stored array, to its result.",
        xla_pass="GemmRewriter and CudnnFusedConvRewriter",
    )
    transposes_for_libraries: bool = rule(
        by_platform(tpu=False, gpu=True, cpu=False),
        "A library takes only whole matrices that follow each other in memory. A result that lies "
        "otherwise, as the heads of attention do, is copied before the next matmul reads it.",
        xla_pass="DotDecomposer and GpuLayoutAssignment",
    )
    fuses_normalisations: bool = rule(
        by_platform(tpu=False, gpu=True, cpu=False),
        "A softmax or a norm along rows is one kernel, if nothing else needs its reductions.",
        xla_pass="SoftmaxRewriterTriton",
    )
    longest_normalised_row: int = guess(
        16384, "elements", "A kernel can hold a row of at most this length on the chip."
    )
    stores_random_masks: bool = rule(
        True,
        "A mask of random bits that several ops use, as dropout's is, is drawn once and stored.",
        xla_pass="PriorityFusion",
    )
    fuses_dequantisation: bool = rule(
        True,
        "A library matmul also takes in the scales and zero points of quantised weights.",
        xla_pass="GemmFusion",
    )
    widest_dequantised_bits: int = guess(
        8,
        "bits",
        "Fusion takes a matmul's scaled operand for quantised if its elements are at most this "
        "wide.",
    )
    fuses_siblings: bool = rule(
        True, "Kernels that read the same array become one.", xla_pass="MultiOutputFusion"
    )
    keeps_updates_apart: bool = rule(
        by_platform(tpu=False, gpu=True, cpu=False),
        "An update in place, such as a scan's write into its stack, never joins a kernel that has "
        "other results.",
        xla_pass="MultiOutputFusion, which refuses in-place ops on GPUs",
    )
    longest_fused_chain: int = guess(
        200,
        "ops",
        "A chain of cheap ops that is longer than this is stored, and not computed again by each "
        "user.",
    )
    largest_fusion: int = guess(
        800, "ops", "No further op joins a kernel that is larger than this."
    )
    most_fused_inputs: int = guess(
        16, "arrays", "A chain of cheap ops that reads more arrays than this is stored."
    )
    least_fused_saving: float = parameter(
        1.1,
        "ratio",
        "A cheap op joins the kernel that makes its inputs if their bytes exceed its result's by "
        "more than this factor.",
        width=by_platform(tpu=0.1, gpu=0.1, cpu=0),
        labels="steps",
        source="The centre is our judgement, with the published measurements in view.",
    )
    fused_relayout_input_share: float = guess(
        0.5,
        "share",
        "A reshape that parts neighbouring elements is fused if the cheap ops before it read at "
        "most this share of its bytes. If they read more, it is a kernel of its own.",
    )

    # Memory and overlap.
    fragmentation: float = guess(
        by_platform(tpu=0.0, gpu=0.09, cpu=0.0),
        "share",
        "A compiler needs this share more memory for a program's temporaries than our passes find "
        "to be in use at once, since it cannot fill every gap between them.",
        source="`benchmarks.gpu_compiler` fits it to XLA's GPU compiler, and prints it.",
    )
    temporary_ratios: tuple[float, float] = guess(
        by_platform(tpu=(0.87, 1.22), gpu=(0.87, 1.22), cpu=(1.0, 1.0)),
        "ratios",
        "A compiler's memory for temporaries should lie between these multiples of our estimate.",
        source="`benchmarks.gpu_compiler` prints these percentiles. TPUs are taken to be alike.",
    )
    keeps_arrays_on_chip: bool = rule(
        by_platform(tpu=True, gpu=False, cpu=False),
        "Small arrays that pass straight from kernel to kernel never go to main memory.",
        xla_pass="MemorySpaceAssignment",
    )
    fuses_chained_matmuls: bool = rule(
        by_platform(tpu=True, gpu=False, cpu=False),
        "A matmul whose result only feeds another matmul is worked in blocks that stay on the "
        "chip, if no other array meets the result on its way.",
        xla_pass="The TPU's dot-dot fusion, which the flag xla_tpu_dot_dot_fusion switches.",
    )
    on_chip_array_share: float = parameter(
        0.25,
        "share",
        "An array that stays on the chip may take this share of the chip's own memory.",
        width=by_platform(tpu=0.06, gpu=0, cpu=0),
        labels="steps",
        source="The centre is our judgement, with the published measurements in view.",
    )
    on_chip_arrays: float = guess(
        2,
        "arrays",
        "Together, the arrays that stay on the chip may be as large as this many of the largest.",
    )
    longest_stay_on_chip: float = parameter(
        16,
        "kernels",
        "An array stays on the chip only if its last reader comes within this many kernels.",
        width=by_platform(tpu=5, gpu=0, cpu=0),
        labels="steps",
        source="The centre is our judgement, with the published measurements in view.",
    )
    overlaps_transfers: bool = rule(
        True,
        "Transfers run beside the kernels that do not depend on them.",
        xla_pass="LatencyHidingScheduler",
    )
    pipelines_transfers: bool = rule(
        True,
        "A loop's round moves the weights of the next round, and the results of the round before.",
        xla_pass="CollectivePipeliner",
    )
    combines_all_reduces: bool = rule(
        True,
        "Small all-reduces that the same kernel waits for are sent as one.",
        xla_pass="AllReduceCombiner",
    )
    combined_bytes: int = guess(
        30 * 2**20,
        "bytes",
        "All-reduces are combined up to this size.",
        source="The default of xla_gpu_all_reduce_combine_threshold_bytes, taken for TPUs too.",
    )
    splits_collective_matmuls: bool = rule(
        by_platform(tpu=True, gpu=False, cpu=True),
        "A matmul begins on the first parts that an all-gather or all-reduce brings, and a "
        "reduce-scatter or all-reduce on the first parts of a matmul's result.",
        xla_pass="SpmdPartitioner's windowed einsum, which XLA leaves off on GPUs",
    )
    weights_fetched_ahead: float = parameter(
        2,
        "arrays",
        "At most this many transfers of weights may have arrived before they are needed.",
        width=by_platform(tpu=1, gpu=1, cpu=0),
        labels="steps",
        source="Double buffering has one array in use while the next arrives.",
    )
    small_transfer_bytes: int = guess(
        4096,
        "bytes",
        "A collective that is smaller than this waits for no link, since it slips in between the "
        "packets of others.",
    )
