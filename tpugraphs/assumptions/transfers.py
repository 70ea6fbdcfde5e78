"""Declares the assumed costs of transfers between devices, alone and beside other work."""

from dataclasses import dataclass

from tpugraphs.assumptions.entries import by_platform, fact, guess, parameter


@dataclass(frozen=True)
class TransferAssumptions:
    """How long collectives take on the links, and how far they delay a whole step."""

    # Within a slice or a host.
    has_torus: bool = fact(
        by_platform(tpu=True, gpu=False, cpu=False),
        "",
        "Chips are linked to their neighbours in a grid or a torus, and not through a switch.",
        source="Google Cloud's pages on TPUs, and NVIDIA's on NVLink.",
    )
    link_power: float = parameter(
        0.72,
        "exponent",
        "A collective's bandwidth grows as this power of the number of links in use, since its "
        "phases cannot keep every link busy.",
        width=by_platform(tpu=0.3, gpu=0, cpu=0),
        labels="kernels",
        source="The prior's centre was set with the published collectives in view.",
    )
    hop_power: float = parameter(
        0.55,
        "exponent",
        "A collective's latency grows as this power of the number of hops, since their start-ups "
        "overlap.",
        width=by_platform(tpu=0.5, gpu=0, cpu=0),
        labels="kernels",
        source="The prior's centre was set with the published collectives in view.",
    )
    second_pass_power: float = parameter(
        0.2,
        "exponent",
        "An all-reduce makes two passes, and its latency is that of one pass times two to this "
        "power.",
        width=by_platform(tpu=1.0, gpu=0, cpu=0),
        labels="kernels",
        source="The prior's centre was set with the published collectives in view.",
    )
    permute_hops: float = parameter(
        0.25,
        "hops",
        "A collective permute has the latency of this many hops. It has no phases to agree on, so "
        "it starts sooner than a ring.",
        width=by_platform(tpu=1.0, gpu=0, cpu=0),
        labels="kernels",
        source="The prior's centre was set with the published collectives in view.",
    )
    within_chip_hops: float = guess(
        0.5,
        "hops",
        "A collective between the two devices of one chip has the latency of this many hops.",
    )
    within_chip_links: float = fact(
        6,
        "links",
        "The connection between the two devices of one chip has the bandwidth of this many links.",
        source="Google Cloud's page on the TPU7x.",
    )
    first_ring_step: float = guess(
        1,
        "steps",
        "A compiled fusion that starts an all-gather waits for this many steps of its ring.",
        source="The kernels of the published v5p profile.",
    )
    last_ring_step: float = guess(
        1 / 3,
        "steps",
        "A compiled fusion that ends an all-gather waits for this many steps of its ring.",
        source="The kernels of the published v5p profile.",
    )

    # Between slices or hosts.
    exchange_seconds: float = parameter(
        by_platform(tpu=0.0001, gpu=1e-05, cpu=0.0001),
        "s",
        "One exchange of messages between slices or hosts has this latency.",
        width=by_platform(tpu=5e-05, gpu=5e-06, cpu=0),
        labels="steps",
        source="Slices go through their hosts' memory, and GPUs straight to the network adapter.",
    )
    loss_per_doubling: float = parameter(
        0.02,
        "share",
        "A step takes longer by this share each time the number of slices or hosts doubles, since "
        "all wait for the slowest.",
        width=by_platform(tpu=0.02, gpu=0.02, cpu=0),
        labels="steps",
        source="Our judgement.",
    )

    # Beside other work.
    drives_collectives: bool = fact(
        by_platform(tpu=True, gpu=False, cpu=False),
        "",
        "The core itself drives the steps of a ring collective, between the blocks of its matmuls.",
        source="The kernels of the published v5p profile.",
    )
    collectives_take_cores: bool = fact(
        by_platform(tpu=False, gpu=True, cpu=False),
        "",
        "A collective is a kernel, which takes cores from the kernels that run beside it.",
        source="NCCL's documentation.",
    )
    held_ring_steps: float = parameter(
        4 / 3,
        "steps",
        "This many steps of an overlapped ring collective still hold the device up: the first, "
        "and a part of the last.",
        width=by_platform(tpu=0.5, gpu=0, cpu=0),
        labels="steps",
        source="The kernels of the published v5p profile.",
    )
    weight_contention: float = parameter(
        0.1,
        "share",
        "A transfer of weights, and any collective on a GPU, delays the work beside it by this "
        "share of the transfer's time.",
        width=by_platform(tpu=0.15, gpu=0.15, cpu=0),
        labels="steps",
        source="Our judgement.",
    )
    exposed_gradient_share: float = parameter(
        0.5,
        "share",
        "An all-reduce of gradients between replicas holds the device up for at least this share "
        "of its time. A compiler combines such all-reduces, which makes them start late, and "
        "overlaps them with the backward pass only under some flags.",
        width=by_platform(tpu=0.3, gpu=0.3, cpu=0),
        labels="steps",
        source="It lies midway between a compiler that hides them and one that does not.",
    )
    activation_contention: float = parameter(
        0.3,
        "share",
        "A transfer of activations delays the work beside it by this share of the transfer's time.",
        width=by_platform(tpu=0.3, gpu=0, cpu=0),
        labels="steps",
        source="Our judgement.",
    )
    host_contention: float = parameter(
        0.1,
        "share",
        "A transfer to or from the host delays the work beside it by this share of the transfer's "
        "time.",
        width=by_platform(tpu=0.15, gpu=0.15, cpu=0),
        labels="steps",
        source="Our judgement.",
    )
    prefetched_share: float = parameter(
        0.5,
        "share",
        "While a device waits for a transfer, it fills up to this share of its on-chip memory "
        "with weights for later kernels.",
        width=by_platform(tpu=0.25, gpu=0.25, cpu=0),
        labels="steps",
        source="Our judgement.",
    )
