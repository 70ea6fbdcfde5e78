"""Decides which of a script's calls make up one step.

A program that takes a gradient and applies it is a whole step. If it only returns the gradient, the
step lasts until that program is called with weights that have been updated. Without any gradient,
the step is the program that keeps repeating.
"""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tpugraphs.base.errors import InputError, first_few
from tpugraphs.base.text import counted
from tpugraphs.xla.internals.hollow import maker_of
from tpugraphs.xla.internals.interception import Program

# A program is taken to repeat without end once it has been called more often than a model has
# layers to initialise, or a few times while no new program has appeared for a while.
_CALLS_OF_AN_ENDLESS_LOOP = 256
_CALLS_OF_A_SLOW_LOOP = 3
_SECONDS_OF_A_SLOW_LOOP = 10
_MOST_ACCUMULATIONS = 1024  # A gradient that is taken more often than this is never applied.
_PROGRAMS_LISTED = 12


@dataclass(eq=False)
class Call:
    """One call of a program.

    Attributes:
        program: what was called.
        parents: the calls that made its hollow arguments.
        follows_gradient: whether it takes a gradient, or depends on a call that did.
        kept_bytes: the size of the other arrays on a device, once the watcher has counted them.
    """

    program: Program
    parents: list["Call"] = field(default_factory=list)
    follows_gradient: bool = False
    kept_bytes: int = 0


class StepFinder:
    """Is shown a script's calls in their order, and says when a step is complete.

    Args:
        names: the programs that the user has chosen as the step, if any.

    Attributes:
        counts: how often each program has been called, other than JAX's own.
        has_started: whether a call has been seen that may belong to the step.
    """

    def __init__(self, names: Sequence[str]) -> None:
        self.counts: Counter[Program] = Counter()
        self.has_started = False
        self._names = names
        self._latest: dict[Program, Call] = {}
        self._newest_program_time = time.monotonic()
        self._since_gradient: list[Call] = []
        self._watched_weights: list[int] = []

    def call_of(self, program: Program, arguments: Sequence[Any]) -> Call:
        """Returns a call, with its place among those since the first gradient."""
        makers = dict.fromkeys(map(maker_of, arguments)) if self._since_gradient else {}
        parents = [maker for maker in makers if maker]
        follows_gradient = any(parent.follows_gradient for parent in parents)
        return Call(program, parents, follows_gradient or _is_training(program))

    def see(self, call: Call, arguments: Sequence[Any]) -> list[Call] | None:
        """Takes in a call that is about to be made. Returns the step's calls if they are known."""
        program = call.program
        if not program.is_jaxs_own or program.name in self._names:
            if program not in self.counts:
                self._newest_program_time = time.monotonic()
            self.counts[program] += 1
            self._latest[program] = call
        if self._names:
            return self._named_step(call)
        if self._since_gradient:
            return self._step_of_several(call, arguments)
        if _is_training(program):
            return self._start_at_gradient(call)
        return self._repeating_step() if self._is_looping(program) else None

    def at_end(self) -> list[Call]:
        """Returns the step of a script that has ended, or raises an error that lists its calls."""
        if self._since_gradient:
            return self._calls_up_to_update()
        if self._names:
            missing = [name for name in self._names if name not in self._latest_by_name()]
            raise InputError(f"never called a program named {missing[0]}. {self.seen()}")
        if max(self.counts.values(), default=0) > 1:
            return self._repeating_step()
        raise InputError(f"ended, and no program took a gradient or repeated. {self.seen()}")

    def seen(self) -> str:
        """Returns sentences that list the programs so far, and say how to choose one."""
        calls_by_name: Counter[str] = Counter()
        for program, count in self.counts.items():
            calls_by_name[program.name] += count
        if not calls_by_name:
            return "It called no function of its own that has `jax.jit`."
        listed = [f"{name} ({counted(count, 'call')})" for name, count in calls_by_name.items()]
        return (
            f"It called these: {first_few(listed, _PROGRAMS_LISTED)}. Choose with --step NAME (in "
            "Python, step=)."
        )

    def _latest_by_name(self) -> dict[str, Call]:
        return {program.name: call for program, call in self._latest.items()}

    def _named_step(self, call: Call) -> list[Call] | None:
        """Collects the calls of the named programs, until each has been called."""
        if call.program.name not in self._names:
            return None
        self.has_started = True
        self._since_gradient.append(call)
        called = {earlier.program.name for earlier in self._since_gradient}
        return self._since_gradient if called.issuperset(self._names) else None

    def _start_at_gradient(self, call: Call) -> list[Call] | None:
        self.has_started = True
        self._since_gradient = [call]
        self._watched_weights = _largest_trained_weights(call.program)
        gradient = call.program.gradient
        assert gradient is not None
        return [call] if gradient.is_applied or not self._watched_weights else None

    def _step_of_several(self, call: Call, arguments: Sequence[Any]) -> list[Call] | None:
        first = self._since_gradient[0]
        if _is_same_function(call.program, first.program):
            makers = [maker_of(arguments[number]) for number in self._watched_weights]
            is_updated = any(maker and maker.follows_gradient for maker in makers)
            if is_updated or self.counts[call.program] > _MOST_ACCUMULATIONS:
                return self._calls_up_to_update()
        self._since_gradient.append(call)
        return None

    def _calls_up_to_update(self) -> list[Call]:
        """Returns the calls that lead from the first gradient to new weights.

        That leaves out whatever else the script does between two steps, such as an evaluation.
        """
        first = self._since_gradient[0]
        assert first.program.gradient is not None
        shapes = first.program.gradient.result_shapes - {()}
        needed = {
            call
            for call in self._since_gradient
            if call.follows_gradient
            and not _is_training(call.program)
            and not shapes.isdisjoint(result.shape for result in call.program.new_result_shapes)
        }
        if not needed:
            return [first]
        for call in reversed(self._since_gradient):
            if call in needed:
                needed.update(call.parents)
        return [call for call in self._since_gradient if call in needed]

    def _is_looping(self, program: Program) -> bool:
        calls = self.counts[program]
        has_waited = time.monotonic() - self._newest_program_time > _SECONDS_OF_A_SLOW_LOOP
        return calls >= _CALLS_OF_AN_ENDLESS_LOOP or (calls >= _CALLS_OF_A_SLOW_LOOP and has_waited)

    def _repeating_step(self) -> list[Call]:
        """Returns the latest call of the repeated program that has been given the most data."""
        repeated = [program for program, count in self.counts.items() if count > 1]
        busiest = max(repeated, key=lambda it: self.counts[it] * argument_elements(it))
        return [self._latest[busiest]]


def argument_elements(program: Program) -> int:
    """Returns how many numbers a program's arguments hold, other than its scalars."""
    return sum(argument.size for argument in program.argument_shapes if argument.shape)


def _is_training(program: Program) -> bool:
    """Says whether a program takes a gradient. That of a function of scalars does not count."""
    gradient = program.gradient
    return gradient is not None and (bool(gradient.weights) or program.has_large_arrays)


def _is_same_function(program: Program, other: Program) -> bool:
    """Says whether two programs are one function. Other shardings make JAX lower it anew."""
    same_count = len(program.argument_shapes) == len(other.argument_shapes)
    return program.name == other.name and same_count and program.gradient is not None


def _largest_trained_weights(program: Program) -> list[int]:
    """Returns the numbers of the largest arguments whose gradient the program may return.

    Smaller ones would mislead. The statistics of a batch norm change with every microbatch.
    """
    assert program.gradient is not None
    arguments = program.argument_shapes
    shapes = program.gradient.result_shapes
    trained = [number for number in program.gradient.weights if arguments[number].shape in shapes]
    largest = max((arguments[number].size for number in trained), default=0)
    return [number for number in trained if arguments[number].size == largest]
