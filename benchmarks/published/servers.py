"""Reads the published runs of servers, and their single steps, and predicts each of them."""

import json
import re
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path

import tpugraphs as tg
from benchmarks.published.tables import read_table
from tpugraphs.assumptions.engines import EngineAssumptions
from tpugraphs.base.cache import Cache, key_of
from tpugraphs.hardware.slices import Slice, slice_named
from tpugraphs.programs.engine.layout import Layout
from tpugraphs.serving import sampling
from tpugraphs.serving.schedule import Replica
from tpugraphs.serving.server import Server, server_on
from tpugraphs.serving.settings import job_of
from tpugraphs.serving.steps import Curve, Mix, StepTimes
from tpugraphs.timing.model.device_model import DeviceModel

Figures = dict[str, float]  # These are named by the constants below, and are in seconds or tokens.
THROUGHPUT = "throughput"
FIRST_TOKEN = "first token"
PER_TOKEN = "per token"
PREFILL = "single prefill"
DECODING = "single decoding step"


@dataclass(frozen=True)
class _Sizes:
    model: str
    layers: int
    d_model: int
    heads: int
    kv_heads: int
    head_dim: int
    d_ff: int
    vocab: int
    tied_embeddings: bool
    experts: int
    experts_per_token: int
    window: int = 0


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """What a run and a step have in common. The README.md in this folder explains the columns."""

    group: str
    source: str
    model: str
    device: str
    chips: int
    tensor_ways: int
    weights: str
    cache: str
    expert_ways: int = 1
    is_tuned: bool = True
    prompt: float = 1
    answer: float = 1
    max_batch: int | None = None
    chunk: int | None = None
    memory_share: float | None = None

    @property
    def platform(self) -> str:
        return self.device.partition("-")[0]

    @property
    def repository(self) -> str:
        """The repository or the site that published it."""
        return re.split("[@:]", self.source)[0]

    @property
    def server(self) -> Server:
        return _server_of(self)

    def measured(self) -> Figures:
        """Returns the published figures."""
        raise NotImplementedError

    def predicted(self, times: StepTimes, assumed: EngineAssumptions) -> Figures:
        """Returns a prediction of each figure that may have been published."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Run(Measurement):
    """One row of `serving/runs.csv`."""

    concurrency: int | None = None
    rate: float | None = None
    requests: int | None = None
    tokens_per_second: float | None = None
    first_token_ms: float | None = None
    per_token_ms: float | None = None
    decoding_step_ms: float | None = None

    @property
    def clients(self) -> int:
        """How many requests are under way at once. Without a limit, all are sent together."""
        return self.concurrency or self.requests or 1

    def measured(self) -> Figures:
        per_token_ms = self.per_token_ms or self.decoding_step_ms
        figures = {
            THROUGHPUT: self.tokens_per_second,
            FIRST_TOKEN: self.first_token_ms and self.first_token_ms / 1e3,
            PER_TOKEN: per_token_ms and per_token_ms / 1e3,
        }
        return {name: value for name, value in figures.items() if value}

    def predicted(self, times: StepTimes, assumed: EngineAssumptions) -> Figures:
        replica = Replica(self.server, times, assumed)
        pace = replica.at_rate(self.rate) if self.rate else None
        if pace is None:
            rounds = self.requests / self.clients if self.requests else assumed.benchmark_rounds
            pace = replica.with_clients(self.clients, rounds)
        return {
            THROUGHPUT: pace.rate * self.answer,
            FIRST_TOKEN: pace.first_token,
            # The median gap between tokens skips the pauses for prompts, as a single step does.
            PER_TOKEN: pace.decoding_step if self.decoding_step_ms else pace.per_token,
        }


@dataclass(frozen=True, kw_only=True)
class SingleStep(Measurement):
    """One row of `serving/steps.csv`."""

    job: str
    batch: int
    length: int
    seconds: float

    def measured(self) -> Figures:
        return {PREFILL if self.job == "prefill" else DECODING: self.seconds}

    def predicted(self, times: StepTimes, assumed: EngineAssumptions) -> Figures:
        replica = Replica(self.server, times, assumed)
        if self.job == "prefill":
            return {PREFILL: replica.step_seconds(Mix(0, 0, self.batch * self.length, self.length))}
        return {DECODING: replica.step_seconds(Mix(self.batch, self.length))}


@cache
def measurements_on(platform: str) -> list[Measurement]:
    """Returns all runs and single steps on a platform, which is "tpu" or "gpu"."""
    rows = [*read_table("serving/runs", Run), *read_table("serving/steps", SingleStep)]
    return [row for row in rows if row.platform == platform]


@cache
def times_of(layout: Layout, cluster: Slice, model: DeviceModel) -> StepTimes:
    """Returns a replica's curves. They take seconds to make, so they are kept on disk."""
    programs = sorted(Path(tg.__file__).parent.glob("programs/engine/*.py"))
    code = [path.read_bytes() for path in (*programs, Path(sampling.__file__))]
    kernels = (model.roofline.logs.tolist(), model.steps and model.steps.sustained)
    key = key_of(*code, layout, cluster.name, kernels, bool(model.network))
    stored = Cache("benchmarks/servers")
    curves = stored.read(key, json.loads)
    if curves is None:
        curves = sampling.step_times(layout, cluster, model).curves
        stored.write(key, json.dumps(curves).encode())
    return StepTimes(layout, {name: Curve(*curve) for name, curve in curves.items()}, [])


@cache
def _transformers() -> dict[str, tg.Transformer]:
    transformers = {}
    for row in read_table("serving/models", _Sizes):
        sizes = asdict(row)
        name = sizes.pop("model")
        window = sizes.pop("window")
        windows = (window, 0) if window else ()
        transformers[name] = tg.Transformer(**sizes, windows=windows, qk_norm="qwen3" in name)
    return transformers


@cache
def _server_of(row: Measurement) -> Server:
    job = job_of(
        _transformers()[row.model],
        prompt=row.prompt,
        answer=row.answer,
        weights=row.weights,
        matmuls=None,
        cache=row.cache,
        chunk=row.chunk,
        max_batch=row.max_batch,
        memory_share=row.memory_share,
    )
    cluster = Slice(slice_named(row.device).device)
    devices = row.chips * cluster.device.devices_per_chip
    mesh = {"model": row.tensor_ways}
    if row.expert_ways > 1:  # The experts lie over all devices, and attention may be copied.
        mesh = {"data": devices // row.tensor_ways, "expert": row.tensor_ways}
    return server_on(job, cluster, mesh)
