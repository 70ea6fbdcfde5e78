"""Saves and restores all that a run needs in order to go on.

Each process saves its history table, and a copy of the rest of the state, in a folder of its own.
So hosts need no shared disk, and a save waits for no other process.
"""

import hashlib
import json
import logging
import shutil
import uuid
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import safetensors.numpy
from jax import Array

from tpugraphs.base.arrays import AnyArray
from tpugraphs.base.errors import InputError
from tpugraphs.base.files import make_folder, write_atomically, writing
from tpugraphs.gnn import hosts
from tpugraphs.gnn.log import MetricsLog
from tpugraphs.gnn.optimising import initial_optimiser_state
from tpugraphs.gnn.task import Snapshot, Task
from tpugraphs.gnn.weights import Weights

_FOLDER_NAME = "checkpoints"
_STATE_FILE = "state.safetensors"
_CHECKSUM_FILE = "state.sha256"
_LAST_FINITE_KEY = "sound"  # Checkpoints store `RunState.last_finite` under this name.
# A process can die one save behind the others, so the save before the last must still be there.
_SAVES_KEPT = 2
_log = logging.getLogger(__name__)


@dataclass
class RunState:
    """The state of a run between two steps.

    Attributes:
        step: how many steps have been taken. This is also the sampler's whole position.
        weights: the weights after those steps.
        moments: the optimiser's state.
        last_finite: the last weights whose loss was finite.
        best: the weights with the lowest validation error, if any have been validated.
    """

    step: int
    weights: Weights
    moments: optax.OptState
    last_finite: Snapshot
    best: Snapshot | None = None


class Checkpoints:
    """This process's checkpoints of one run, each in a folder that is named after its step."""

    def __init__(self, run_folder: Path) -> None:
        self._folder = run_folder.absolute() / _FOLDER_NAME / f"process-{jax.process_index()}"

    def save(self, state: RunState, task: Task[Any], log: MetricsLog) -> None:
        """Writes a checkpoint of the state's step, and removes the oldest ones.

        Arrays are stored under `group/name`. All that is no array is stored as the bytes of a JSON
        text, under `facts/json`.
        """
        snapshots = {_LAST_FINITE_KEY: state.last_finite}
        if state.best:
            snapshots["best"] = state.best

        facts: dict[str, Any] = {"log": log.state()}
        on_device = {"weights": state.weights, "moments": _leaves_by_name(state.moments)}
        for name, snapshot in snapshots.items():
            facts[name] = [snapshot.step, snapshot.error]
            on_device[name] = snapshot.weights
        groups = jax.device_get(hosts.local_copy(on_device))
        groups["table"] = task.state()

        arrays = {}
        for group, members in groups.items():
            for name, array in members.items():
                arrays[f"{group}/{name}"] = array
        arrays["facts/json"] = np.frombuffer(json.dumps(facts).encode(), np.uint8)
        write_checkpoint(self._folder / str(state.step), arrays)
        self._keep_only(self.steps()[-_SAVES_KEPT:])

    def restore(self, task: Task[Any], log: MetricsLog) -> RunState | None:
        """Returns the last state that every process saved, or None if there is none.

        The task and the log are put back to that step too, and later checkpoints are removed.
        """
        steps_by_process = hosts.gather([self.steps()])
        common_steps = set.intersection(*map(set, steps_by_process))
        step = max(common_steps, default=0)
        state = hosts.together(lambda: self._read(step, task, log) if step else None)
        self._keep_only([saved for saved in self.steps() if saved <= step])
        if state:
            _log.info("Resuming at step %d.", step)
        return state

    def steps(self) -> list[int]:
        """Returns the steps of which this process has a whole checkpoint, in order."""
        return sorted(int(path.name) for path in self._folder.glob("*") if path.name.isdecimal())

    def discard(self) -> None:
        """Removes all of this process's checkpoints, and the folders that this leaves empty."""
        self._keep_only([])
        with suppress(OSError):  # There is no folder, or another process has yet to empty it.
            self._folder.rmdir()
            self._folder.parent.rmdir()

    def _read(self, step: int, task: Task[Any], log: MetricsLog) -> RunState:
        groups: dict[str, Any] = defaultdict(dict)
        for key, array in read_checkpoint(self._folder / str(step)).items():
            group, _, name = key.partition("/")
            groups[group][name] = array
        facts = json.loads(groups["facts"]["json"].tobytes())
        weights = groups["weights"]

        # Only the leaves of the optimiser's state are stored. A blank state gives their structure.
        blank_moments = initial_optimiser_state(task.objective, weights)
        leaves = [groups["moments"][name] for name in _leaves_by_name(blank_moments)]
        moments = jax.tree.unflatten(jax.tree.structure(blank_moments), leaves)

        task.restore(groups["table"])
        log.restore(facts["log"])
        last_finite = Snapshot(jax.device_put(groups[_LAST_FINITE_KEY]), *facts[_LAST_FINITE_KEY])
        best = None
        if "best" in facts:
            best = Snapshot(jax.device_put(groups["best"]), *facts["best"])
        return RunState(step, weights, moments, last_finite, best)

    def _keep_only(self, steps: list[int]) -> None:
        """Removes the checkpoints of all other steps, and whatever a killed save left behind."""
        for path in list(self._folder.glob("*")):
            if path.name.isdecimal() and int(path.name) in steps:
                continue
            # The folder is renamed first, so that a half-deleted checkpoint is never read.
            renamed = path.rename(path.with_name(f"old-{uuid.uuid4().hex}"))
            shutil.rmtree(renamed, ignore_errors=True)


def write_checkpoint(folder: Path, arrays: dict[str, AnyArray]) -> None:
    """Writes the arrays and their checksum into a new folder.

    The folder has another name until it is complete, so a checkpoint is either whole or absent.
    """
    content = safetensors.numpy.save(arrays)
    checksum = hashlib.sha256(content).hexdigest()
    unfinished = folder.with_name(f"{folder.name}.tmp")
    make_folder(unfinished)
    write_atomically(unfinished / _STATE_FILE, content)
    write_atomically(unfinished / _CHECKSUM_FILE, checksum.encode())
    with writing(folder):
        unfinished.rename(folder)


def read_checkpoint(folder: Path) -> dict[str, AnyArray]:
    """Returns the arrays of a checkpoint, after checking them against its checksum."""
    try:
        content = (folder / _STATE_FILE).read_bytes()
        checksum = (folder / _CHECKSUM_FILE).read_text().strip()
        if hashlib.sha256(content).hexdigest() != checksum:
            raise ValueError("its checksum differs")
    except (OSError, ValueError) as error:
        raise InputError(
            f"{folder}: is damaged ({error}). Delete that folder, and --resume goes back to the "
            "checkpoint before it."
        ) from error
    return safetensors.numpy.load(content)


def _leaves_by_name(moments: optax.OptState) -> dict[str, Array]:
    """Names each leaf by its path, so that a checkpoint outlives changes in the leaves' order."""
    leaves = jax.tree.leaves_with_path(moments)
    return {jax.tree_util.keystr(path, simple=True, separator=":"): leaf for path, leaf in leaves}
