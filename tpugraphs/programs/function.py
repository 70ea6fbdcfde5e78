"""A user's function, traced once, with what its `jax.jit` or `nnx.jit` says of its arguments.

Three things are counted here. An *argument* is one of the function's own, and may be a pytree. A
*leaf* is one of the leaves of all arguments. An *array* is a leaf that is traced, and not fixed.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.sharding import Sharding

from tpugraphs.base.errors import InputError
from tpugraphs.xla.internals import jaxprs

_NUMBER_TYPES = (bool, int, float, complex)
_TRACED_TYPES = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct, *_NUMBER_TYPES)


@jax.tree_util.register_static
@dataclass(frozen=True)
class _FixedOutput:
    """An output that is no array, such as the activation of an Equinox model that is returned."""

    value: Any


class Signature:
    """Converts between a function's arguments and the flat list of arrays that is traced.

    As under `jax.jit`, arrays and numbers are traced. Other leaves, such as text, are fixed, and so
    are the numbers in the `static` arguments.

    Attributes:
        donated: the positions of the arrays that a call uses up.
        changed: the positions of the arrays that a call updates in place.
        shardings: the shardings that the function asks for, by the array's position.
    """

    def __init__(self, args: tuple[Any, ...], static: Collection[int] = ()) -> None:
        self._structure: Any = jax.tree.structure(args)
        self._fixed_leaves: dict[int, Any] = {}  # The key is the position among all leaves.
        self._descriptions: list[Any] = []  # Each leaf has one, to check later arguments by.
        self._argument_of_array: list[int] = []
        arguments_with_leaves = set()
        for number, arg in enumerate(args):
            for leaf in jax.tree.leaves(arg):
                position = len(self._descriptions)
                is_static_number = number in static and type(leaf) in _NUMBER_TYPES
                if is_static_number or not isinstance(leaf, _TRACED_TYPES):
                    self._fixed_leaves[position] = leaf
                else:
                    self._argument_of_array.append(number)
                self._descriptions.append(self._describe(position, leaf))
                arguments_with_leaves.add(number)
        self._fixed_arguments = arguments_with_leaves - set(self._argument_of_array)
        self._first_uses = _first_uses(args)

        self.donated: list[int] = []
        self.changed: list[int] = []
        self.shardings: dict[int, Sharding] = {}

    @property
    def has_tied_weights(self) -> bool:
        """Whether the arguments hold the same Flax variable more than once."""
        return len(set(self._first_uses)) < len(self._first_uses)

    def arrays(self, args: tuple[Any, ...]) -> list[Any]:
        """Returns the traced leaves of the arguments, which must be like the original ones."""
        paths_and_leaves, structure = jax.tree.flatten_with_path(args)
        if self._structure != structure:
            raise InputError(
                "the arguments are structured differently from those that the layouts were "
                "chosen for. Make a new LayoutSpace for them."
            )
        for position, (path, leaf) in enumerate(paths_and_leaves):
            actual = self._describe(position, leaf)
            expected = self._descriptions[position]
            if actual != expected:
                raise InputError(
                    f"args{jax.tree_util.keystr(path)} is {actual}, but the layouts were "
                    f"chosen for {expected}. Make a new LayoutSpace for these arguments."
                )
        return self.traced_of([leaf for _, leaf in paths_and_leaves])

    def traced_of(self, by_leaf: Sequence[Any]) -> list[Any]:
        """Takes an item for each leaf, and returns those of the leaves that are traced."""
        return [item for position, item in enumerate(by_leaf) if position not in self._fixed_leaves]

    def arguments(self, arrays: Sequence[Any]) -> tuple[Any, ...]:
        """Returns the arguments that hold these arrays. Tied Flax variables are tied again."""
        args = self._unflattened(arrays, self._fixed_leaves)
        parts, structure = jax.tree.flatten(args, is_leaf=_is_variable)
        if self.has_tied_weights:
            parts = [parts[first_use] for first_use in self._first_uses]
        return jax.tree.unflatten(structure, parts)

    def dynamic(self, args: tuple[Any, ...]) -> list[Any]:
        """Returns the arguments as compiled code takes them.

        Those whose leaves are all fixed are left out, and any other fixed leaf becomes None.
        """
        blanked = self._unflattened(self.arrays(args), dict.fromkeys(self._fixed_leaves))
        return [arg for number, arg in enumerate(blanked) if number not in self._fixed_arguments]

    def donated_arguments(self) -> list[int]:
        """Returns the positions, among the `dynamic` arguments, of those that are donated whole."""
        donated_whole = set(self._argument_of_array)
        for position, number in enumerate(self._argument_of_array):
            if position not in self.donated:
                donated_whole.discard(number)
        positions = []
        for number in sorted(donated_whole):
            left_out_before = sum(fixed < number for fixed in self._fixed_arguments)
            positions.append(number - left_out_before)
        return positions

    def jit(self, function: Callable[..., Any], name: str = "call") -> Any:
        """Returns the function jitted in a flat form, under this name.

        It takes the traced arrays, and returns the outputs' leaves and then the updated arrays.
        """

        def call(*arrays: Any) -> list[Any]:
            args = self.arguments(arrays)
            outputs = _traceable(function(*args))
            arrays_after = self.traced_of(jax.tree.leaves(args))
            updates = [arrays_after[position] for position in self.changed]
            return [*jax.tree.leaves(outputs), *updates]

        call.__name__ = name
        return jax.jit(call, donate_argnums=self.donated)

    def on_devices(self, arrays: Sequence[Any]) -> list[Any]:
        """Puts the arrays where the function wants them, so that a timing includes no transfer."""
        return [
            jax.device_put(array, self.shardings.get(position))
            for position, array in enumerate(arrays)
        ]

    def to_spend(self, arrays: Sequence[Any]) -> list[Any]:
        """Returns the arrays, with a copy in place of each that a call would use up."""
        return [
            jnp.copy(array) if position in self.donated else array
            for position, array in enumerate(arrays)
        ]

    def _unflattened(self, arrays: Sequence[Any], fixed_leaves: dict[int, Any]) -> tuple[Any, ...]:
        remaining = iter(arrays)
        leaves = [
            fixed_leaves[position] if position in fixed_leaves else next(remaining)
            for position in range(len(self._descriptions))
        ]
        return jax.tree.unflatten(self._structure, leaves)

    def _describe(self, position: int, leaf: Any) -> Any:
        """Returns what must stay the same between calls: an array's type, or a fixed leaf."""
        if position in self._fixed_leaves or not isinstance(leaf, _TRACED_TYPES):
            return leaf
        array_type = jax.typeof(leaf)
        return f"{array_type.dtype}{list(array_type.shape)}"


class TracedFunction:
    """A function's jaxpr, and the means to turn a changed jaxpr back into such a function.

    Numbers are traced, except in the arguments that the function needs to be static. Those are
    found by trial, since a function that is not jitted does not say which they are.

    Attributes:
        signature: converts between the arguments and the traced arrays.
        jaxpr: takes the traced arrays, and returns the outputs' leaves and then the updated arrays.
    """

    signature: Signature
    jaxpr: ClosedJaxpr

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self._function = function
        self._output_structure: Any
        with_numbers = {number for number, arg in enumerate(args) if _holds_a_number(arg)}
        if type(function).__module__.startswith("equinox._jit"):
            # Equinox's `filter_jit` takes all that is no array to be static.
            self._trace(args, static=with_numbers)
            return
        try:
            self._trace(args, static=set())
        except Exception:
            if not with_numbers:
                raise
            self._trace_with_fewest_static(args, with_numbers)

    @property
    def jaxpr_without_updates(self) -> ClosedJaxpr:
        """The jaxpr of the function's own outputs, without the updated arrays."""
        return jaxprs.with_outputs(self.jaxpr, range(self._output_structure.num_leaves))

    def rebuilt(self, jaxpr: ClosedJaxpr) -> Callable[..., Any]:
        """Returns the function, jitted, with a jaxpr that computes the same in place of its own.

        The result has `lower`, and donates and updates what the function does.
        """
        signature = self.signature
        output_count = self._output_structure.num_leaves

        def pure(*dynamic: Any) -> Any:
            results = jaxpr_as_fun(jaxpr)(*jax.tree.leaves(dynamic))
            outputs = jax.tree.unflatten(self._output_structure, results[:output_count])
            if signature.changed:
                return outputs, results[output_count:]
            return outputs

        jitted = jax.jit(pure, donate_argnums=signature.donated_arguments(), inline=True)

        @wraps(self._function, updated=())
        def call(*args: Any) -> Any:
            outputs = jitted(*signature.dynamic(args))
            if signature.changed:
                outputs, updates = outputs
                arrays = signature.arrays(args)
                for position, update in zip(signature.changed, updates, strict=True):
                    arrays[position] = update
                _update_variables(args, signature.arguments(arrays))
            return _as_returned(outputs)

        vars(call)["lower"] = lambda *args: jitted.lower(*signature.dynamic(args))
        return call

    def _trace_with_fewest_static(self, args: tuple[Any, ...], candidates: set[int]) -> None:
        """Traces with all of these arguments static, and then frees each that need not be."""
        static = candidates
        self._trace(args, static)
        if len(candidates) == 1:  # Tracing without it has failed already.
            return
        for number in sorted(candidates):
            with suppress(Exception):
                self._trace(args, static - {number})
                static = static - {number}

    def _trace(self, args: tuple[Any, ...], static: set[int]) -> None:
        """Sets `signature` and `jaxpr`. If tracing fails, both stay as they were."""
        signature = Signature(args, static)
        changed: list[int] = []
        not_returned: list[int] = []  # These are changed, and are not among the outputs.

        def call(*arrays: Any) -> Any:
            traced_args = signature.arguments(arrays)
            outputs = _traceable(self._function(*traced_args))
            arrays_after = signature.traced_of(jax.tree.leaves(traced_args))
            input_ids = {id(array) for array in arrays}
            output_ids = {id(leaf) for leaf in jax.tree.leaves(outputs)}
            for position, array in enumerate(arrays_after):
                if id(array) not in input_ids:
                    changed.append(position)
                    if id(array) not in output_ids:
                        not_returned.append(position)
            return outputs, [arrays_after[position] for position in changed]

        jaxpr, (outputs, _) = jax.make_jaxpr(call, return_shape=True)(*signature.arrays(args))
        self.signature = signature
        self.jaxpr = jaxpr
        self._output_structure = jax.tree.structure(outputs)

        settings = jaxprs.jit_settings(jaxpr)
        if settings:
            signature.shardings = settings.shardings
            signature.donated = [] if signature.has_tied_weights else settings.donated
        if settings or not_returned:
            signature.changed = changed
        else:  # The function returns all that it updates.
            self.jaxpr = self.jaxpr_without_updates


def _holds_a_number(arg: Any) -> bool:
    return any(type(leaf) in _NUMBER_TYPES for leaf in jax.tree.leaves(arg))


def _is_variable(part: Any) -> bool:
    return isinstance(part, nnx.Variable)


def _first_uses(args: tuple[Any, ...]) -> list[int]:
    """Returns, for each Flax variable or other leaf, the position where it first appears.

    Only a variable counts as appearing twice, as tied weights do.
    """
    first_use_by_id: dict[int, int] = {}
    first_uses = []
    for position, part in enumerate(jax.tree.leaves(args, is_leaf=_is_variable)):
        if _is_variable(part):
            first_uses.append(first_use_by_id.setdefault(id(part), position))
        else:
            first_uses.append(position)
    return first_uses


def _traceable(outputs: Any) -> Any:
    """Wraps the leaves that are no arrays, so that a jitted function can return them."""
    return jax.tree.map(
        lambda leaf: leaf if isinstance(leaf, _TRACED_TYPES) else _FixedOutput(leaf), outputs
    )


def _as_returned(outputs: Any) -> Any:
    """Undoes `_traceable`."""
    parts, structure = jax.tree.flatten(outputs, lambda part: isinstance(part, _FixedOutput))
    leaves = [part.value if isinstance(part, _FixedOutput) else part for part in parts]
    return jax.tree.unflatten(structure, leaves)


def _update_variables(args: tuple[Any, ...], updated_args: tuple[Any, ...]) -> None:
    """Gives the caller's Flax variables the values of their updated copies."""
    old_parts = jax.tree.leaves(args, is_leaf=_is_variable)
    new_parts = jax.tree.leaves(updated_args, is_leaf=_is_variable)
    for old, new in zip(old_parts, new_parts, strict=True):
        if _is_variable(old):
            old.update_from_state(new)
