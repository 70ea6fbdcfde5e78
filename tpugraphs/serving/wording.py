"""Words what was assumed about a server, what holds it back, and how to start it."""

from collections.abc import Iterator
from dataclasses import replace

from tpugraphs.base.sections import Block, Code, Section
from tpugraphs.base.text import amount, counted, size
from tpugraphs.serving import vllm
from tpugraphs.serving.deployment import Demand, Deployment
from tpugraphs.serving.schedule import Pace
from tpugraphs.serving.server import Server
from tpugraphs.timing.reports.scenario import as_assignments, prices_as_text

_LEAST_GAIN = 0.05  # A change that raises the throughput by a smaller share is not worth a finding.
_UNKNOWN_SHOWN = 5


def requests_phrase(server: Server) -> str:
    """Returns a phrase such as "prompts of 2,000 tokens and answers of 300"."""
    return f"prompts of {server.job.prompt:,.0f} tokens and answers of {server.job.answer:,.0f}"


def machines_phrase(deployment: Deployment) -> str:
    """Returns a phrase such as "3 x tpu-v6e:2x4"."""
    cluster = deployment.server.cluster
    return f"{deployment.machines:,} x {cluster}" if deployment.machines > 1 else str(cluster)


def layout_phrase(server: Server) -> str:
    """Returns the mesh of one replica as a user would type it, or a dash for one device."""
    axes = [f"{axis}={ways}" for axis, ways in server.mesh.items() if axis != "replica"]
    return ",".join(axes) or "-"


def settings_of(server: Server) -> dict[str, str | int | float]:
    """Returns the engine's settings, by the names of the arguments of `estimate_serving`."""
    job = server.job
    return {
        "weights": job.weights,
        "matmuls": server.layout.matmuls,
        "cache": job.cache,
        "chunk": job.chunk,
        "max_batch": job.max_batch,
        "memory_share": job.memory_share,
    }


def assumed_sentence(server: Server) -> str:
    """States the mesh and the engine's settings."""
    devices = f"the mesh {as_assignments(server.mesh)}" if server.mesh else "one device"
    return f"It assumes {devices}, with {as_assignments(settings_of(server))}."


def assumed_lines(deployment: Deployment, demand: Demand) -> dict[str, str]:
    """Lists all that an answer takes for granted, for a report."""
    server = deployment.server
    if demand.concurrency is None:
        arrivals = "They come at random, and are shared out evenly."
    else:
        arrivals = "All clients start at once, and each sends its next when its last is answered."
    billions = amount(server.job.model.parameters / 1e9)
    lines = {
        "model": f"{server.job.name}, with {billions} billion weights",
        "lengths": f"All requests have {requests_phrase(server)}, and share no prefix.",
        "requests": arrivals,
        "engine": _engine_sentence(deployment),
    }
    lines |= {name: str(value) for name, value in settings_of(server).items()}
    return lines | prices_as_text(deployment.budget.prices)


def memory_sentence(server: Server) -> str:
    """Says how the engine's share of a device is divided."""
    return (
        f"The weights take {size(server.layout.weight_bytes)} of each device, and leave "
        f"{size(server.cache_bytes)} for the cache, which holds "
        f"{counted(server.cache_batch, 'request')} in each replica."
    )


def findings(deployment: Deployment, demand: Demand, pace: Pace) -> Iterator[str]:
    """Yields the changes that would help a server whose clients have to queue."""
    server = deployment.server
    slots = deployment.replicas * server.most_slots
    if demand.concurrency is None or demand.concurrency <= slots:
        return
    yield (
        f"Only {slots:,} of the {demand.concurrency:,.0f} clients are served at once. The others "
        "queue, which delays their first token and adds no throughput."
    )
    changes = {"max_batch": round(demand.concurrency), "cache": "fp8"}
    for name, value in changes.items():
        job = replace(server.job, **{name: value})  # type: ignore[arg-type]
        changed = replace(deployment, server=replace(server, job=job))
        if changed.server.most_slots <= server.most_slots:
            continue
        changed_pace = changed.pace(demand)
        if changed_pace and changed_pace.rate > (1 + _LEAST_GAIN) * pace.rate:
            gain = changed_pace.rate / pace.rate - 1
            yield f"With {name}={value}, it would give {gain:.0%} more tokens a second."


def doubts_section(deployment: Deployment) -> Section:
    """Says what an answer rests on, and names the parts whose cost it does not know."""
    lines = [_engine_sentence(deployment)]
    if not deployment.device_model.programs:
        lines.append(
            f"The model has seen no measurement of a {deployment.server.cluster.device.name}."
        )
    if deployment.server.job.model.kv_rank:
        lines.append("No measured server had latent attention, so its cost is unchecked.")
    unknown = deployment.times.unknown[:_UNKNOWN_SHOWN]
    lines += [f"Unknown, so that the times are lower bounds: {cause}." for cause in unknown]
    return Section("How far to trust it", lines)


def vllm_section(deployment: Deployment) -> Section:
    """Says how to start the replicas."""
    replicas = deployment.replicas
    lead = f"In vLLM, for each of the {replicas:,} replicas:" if replicas > 1 else "In vLLM:"
    blocks: list[Block] = [lead, "", Code(vllm.command_of(vllm.flags_of(deployment.server)))]
    caveats = vllm.caveats_of(deployment.server)
    if caveats:
        blocks += ["", *caveats]
    return Section("How to run it", blocks)


def _engine_sentence(deployment: Deployment) -> str:
    slowdown = deployment.assumed.engine_slowdown
    if slowdown == 1:
        return (
            "The engine is taken to be well tuned. An untuned one can take twice as long, and one "
            "measured run corrects that (--measured)."
        )
    return (
        f"By your measured run, the engine takes {slowdown:.2f} times as long as a well-tuned one."
    )
