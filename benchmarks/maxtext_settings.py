"""Checks that MaxText accepts the settings that we print, and reads them as the plan we estimated.

    make check-maxtext  # Installs MaxText, then checks every plan.
    python -m benchmarks.maxtext_settings [WORD ...]  # Checks only plans with these words.

Each plan of `benchmarks.maxtext_plans` is traced twice: as our program, and by MaxText from our
settings. The two traces must have the same mesh, batch, FLOPs, kernels and bytes. Where we say that
MaxText cannot run a plan, it must indeed refuse the nearest settings, or read them otherwise. The
exit status is 1 on any disagreement that `KNOWN_DIFFERENCES` does not explain.

Nothing is compiled or run, so no accelerator is needed. MaxText may look for a cloud, so it runs
without a network, under Linux's `unshare`.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from math import isclose
from pathlib import Path
from typing import Any

import jax

import tpugraphs as tg
from benchmarks.maxtext_plans import KNOWN_DIFFERENCES, MODELS, PLANS, Plan
from benchmarks.maxtext_traces import bytes_on_a_device, describe_step
from tpugraphs.comparing.plans.maxtext import maxtext_obstacle, maxtext_settings
from tpugraphs.xla.internals import absent

ROOT = Path(__file__).parent.parent
# Bytes and FLOPs may differ by this share of their total, since the two programs differ in small
# things, such as norms and scales.
TOLERANCE = 0.05
# This maps MaxText's names for the axes of a mesh to ours.
OUR_AXES = {
    "data": "replica",
    "fsdp": "data",
    "tensor": "model",
    "tensor_sequence": "model",
    "expert": "expert",
    "context": "context",
}

Worker = subprocess.Popen[str]
Reading = dict[str, Any]  # Each measure of a traced plan by its name, or only a "refusal".


@contextmanager
def start_worker() -> Iterator[Worker]:
    """Runs `benchmarks.maxtext_worker` in MaxText's environment, without a network."""
    python = ROOT / ".venv-maxtext/bin/python"
    offline = ["unshare", "--net", "--map-root-user"]
    variables = {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu", "DECOUPLE_GCLOUD": "TRUE"}
    log_path = ROOT / "runs/maxtext.log"
    log_path.parent.mkdir(exist_ok=True)
    with (
        tempfile.TemporaryDirectory() as folder,
        log_path.open("w") as log,
        subprocess.Popen(
            [*offline, python, "-m", "benchmarks.maxtext_worker", folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env=os.environ | variables,
            text=True,
        ) as worker,
    ):
        yield worker


def command_line(plan: Plan) -> list[str]:
    """Returns the words with which MaxText should run a plan."""
    setup = plan.setup
    settings = {"model_name": plan.model_name} | maxtext_settings(setup, plan.cluster)
    if setup.weights in ("int8", "int4") and setup.matmuls == "bfloat16":
        # We print no settings for quantising only the weights. MaxText's documentation gives these.
        recipe = f"src/maxtext/configs/quantization/{setup.weights}_weight_only.json"
        settings |= {
            "weight_dtype": "bfloat16",
            "quantization": "intmp",
            "quant_cfg_path": recipe,
            "checkpoint_is_quantized": "true",
        }
    return [f"{name}={value}" for name, value in settings.items()]


def maxtext_reading(worker: Worker, plan: Plan, *, is_traced: bool) -> Reading:
    """Asks the worker what MaxText makes of a plan's settings."""
    cluster = plan.cluster
    is_gpu = cluster.device.platform == "gpu"
    question = {
        "words": command_line(plan),
        "job": plan.setup.job,
        "cluster": {
            "platform": cluster.device.platform,
            "device_kind": cluster.device.kinds[0],
            "slices": cluster.size // cluster.linked_devices,
            "topology": [cluster.linked_devices] if is_gpu else cluster.topology,
            "devices_per_chip": cluster.device.devices_per_chip,
        },
        "sizes": plan.sizes if is_traced else None,
    }
    print(json.dumps(question), file=worker.stdin, flush=True)
    assert worker.stdout is not None
    for line in worker.stdout:  # MaxText prints lines of its own too.
        if line.startswith("answer:"):
            return json.loads(line.removeprefix("answer:"))
    sys.exit("MaxText's worker has ended. Its errors are in runs/maxtext.log.")


def our_reading(plan: Plan) -> Reading:
    """Measures the program that we estimate, in the terms in which the worker answers."""
    setup = plan.setup
    device = plan.cluster.device
    options = plan.options
    if setup.job == "prefill" and not setup.batch_axes:
        options = options | {"batch": 1}  # MaxText takes the prompts in turn.
    target = absent.Target(device.platform, device.kinds[0], 1, device.compute_capability)
    with absent.targeting(target):
        step, args, _ = MODELS[plan.model_name].build(tg.simulated_mesh(**plan.mesh), **options)
        traced = jax.jit(step).trace(*args)
    reading = describe_step(traced, **plan.sizes)
    reading["batch"] = setup.batch
    reading["mesh"] = {axis: size for axis, size in plan.mesh.items() if size > 1}
    weights = args[0]
    reading["weight bytes"] = bytes_on_a_device(weights)
    if setup.job == "train":
        tokens = args[2]
        sequences, length = tokens.sharding.shard_shape(tokens.shape)
        reading["tokens of a device"] = [sequences // setup.microbatches, length]
    else:
        del reading["kept bytes"]
    if setup.job == "decode":
        cache = args[1]
        reading["cache bytes"] = bytes_on_a_device(cache)
    return reading


def find_disagreements(worker: Worker, plan: Plan) -> dict[str, str]:
    """Returns a remark for each measure that differs, or for MaxText's refusal."""
    settings = maxtext_settings(plan.setup, plan.cluster)
    if settings["attention"] == "cudnn_flash_te":
        # Transformer Engine needs a GPU. So these settings are only validated, and the trace is of
        # the same plan with plain attention.
        validated = maxtext_reading(worker, plan, is_traced=False)
        if "refusal" in validated:
            return validated
        plan = plan._replace(options=plan.options | {"attention": "dot"})
    theirs = maxtext_reading(worker, plan, is_traced=True)
    if "refusal" in theirs:
        return theirs
    theirs["mesh"] = {OUR_AXES[axis]: size for axis, size in theirs["mesh"].items()}
    return {
        measure: f"{measure}: we have {ours}, and MaxText {theirs[measure]}"
        for measure, ours in our_reading(plan).items()
        if not agree(measure, ours, theirs[measure])
    }


def agree(measure: str, ours: Any, theirs: Any) -> bool:
    """Returns whether two values are equal, or for bytes and FLOPs, close in every part."""
    if not measure.endswith(("bytes", "flops")):
        return ours == theirs
    margin = TOLERANCE * sum(ours.values())
    parts = ours.keys() | theirs.keys()
    return all(isclose(ours.get(part, 0), theirs.get(part, 0), abs_tol=margin) for part in parts)


def judge(
    title: str, obstacle: str | None, disagreements: dict[str, str]
) -> tuple[str, str | None]:
    """Returns the verdict on a plan, and our explanation of what MaxText does with it.

    An `obstacle` is the reason for which we say that MaxText cannot run the plan.
    """
    if obstacle:
        verdict = "cannot run" if disagreements else "WRONG"
        return verdict, obstacle
    if not disagreements:
        return "agrees", None
    for known in KNOWN_DIFFERENCES:
        applies = all(word in title for word in known.title_words)
        if applies and disagreements.keys() <= known.measures:
            return "differs", known.reason
    return "WRONG", None


def main() -> None:
    """Prints the verdict on each plan, and exits with status 1 if we are wrong about any."""
    titles = [" ".join(line.split()) for line in PLANS.strip().splitlines()]
    titles = [title for title in titles if all(word in title for word in sys.argv[1:])]
    if not titles:
        sys.exit("No plan has all of these words.")
    verdicts: Counter[str] = Counter()
    with start_worker() as worker:
        for title in titles:
            plan = Plan.parse(title)
            obstacle = maxtext_obstacle(plan.setup, plan.cluster)
            disagreements = find_disagreements(worker, plan)
            verdict, explanation = judge(title, obstacle, disagreements)
            verdicts[verdict] += 1
            print(f"{verdict:<12}{title}", flush=True)
            for remark in [explanation, *disagreements.values()]:
                if remark:
                    print(" " * 14 + remark, flush=True)
    print(
        f"\nOf {len(titles)} plans, MaxText reads {verdicts['agrees']} as ours, runs "
        f"{verdicts['differs']} with a known difference, and cannot run "
        f"{verdicts['cannot run']}, as we say. We are wrong about {verdicts['WRONG']}."
    )
    sys.exit(1 if verdicts["WRONG"] else 0)


if __name__ == "__main__":
    main()
