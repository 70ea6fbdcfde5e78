"""The simplest ways to predict a step, beside which the time model is judged."""

from collections.abc import Sequence
from statistics import median

import numpy as np

from benchmarks.published.model_steps import ModelStep
from benchmarks.published.rows import PublishedStep
from benchmarks.published.steps import Step
from benchmarks.step_folds import Fold
from tpugraphs.programs.transformer.setup import TYPES


def seconds_at_peak(step: PublishedStep) -> float:
    """Returns the time from which both rules of thumb start.

    A language model's training does 6 FLOPs for each token and each weight that it meets, and
    attention, at the peak rate of bfloat16. Its decoding reads all weights and the whole cache
    once, at the peak bandwidth. The row of any other model states its FLOPs, as a utilisation.
    """
    if isinstance(step, ModelStep):
        return step.mfu * step.step_seconds
    assert isinstance(step, Step)
    model = step.transformer
    device = step.cluster.device
    devices = step.chips * device.devices_per_chip
    tokens = step.global_batch * step.seq_len
    if step.kind == "decode":
        cached = 2 * model.layers * model.kv_heads * model.head_dim * tokens
        read_bytes = (model.parameters + cached) * np.dtype(TYPES[step.weight_dtype]).itemsize
        return read_bytes / devices / device.memory_bandwidth
    only_looked_up = 0 if model.tied_embeddings else model.vocab * model.d_model
    attention = model.layers * model.heads * model.head_dim * step.seq_len
    flops = 6 * tokens * (model.active_parameters - only_looked_up + attention)
    return flops / devices / device.matrix_flops


def seconds_at_usual_utilisation(step: Step, steps: Sequence[Step], fold: Fold) -> float:
    """Returns the time at the median utilisation of the like steps that the fold allows.

    Those are of the same job, and if possible on the same device in the same precision. The result
    is NaN if the fold leaves no step of that job.
    """
    others = [other for other in steps if other.kind == step.kind and fold(step, other)]
    if step.is_plain and step.kind == "train":
        others = [other for other in others if other.is_plain]
    if not others:
        return float("nan")
    hardware = (step.device, step.compute_dtype)
    alike = [other for other in others if (other.device, other.compute_dtype) == hardware]
    utilisations = [seconds_at_peak(other) / other.step_seconds for other in alike or others]
    return seconds_at_peak(step) / median(utilisations)
