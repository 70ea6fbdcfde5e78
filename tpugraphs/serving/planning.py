"""The entry to a search for the cheapest way to serve a model."""

from collections.abc import Mapping
from typing import Any

from tpugraphs.base.arrays import amount_of
from tpugraphs.base.errors import InputError
from tpugraphs.base.files import StrPath
from tpugraphs.base.progress import tracked
from tpugraphs.hardware.machine import DeviceLike
from tpugraphs.programs.transformer.model import Transformer
from tpugraphs.serving.deployment import Demand
from tpugraphs.serving.machines import machine_named
from tpugraphs.serving.plan import ServingPlan
from tpugraphs.serving.search import Search, Targets
from tpugraphs.serving.settings import (
    DEFAULT_ANSWER_TOKENS,
    DEFAULT_PROMPT_TOKENS,
    count_of,
    job_of,
)
from tpugraphs.timing.reports.budget import budget_of
from tpugraphs.timing.time_model import TimeModel, as_time_model


def plan_serving(
    model: Transformer | StrPath,
    *,
    device: DeviceLike | list[DeviceLike] | None = None,
    rate: float | None = None,
    concurrency: float | None = None,
    max_first_token: float | None = None,
    max_per_token: float | None = None,
    prices: Mapping[str, float] | None = None,
    prompt: float = DEFAULT_PROMPT_TOKENS,
    answer: float = DEFAULT_ANSWER_TOKENS,
    weights: str | None = None,
    matmuls: str | None = None,
    cache: str | None = None,
    chunk: int | None = None,
    max_batch: int | None = None,
    memory_share: float | None = None,
    time_model: TimeModel | StrPath | None = None,
    progress: bool = False,
) -> ServingPlan:
    """Finds the cheapest layout, and number of replicas, that serves a demand within some targets.

    On each kind of device, it tries replicas from the smallest that fits upwards, until a larger
    one is no better. Without a `rate` or a `concurrency`, it finds the cheapest token.

    Args:
        model: a `Transformer`, the path of a `config.json`, or a preset such as "llama-70b".
        device: what you can rent, or a list of such. "gpu-h100:8" means any number of machines of
            eight cards. "gpu-h100:any", or just "gpu-h100", searches the sizes that are sold.
        rate: the requests that come in a second, at random.
        concurrency: in place of a rate, how many clients always have a request under way.
        max_first_token: the longest mean time to the first token that you accept, in seconds.
        max_per_token: the same for each further token.
        prices: the dollars of a chip-hour, by device, as for `estimate`. Without them, the plan
            with the fewest chips wins.
        prompt: the mean tokens of a prompt.
        answer: the mean tokens of an answer.
        weights: as for `estimate_serving`.
        matmuls: as for `estimate_serving`.
        cache: as for `estimate_serving`.
        chunk: as for `estimate_serving`.
        max_batch: as for `estimate_serving`.
        memory_share: as for `estimate_serving`.
        time_model: as for `estimate_serving`.
        progress: whether to show a progress bar.

    Returns:
        A `ServingPlan`. If nothing meets the targets, it says which is missed, and by how much.

    Raises:
        InputError: if no cache on any of the devices can hold a request.

    Examples:
        >>> import tpugraphs as tg
        >>> plan = tg.plan_serving(
        ...     "llama-70b",
        ...     device=["tpu-v6e:any", "gpu-h100:any"],
        ...     rate=20,
        ...     max_per_token=0.04,
        ...     prices={"tpu-v6e": 2.7, "gpu-h100": 3.5},
        ... )  # doctest: +SKIP
        >>> plan.best.time_per_token < 0.04  # doctest: +SKIP
        True
    """
    job = job_of(
        model,
        prompt=prompt,
        answer=answer,
        weights=weights,
        matmuls=matmuls,
        cache=cache,
        chunk=chunk,
        max_batch=max_batch,
        memory_share=memory_share,
    )
    targets = Targets(
        _if_given("max_first_token", max_first_token), _if_given("max_per_token", max_per_token)
    )
    names: list[Any] = list(device) if isinstance(device, list | tuple) else [device]
    machines = [machine_named(name) for name in names or [None]]
    clusters = [machine.cluster for machine in machines]
    if len(set(map(str, clusters))) < len(clusters):
        raise InputError("two of the devices are the same. Name each once.")
    demand = _demand_of(rate, concurrency)
    search = Search(
        job, demand, targets, as_time_model(time_model), budget_of(None, prices, clusters)
    )

    trials = []
    shortages = []
    for machine in tracked(machines, "Planning", progress):
        try:
            trials += list(search.trials_on(machine))
        except InputError as error:
            shortages.append(str(error))
    if not trials:
        raise InputError(shortages[0])
    trials.sort(key=lambda trial: trial.standing(targets))
    return ServingPlan([text[0].upper() + text[1:] for text in shortages], search, trials)


def _demand_of(rate: float | None, concurrency: float | None) -> Demand | None:
    if rate is not None and concurrency is not None:
        raise InputError("give either a rate or a concurrency, since each follows from the other.")
    if concurrency is not None:
        return Demand(concurrency=count_of("concurrency", concurrency))
    return None if rate is None else Demand(rate=amount_of("rate", rate))


def _if_given(name: str, seconds: float | None) -> float | None:
    return None if seconds is None else amount_of(name, seconds)
