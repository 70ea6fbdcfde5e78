"""Keeps what timed kernels have taught the shipped model, before it learned from any step.

The kernels' measurements are too large for the repository. With this file in their place, anyone
can fit the steps again, in any fold. It holds only each device's roofline, and how firmly the
kernels hold it. Steps change neither networks nor neighbours, so those are the shipped model's.
"""

import io
from dataclasses import replace
from functools import cache

import numpy as np

from benchmarks.published.tables import FOLDER
from tpugraphs.assumptions.table import default_assumptions, fitted_parameters
from tpugraphs.base.files import write_atomically
from tpugraphs.hardware.roofline import Roofline
from tpugraphs.timing.learning import storage
from tpugraphs.timing.learning.steps import KernelFit
from tpugraphs.timing.time_model import PRETRAINED

_PATH = FOLDER / "kernel_fit.npz"


def write_kernel_fit(fit: KernelFit) -> None:
    """Stores the fit of one platform's devices, and keeps those of the others."""
    arrays = _read_arrays()
    for name, model in fit.models.items():
        arrays[f"{name}/roofline"] = model.roofline.logs
        arrays[f"{name}/programs"] = np.array(model.programs)
    for name, information in fit.information.items():
        arrays[f"{name}/information"] = information
    content = io.BytesIO()
    np.savez_compressed(content, allow_pickle=False, **arrays)
    write_atomically(_PATH, content.getvalue())


@cache
def read_kernel_fit(platform: str) -> KernelFit:
    """Returns the shipped models of a platform, as they were before they learned from steps."""
    arrays = _read_arrays()
    taught_by_kernels = fitted_parameters(platform, "kernels")
    models = {}
    information = {}
    for name, shipped in storage.read(PRETRAINED).items():
        if shipped.platform != platform or f"{name}/roofline" not in arrays:
            continue
        fitted = {key: getattr(shipped.assumptions, key) for key in taught_by_kernels}
        models[name] = replace(
            shipped,
            roofline=Roofline(arrays[f"{name}/roofline"]),
            assumptions=replace(default_assumptions(platform), **fitted),
            programs=int(arrays[f"{name}/programs"]),
            steps=None,
        )
        if f"{name}/information" in arrays:
            information[name] = arrays[f"{name}/information"]
    return KernelFit(models, information)


def _read_arrays() -> dict[str, np.ndarray]:
    with np.load(_PATH) as arrays:
        return dict(arrays)
