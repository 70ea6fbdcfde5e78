"""What transfers between devices are taken to cost, alone and beside other work."""

from dataclasses import dataclass

from tpugraphs.assumptions.entries import by_platform, fact, guess, parameter


@dataclass(frozen=True)
class TransferAssumptions:
    """Collectives on the links, and what they take from a whole step."""

    # Within a slice or a host.
    has_torus: bool = fact(
        by_platform(tpu=True, gpu=False, cpu=False),
        "",
        "Chips are joined to their neighbours, and not through a switch.",
        source="Google Cloud's pages on TPUs, and NVIDIA's on NVLink.",
    )
    link_power: float = parameter(
        0.72,
        "exponent",
        "Bandwidth grows as this power of the links in use, since a collective's phases cannot "
        "keep every link busy.",
        width=by_platform(tpu=0.3, gpu=0, cpu=0),
        labels="kernels",
        source="Published collectives.",
    )
    hop_power: float = parameter(
        0.55,
        "exponent",
        "Latency grows as this power of the hops, since their start-ups overlap.",
        width=by_platform(tpu=0.5, gpu=0, cpu=0),
        labels="kernels",
        source="Published collectives.",
    )
    second_pass_power: float = parameter(
        0.2,
        "exponent",
        "An all-reduce has two passes, and its latency grows as this power of two.",
        width=by_platform(tpu=1.0, gpu=0, cpu=0),
        labels="kernels",
        source="Published collectives.",
    )
    permute_hops: float = parameter(
        0.25,
        "hops",
        "A permute has no phases to agree on, so it starts sooner than a ring.",
        width=by_platform(tpu=1.0, gpu=0, cpu=0),
        labels="kernels",
        source="Published collectives.",
    )
    within_chip_hops: float = guess(0.5, "hops", "The latency between the two devices of one chip.")
    within_chip_links: float = fact(
        6,
        "links",
        "The join between the two devices of a chip has the bandwidth of so many links.",
        source="Google Cloud's page on the TPU7x.",
    )
    first_ring_step: float = guess(
        1,
        "steps",
        "A compiled fusion that starts an all-gather waits for so much of its ring.",
        source="The kernels of the published v5p profile.",
    )
    last_ring_step: float = guess(
        1 / 3,
        "steps",
        "One that ends it waits for so much.",
        source="The kernels of the published v5p profile.",
    )

    # Between slices or hosts.
    exchange_seconds: float = parameter(
        by_platform(tpu=0.0001, gpu=1e-05, cpu=0.0001),
        "s",
        "The latency of one exchange.",
        width=by_platform(tpu=5e-05, gpu=5e-06, cpu=0),
        labels="steps",
        source="Slices go through their hosts' memory, and GPUs straight to the network adapter.",
    )
    loss_per_doubling: float = parameter(
        0.02,
        "share",
        "A step loses so much each time the slices or hosts double, since all wait for the "
        "slowest.",
        width=by_platform(tpu=0.02, gpu=0.02, cpu=0),
        labels="steps",
        source="Our judgement.",
    )

    # Beside other work.
    drives_collectives: bool = fact(
        by_platform(tpu=True, gpu=False, cpu=False),
        "",
        "The core itself drives the steps of a ring, between the blocks of its matmuls.",
        source="The kernels of the published v5p profile.",
    )
    collectives_take_cores: bool = fact(
        by_platform(tpu=False, gpu=True, cpu=False),
        "",
        "A collective is a kernel, which takes cores from those beside it.",
        source="NCCL's documentation.",
    )
    held_ring_steps: float = parameter(
        4 / 3,
        "steps",
        "So many steps of a collective hold the device up: the first, and a part of the last.",
        width=by_platform(tpu=0.5, gpu=0, cpu=0),
        labels="steps",
        source="The kernels of the published v5p profile.",
    )
    weight_contention: float = parameter(
        0.1,
        "share",
        "A transfer of weights, and any on a GPU, takes this share of its time from the work "
        "beside it.",
        width=by_platform(tpu=0.15, gpu=0.15, cpu=0),
        labels="steps",
        source="Our judgement.",
    )
    activation_contention: float = parameter(
        0.3,
        "share",
        "A transfer of activations takes this share.",
        width=by_platform(tpu=0.3, gpu=0, cpu=0),
        labels="steps",
        source="Our judgement.",
    )
    host_contention: float = parameter(
        0.1,
        "share",
        "A transfer to or from the host takes this share.",
        width=by_platform(tpu=0.15, gpu=0.15, cpu=0),
        labels="steps",
        source="Our judgement.",
    )
    prefetched_share: float = parameter(
        0.5,
        "share",
        "While a device waits for a transfer, it fills up to so much of its own memory with "
        "weights for later kernels.",
        width=by_platform(tpu=0.25, gpu=0.25, cpu=0),
        labels="steps",
        source="Our judgement.",
    )
