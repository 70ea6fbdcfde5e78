"""Watches a script from inside its process, and stops it at its step."""

import gc
import os
import threading
from collections import Counter
from collections.abc import Sequence
from typing import Any, NoReturn

import jax

from tpugraphs.base.errors import InputError
from tpugraphs.compiler.pallas import describer
from tpugraphs.hardware.hosts import MEMORY_VARIABLE
from tpugraphs.scripts import savers
from tpugraphs.scripts.doubts import Doubts
from tpugraphs.scripts.messages import RecordedProgram, Recording
from tpugraphs.scripts.request import Channels, Request
from tpugraphs.scripts.steps import Call, StepFinder, argument_elements
from tpugraphs.scripts.whereabouts import users_line
from tpugraphs.xla.internals import hollow
from tpugraphs.xla.internals.absent import Target
from tpugraphs.xla.internals.disguise import Place, disguise
from tpugraphs.xla.internals.gradients import is_in_backward_pass
from tpugraphs.xla.internals.interception import Program, intercept

# A script that has run so many eager ops of backward passes trains that way, and never will jit.
_MOST_EAGER_BACKWARD_OPS = 2000


class Watcher:
    """Changes JAX for a script that has just imported it, and then observes the script's calls."""

    def __init__(self, request: Request, channels: Channels) -> None:
        self._channels = channels
        self._process = os.getpid()
        self._finder = StepFinder(request.step_names)
        self._has_chosen_step = bool(request.step_names)
        self._lock = threading.RLock()  # A data loader's threads call programs too.
        self._initialisation_bytes = 0
        self._eager_backward_ops = 0
        self._eager_gradient_line: str | None = None

        target = Target(*request.target)
        disguise(target, [Place(*place) for place in request.places], request.memory_bytes)
        self._doubts = Doubts(channels)
        hollow.install(on_read=self._doubts.note_read)
        savers.install()
        intercept(self._on_call, target.platform, describer)

    def _on_call(self, program: Program, arguments: Sequence[Any]) -> Call:
        """Sees a call that is about to be made, and ends the process if that completes the step."""
        with self._lock:
            call = self._finder.call_of(program, arguments)
            if os.getpid() != self._process:  # It is a data loader's forked worker.
                return call
            if is_in_backward_pass() and not self._has_chosen_step:
                self._note_eager_gradient()
            call.kept_bytes = self._bytes_beside(program, arguments)
            if not self._finder.has_started:
                self._initialisation_bytes = hollow.LEDGER.peak_bytes
            step = self._finder.see(call, arguments)
            if step:
                self._finish(step)
            return call

    def on_end(self) -> NoReturn:
        """Ends the process of a script that has run to its end."""
        try:
            self._finish(self._finder.at_end())
        except InputError as error:
            self._fail(str(error))

    def _bytes_beside(self, program: Program, arguments: Sequence[Any]) -> int:
        """Returns the size of the arrays on the first device that the program does not read."""
        if program.gradient and self._finder.counts[program] < 2:
            gc.collect()  # An array in a dead cycle would otherwise seem to be kept.
        read = {hollow.allocation_of(argument) for argument in program.read_among(arguments)}
        read_bytes = sum(allocation.counted_bytes for allocation in read if allocation)
        return hollow.LEDGER.alive_bytes - read_bytes

    def _note_eager_gradient(self) -> None:
        self._eager_backward_ops += 1
        self._eager_gradient_line = self._eager_gradient_line or users_line() or "its gradient"
        if self._eager_backward_ops > _MOST_EAGER_BACKWARD_OPS:
            self._fail("")

    def _fail(self, cause: str) -> NoReturn:
        if self._eager_gradient_line:
            cause = (
                f"takes its gradient op by op, at {self._eager_gradient_line}. The time of that "
                "depends on Python, and cannot be estimated. Put `jax.jit` around the function "
                f"that calls `grad`. {self._finder.seen()}"
            )
        self._channels.answer(Recording(failure=cause).model_dump_json())

    def _finish(self, step: list[Call]) -> NoReturn:
        first = step[0].program
        has_gradient = any(call.program.gradient for call in step)
        if self._eager_gradient_line and not has_gradient:
            self._fail("")
        recording = Recording(
            programs=_recorded(step),
            has_gradient=has_gradient,
            argument_elements=argument_elements(first),
            batch=_batch_of(first),
            initialisation_bytes=self._initialisation_bytes,
            memory_fraction=os.environ.get(MEMORY_VARIABLE),
            per_host_use=self._doubts.per_host_use,
            made_up_reads=self._doubts.made_up_reads,
        )
        self._channels.answer(recording.model_dump_json())


def _recorded(step: list[Call]) -> list[RecordedProgram]:
    counts = Counter(call.program for call in step)
    return [
        RecordedProgram(
            name=program.name,
            module=program.module(),
            header=program.header,
            devices=len(program.devices),
            calls=count,
            kept_bytes=max(call.kept_bytes for call in step if call.program is program),
        )
        for program, count in counts.items()
    ]


def _batch_of(program: Program) -> str | None:
    """Describes the argument that seems to be the batch.

    A step returns its state but not its data, and takes its data after any frozen weights. Of the
    arrays that share the last one's first axis, such as images and labels, the largest is named.
    """
    returned = {(result.shape, result.dtype) for result in program.result_shapes}
    data = [
        argument
        for argument in program.argument_shapes
        if argument.shape
        and (argument.shape, argument.dtype) not in returned
        and not _is_random_key(argument)
    ]
    if not data:
        return None
    batch = [argument for argument in data if argument.shape[0] == data[-1].shape[0]]
    largest = max(reversed(batch), key=lambda argument: argument.size)
    return f"{largest.dtype}[{','.join(map(str, largest.shape))}]"


def _is_random_key(argument: Any) -> bool:
    is_raw_key = argument.dtype == "uint32" and argument.shape[-1] in (2, 4)
    return is_raw_key or jax.numpy.issubdtype(argument.dtype, jax.dtypes.prng_key)
