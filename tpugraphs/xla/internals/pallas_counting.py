"""Counts a Pallas kernel's work from its grid, its blocks and its body.

The count is an abstract interpretation of the kernel's jaxpr. Scalar arithmetic on integers is
really run, in NumPy and for all points of the grid at once. That tells which branches each point
takes, and when a block has to be fetched. Arithmetic on arrays is only counted.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from jax.extend.core import JaxprEqn

from tpugraphs.xla.internals.jaxprs import (
    AnyJaxpr,
    bodies_of,
    inner_jaxpr,
    interpret,
    shape_of_atom,
)
from tpugraphs.xla.internals.pallas import Call, loop_invariant
from tpugraphs.xla.pallas_cost import BlockMatmul, PallasCost

# A variable's value is an integer or an array of them over the grid, a `_Table`, or None if it is
# not known. An array has size 1 along each axis of the grid that it does not depend on.
_Value: TypeAlias = Any
_Runs: TypeAlias = np.ndarray | int  # How often each point of the grid reaches some code.

_MOST_LOOP_ROUNDS = 512  # A `while` loop that runs longer is taken to have no known count.
_MOST_GRID_POINTS = 1 << 22  # Comparing the blocks of more steps would take too much memory.

# These compute JAX's primitives on scalars, for all points of the grid at once.
_SCALAR_RULES: dict[str, Callable[..., _Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "eq": operator.eq,
    "ne": operator.ne,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "min": np.minimum,
    "max": np.maximum,
    "sign": np.sign,
    "rem": np.fmod,
    # Integer division rounds towards zero. A divisor of 0 counts as 1.
    "div": lambda dividend, divisor: np.trunc(dividend / np.where(divisor, divisor, 1)).astype(int),
    "select_n": lambda index, *cases: np.choose(np.asarray(index, int), cases),
    "convert_element_type": lambda value: np.asarray(value, int),
}
_TRANSCENDENTAL = {
    "cos",
    "div",
    "erf",
    "exp",
    "exp2",
    "log",
    "log1p",
    "logistic",
    "pow",
    "rsqrt",
    "sin",
    "sqrt",
    "tanh",
}
# These primitives only name, load or store values, which happens beside the arithmetic.
_FREE = {
    "broadcast_in_dim",
    "concatenate",
    "get",
    "iota",
    "repeat",
    "reshape",
    "slice",
    "squeeze",
    "swap",
    "tile",
}


class _Table(NamedTuple):
    """A reference to scalar memory whose contents are known. Its axes are not the grid's."""

    values: np.ndarray


def count_cost(call: Call) -> PallasCost:
    """Returns the work of one call of a kernel. An axis of unknown size counts as one step."""
    mapping = call.params["grid_mapping"]
    grid = tuple(size or 1 for size in call.grid)
    semantics = getattr(call.params["compiler_params"], "dimension_semantics", None)
    cost = PallasCost(
        steps=prod(grid),
        is_parallel=bool(mapping.vmapped_dims) or "parallel" in str(semantics).lower(),
        has_unknown_count=None in call.grid,
    )

    grid_indices = np.ix_(*map(np.arange, grid))
    # The kernel's `program_id` does not see the axes that `vmap` has added to the grid.
    program_ids = [
        indices for axis, indices in enumerate(grid_indices) if axis not in mapping.vmapped_dims
    ]
    tables = [None if table is None else _Table(table) for table in call.tables]
    _Interpreter(cost, program_ids).run(call.params["jaxpr"], tables, runs=1)

    arrays = [*call.inputs, *call.results]
    for position, (block, array) in enumerate(zip(mapping.block_mappings, arrays, strict=True)):
        uncounted = _Interpreter(PallasCost(), program_ids)
        block_index = uncounted.run(block.index_map_jaxpr, [*grid_indices, *tables], runs=1)
        block_bytes = min(prod(block.block_aval.shape), array.size) * array.dtype.itemsize
        transfers = _block_transfers(block_index, grid)
        if position < mapping.num_inputs:
            cost.read_bytes += block_bytes * transfers
            cost.fetches = max(cost.fetches, transfers)
        else:
            cost.written_bytes += block_bytes * transfers
    return cost


def _block_transfers(block_index: list[_Value], grid: tuple[int, ...]) -> int:
    """Returns how often an array's block moves between main memory and the chip.

    A block stays on the chip for as long as its index does not change from step to step.

    Args:
        block_index: for each axis of the array, the block's index at each point of the grid.
        grid: the size of each axis of the grid, of which the last changes fastest.
    """
    if any(index is None for index in block_index):
        return prod(grid)

    # The inner axes that the index does not depend on never change the block.
    varying_shape = np.broadcast_shapes(*map(np.shape, block_index), (1,) * len(grid))
    varying_axes = [axis for axis, size in enumerate(varying_shape) if size > 1]
    outer_grid = grid[: varying_axes[-1] + 1] if varying_axes else ()
    outer_steps = prod(outer_grid)
    if outer_steps > _MOST_GRID_POINTS:
        return outer_steps

    shape = outer_grid + (1,) * (len(grid) - len(outer_grid))
    flat_indices = [np.broadcast_to(index, shape).ravel() for index in block_index]
    index_by_step = np.array(flat_indices).reshape(-1, outer_steps)  # [array's axes, outer steps]
    has_changed = np.diff(index_by_step, axis=1).any(axis=0)
    return 1 + int(has_changed.sum())


class _Interpreter:
    """Runs a jaxpr for all points of a grid at once, and adds its work on arrays to a cost.

    Like the rule of `jaxprs.interpret`, each method returns the values of as many outputs as it
    knows. An empty list therefore means that none is known.
    """

    def __init__(self, cost: PallasCost, program_ids: Sequence[np.ndarray]) -> None:
        self._cost = cost
        self._program_ids = program_ids

    def run(self, closed: AnyJaxpr, inputs: Sequence[_Value], runs: _Runs) -> list[_Value]:
        """Counts a jaxpr's work, given the values of its first inputs, and returns its outputs."""
        known = zip(inner_jaxpr(closed).invars, inputs, strict=False)
        return interpret(closed, known, partial(self._run_equation, runs=runs))

    def _run_equation(
        self, equation: JaxprEqn, operands: list[_Value], runs: _Runs
    ) -> list[_Value]:
        primitive = equation.primitive.name
        params = equation.params
        if primitive == "program_id":
            return [self._program_ids[params["axis"]]]
        if primitive == "num_programs":
            return [self._program_ids[params["axis"]].size]
        if primitive == "cond":
            return self._run_cond(params["branches"], operands[0], operands[1:], runs)
        if primitive == "while":
            self._run_while(params, operands, runs)
            return []
        if primitive == "scan":
            self.run(params["jaxpr"], loop_invariant(equation, operands), runs * params["length"])
            return []
        bodies = bodies_of(equation)
        if bodies:
            return self.run(bodies[0], operands, runs)
        return self._run_primitive(equation, operands, runs)

    def _run_primitive(
        self, equation: JaxprEqn, operands: list[_Value], runs: _Runs
    ) -> list[_Value]:
        """Computes an equation on scalars, or counts one on arrays."""
        primitive = equation.primitive.name
        shapes = [shape_of_atom(atom) for atom in (*equation.outvars, *equation.invars)]
        if primitive == "get" and not shapes[0] and isinstance(operands[0], _Table):
            return _read_table(equation, operands)
        if not any(shapes):
            return _compute_scalar(equation, operands)
        if equation.outvars and primitive not in _FREE:
            total_runs = float(np.mean(runs)) * self._cost.steps
            self._count(equation, shapes, total_runs)
        return []

    def _count(self, equation: JaxprEqn, shapes: list[tuple[int, ...]], total_runs: float) -> None:
        """Adds the work of an equation on arrays. `shapes` has its outputs, then its operands."""
        primitive = equation.primitive.name
        if primitive == "dot_general":
            matmul, batch = _matmul_and_batch(equation)
            self._cost.matmuls[matmul] += total_runs * batch
        elif primitive in _TRANSCENDENTAL:
            self._cost.transcendental_ops += total_runs * prod(shapes[0])
        else:
            self._cost.vector_ops += total_runs * max(map(prod, shapes))

    def _run_cond(
        self, branches: Sequence[AnyJaxpr], index: _Value, operands: list[_Value], runs: _Runs
    ) -> list[_Value]:
        """Counts each branch for the points of the grid that take it."""
        if index is None:  # As outside a kernel, the branch with the most to do counts.
            busiest = max(branches, key=lambda branch: self._amount_of_work(branch, operands, runs))
            self.run(busiest, operands, runs)
            return []

        index = np.clip(np.asarray(index, int), 0, len(branches) - 1)
        outputs_by_branch = [
            self.run(branch, operands, runs * (index == number))
            for number, branch in enumerate(branches)
        ]
        outputs = []
        for cases in zip(*outputs_by_branch, strict=True):
            is_known = all(case is not None for case in cases)
            outputs.append(np.choose(index, cases) if is_known else None)
        return outputs

    def _amount_of_work(
        self, branch: AnyJaxpr, operands: list[_Value], runs: _Runs
    ) -> tuple[float, float]:
        """Returns a branch's number of matmuls and of vector operations, and adds to no cost."""
        trial = PallasCost(steps=self._cost.steps)
        _Interpreter(trial, self._program_ids).run(branch, operands, runs)
        return sum(trial.matmuls.values()), trial.vector_ops

    def _run_while(self, params: Mapping[str, Any], operands: list[_Value], runs: _Runs) -> None:
        """Counts a loop round by round, until it has ended at every point of the grid."""
        first_body_constant = params["cond_nconsts"]
        first_carried = first_body_constant + params["body_nconsts"]
        cond_constants = operands[:first_body_constant]
        body_constants = operands[first_body_constant:first_carried]
        carried = operands[first_carried:]

        is_running = np.asarray(runs) > 0
        for _ in range(_MOST_LOOP_ROUNDS):
            (goes_on,) = self.run(params["cond_jaxpr"], cond_constants + carried, runs=0)
            if goes_on is not None:
                is_running = is_running & goes_on
                if not is_running.any():
                    return
            carried = self.run(params["body_jaxpr"], body_constants + carried, runs * is_running)
            if goes_on is None:  # The condition depends on data, so this round is the last.
                break
        self._cost.has_unknown_count = True


def _read_table(get: JaxprEqn, operands: list[_Value]) -> list[_Value]:
    """Returns the scalar that a `get` reads from a known table, if its position is known too."""
    table, *index_leaves = operands
    table_shape = shape_of_atom(get.invars[0])
    try:
        (indexer,) = get.params["tree"].unflatten(index_leaves)
        return [table.values.take(np.ravel_multi_index(indexer.indices, table_shape, "clip"))]
    except (TypeError, ValueError, AttributeError):  # An index is unknown, or is not a plain one.
        return []


def _compute_scalar(equation: JaxprEqn, operands: list[_Value]) -> list[_Value]:
    """Returns the result of an equation on scalars, if it is an integer that can be known."""
    rule = _SCALAR_RULES.get(equation.primitive.name)
    if rule is None or any(value is None for value in operands):
        return []
    result_aval: Any = equation.outvars[0].aval
    is_integer = result_aval.dtype.kind in "iub"
    return [rule(*operands)] if is_integer else []


def _matmul_and_batch(dot_general: JaxprEqn) -> tuple[BlockMatmul, int]:
    """Returns the product that a `dot_general` computes, and how many of those its batch has."""
    avals: list[Any] = [operand.aval for operand in dot_general.invars]
    left, right = avals
    (contracting_axes, _), (batch_axes, _) = dot_general.params["dimension_numbers"]
    k = prod(left.shape[axis] for axis in contracting_axes)
    batch = prod(left.shape[axis] for axis in batch_axes)
    m = prod(left.shape) // max(1, k * batch)
    n = prod(right.shape) // max(1, k * batch)
    wider_dtype = max(left.dtype, right.dtype, key=lambda dtype: dtype.itemsize)
    return BlockMatmul(wider_dtype.name, m, k, n), batch
