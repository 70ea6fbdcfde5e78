"""Joins the other processes of a training job that runs on several hosts."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tpugraphs.base.errors import InputError
from tpugraphs.cli import output
from tpugraphs.cli.options import flag, option

# JAX aborts the others when process 0 leaves, so they get this long to give their own message.
_GRACE_SECONDS = 2
_STDOUT = 1
_STDERR = 2


@dataclass
class Processes:
    """The flags for several hosts. All but the first go to `jax.distributed.initialize`."""

    distributed: bool = flag("Train together with the other hosts of a TPU, Slurm or MPI job.")
    coordinator_address: str | None = option(
        "HOST:PORT", "Give the address of process 0, if JAX cannot detect the job."
    )
    num_processes: int | None = option(
        "N", "Give the number of processes in the job, if JAX cannot detect it.", min=1
    )
    process_id: int | None = option(
        "K", "Give this process's number, from 0, if JAX cannot detect it.", min=0
    )
    local_device_ids: str | None = option(
        "I,J", "Use these GPUs in this process, as in 0,1. Under Slurm or MPI, the default is one."
    )
    cluster_detection_method: str | None = option(
        "NAME", "Name the method by which JAX detects the job, or write deactivate for none."
    )

    @contextmanager
    def joined(self) -> Iterator[None]:
        """Runs the block as one process of a job, or alone if none of the flags is given."""
        arguments = dict(vars(self))
        del arguments["distributed"]
        if not self.distributed and all(value is None for value in arguments.values()):
            yield
            return
        import jax

        _initialize(arguments)
        # Gloo reports its connections on standard output, which is for results.
        real_stdout = os.dup(_STDOUT)
        os.dup2(_STDERR, _STDOUT)
        try:
            output.notice(
                f"Process {jax.process_index()} of {jax.process_count()} has "
                f"{jax.local_device_count()} of the job's {jax.device_count()} devices."
            )
            yield
        except Exception as error:
            status = output.report_failure(error)
            if jax.process_index() == 0:
                time.sleep(_GRACE_SECONDS)
            # An orderly exit would wait five minutes for processes that may never come.
            os._exit(status)
        finally:
            os.dup2(real_stdout, _STDOUT)
            os.close(real_stdout)


def _initialize(arguments: dict[str, Any]) -> None:
    """Checks the flags' values, and passes them to `jax.distributed.initialize`."""
    import jax

    address = arguments["coordinator_address"]
    if address is not None and not address.rpartition(":")[2].isdecimal():
        raise InputError(f"--coordinator-address {address}: write HOST:PORT, such as node1:8476.")
    ids = arguments["local_device_ids"]
    if ids is not None:
        if not re.fullmatch(r"[0-9]{1,4}(,[0-9]{1,4})*", ids):
            raise InputError(f"--local-device-ids {ids}: write numbers and commas, such as 0,1.")
        arguments = arguments | {"local_device_ids": [int(number) for number in ids.split(",")]}
    try:
        jax.distributed.initialize(**arguments)
    except ValueError as error:
        raise InputError(
            f"cannot join the other processes ({error}). Outside a TPU, Slurm or MPI job, give "
            "--coordinator-address, --num-processes and --process-id."
        ) from error
