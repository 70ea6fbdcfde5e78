"""Has a script run in other processes as far as its step, and returns what was recorded there."""

import logging
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from tpugraphs.base.children import Child
from tpugraphs.base.errors import InputError
from tpugraphs.compiler.sources import target_of
from tpugraphs.hardware.placement import chip_coordinates
from tpugraphs.hardware.slices import Slice
from tpugraphs.scripts.guards import GUARDS, PYTHON_ALONE
from tpugraphs.scripts.messages import Recording
from tpugraphs.scripts.request import Request
from tpugraphs.scripts.script import Script, step_names
from tpugraphs.scripts.supervisor import supervise
from tpugraphs.xla.internals.absent import MOST_CPU_DEVICES

_ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "JAX_ENABLE_COMPILATION_CACHE": "false",
    "PYTHONUNBUFFERED": "1",  # The script is stopped abruptly, and what it printed must be out.
    "PYTHONDONTWRITEBYTECODE": "1",
    # These libraries would otherwise keep trying to reach their services.
    "HF_HUB_OFFLINE": "1",
    "WANDB_MODE": "disabled",
}

_log = logging.getLogger(__name__)


def record(script: Script, cluster: Slice) -> Recording:
    """Runs a script on stand-ins for the cluster's devices, and returns its step.

    Raises:
        InputError: if the script cannot be run, fails, or reaches no step.
    """
    if cluster.size > MOST_CPU_DEVICES:
        raise InputError(
            f"a script can run on at most {MOST_CPU_DEVICES:,} devices, and {cluster} would be "
            f"{cluster.size:,}. For more, write a function that builds the step."
        )
    path = str(script.path) if script.module else str(Path(script.path).expanduser())
    if not script.module and not Path(path).is_file():
        raise InputError("no such file. Check the path.")
    request = Request(
        path=path,
        is_module=script.module,
        args=list(script.args),
        step_names=step_names(script),
        guards=[*GUARDS, PYTHON_ALONE] if script.unguarded else list(GUARDS),
        target=target_of(cluster.device),
        places=_places(cluster),
        memory_bytes=cluster.device.memory_bytes,
    )
    recording = _recording_of(request, script.timeout)
    if recording.needs_no_overlay:
        _log.info("The script writes where another owner or group has files, so it starts again.")
        others = [guard for guard in request.guards if guard != "overlay"]
        recording = _recording_of(request._replace(guards=others), script.timeout)
    if recording.failure:
        raise InputError(recording.failure)
    return recording


def _recording_of(request: Request, seconds: float) -> Recording:
    with closing(Child(_ENVIRONMENT, is_heard=True)) as child:
        return Recording.model_validate_json(child.call(supervise, request, seconds))


def _places(cluster: Slice) -> list[tuple[int, tuple[int, ...], int]]:
    """Returns the slice, the chip's coordinates and the core of each device, in JAX's order."""
    coordinates = [[0]] * cluster.size
    if cluster.topology and cluster.size > cluster.slices:
        coordinates = chip_coordinates(replace(cluster, mesh=())).tolist()
    return [
        (
            number // cluster.linked_devices,
            (*chip, 0, 0)[:3],  # JAX gives three coordinates even on a flat slice.
            number % cluster.device.devices_per_chip,
        )
        for number, chip in enumerate(coordinates)
    ]
