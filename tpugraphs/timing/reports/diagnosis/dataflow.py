"""Finds which op computes what another reads, through tuples, fusions, loops and branches."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache

from tpugraphs.xla.computations import depth_first
from tpugraphs.xla.kernels import FREE, Kernel, Schedule
from tpugraphs.xla.program import Op

# A result may be a tuple of arrays. One of them is named by its op and its number, or `leaf`.
_Array = tuple[Op, int]
_OpTest = Callable[[Op], bool]


def _any_op(op: Op) -> bool:
    return True


class Dataflow:
    """A graph of the ops that compute something, and of the program's arguments and constants.

    In a schedule, an op's operand is often only another name for an array: an element of a tuple,
    a loop's parameter, or a fusion's result. The edges of this graph skip all such names.

    Attributes:
        kernels: the first kernel that computes each op.
        producers: returns the ops that may have computed an array, given its op and its leaf.
        inputs: for each op, the ops whose results it reads.
        users: for each op, the ops that read its result.
        results: for each of the program's results, the ops that may have computed it.
    """

    def __init__(self, schedule: Schedule) -> None:
        kernels = list(schedule.walk())
        self.kernels: dict[Op, Kernel] = {}
        for kernel in reversed(kernels):  # An earlier kernel overwrites a later one.
            for op in kernel.body:
                if op.opcode not in FREE:
                    self.kernels[op] = kernel
        self._writers = {op: kernel for kernel in kernels for op in kernel.writes}
        self._callers = _callers_by_parameter(kernels)
        self.producers = cache(self._producers)

        self.inputs: dict[Op, list[Op]] = defaultdict(list)
        self.users: dict[Op, list[Op]] = defaultdict(list)
        for op in reversed(self.kernels):
            producers = (producer for operand in op.operands for producer in self.behind(operand))
            for producer in dict.fromkeys(producers):
                self.inputs[op].append(producer)
                self.users[producer].append(op)
        root = schedule.root
        self.results = [self.producers(root, leaf) for leaf in range(len(root.shapes))]

    def behind(self, operand: Op) -> list[Op]:
        """Returns the ops that may have computed any of an operand's arrays."""
        if operand in self.kernels:
            return [operand]
        return [op for leaf in range(len(operand.shapes)) for op in self.producers(operand, leaf)]

    def upstream(self, ops: Iterable[Op], through: _OpTest = _any_op) -> list[Op]:
        """Returns these ops, and all that they need by way of ops that pass the test.

        Each op comes after its inputs.
        """
        return depth_first(ops, lambda op: filter(through, self.inputs[op]))

    def downstream(self, ops: Iterable[Op], through: _OpTest = _any_op) -> list[Op]:
        """Returns these ops, and all that need them by way of ops that pass the test.

        Each op comes after its users.
        """
        return depth_first(ops, lambda op: filter(through, self.users[op]))

    def connected(self, ops: Iterable[Op], through: _OpTest) -> list[Op]:
        """Returns these ops, and all that ops which pass the test link them to, either way."""
        return depth_first(ops, lambda op: filter(through, self.inputs[op] + self.users[op]))

    def _producers(self, op: Op, leaf: int) -> list[Op]:
        """Returns the ops that may have computed an array.

        For a value that a loop carries, the op in the loop's body comes before the initial value.
        """
        arrays = depth_first([(op, leaf)], self._aliased_arrays)
        originals = [array for array in arrays if not self._aliased_arrays(array)]
        return list(dict.fromkeys(producer for producer, _ in originals))

    def _aliased_arrays(self, array: _Array) -> list[_Array]:
        """Returns the arrays that this one may be another name for, looking one step back."""
        op, leaf = array
        if op in self.kernels:
            return []
        if op.opcode == "get-tuple-element":
            return [(op.operands[0], op.offset + leaf)]
        if op.opcode in FREE and op.operands:
            return _array_among(op.operands, leaf)
        if op in self._callers:
            return self._passed_arrays(op, leaf)
        if op in self._writers:
            return self._written_arrays(op, leaf)
        return []

    def _passed_arrays(self, parameter: Op, leaf: int) -> list[_Array]:
        """Returns the arrays that a loop, a conditional or a call passes to a parameter."""
        caller, branch = self._callers[parameter]
        if caller.op.opcode == "while":
            return _carried_arrays(caller, leaf)
        if caller.op.opcode == "conditional":
            position = branch + 1  # The first operand chooses the branch.
        else:
            position = parameter.proto.parameter_number
        return _array_among(caller.op.operands[position:], leaf)

    def _written_arrays(self, op: Op, leaf: int) -> list[_Array]:
        """Returns the arrays inside a kernel that become one of its results."""
        kernel = self._writers[op]
        if kernel.called and kernel.op.opcode == "while":
            return _carried_arrays(kernel, leaf)
        if kernel.called:
            return [(branch.root, leaf) for branch in kernel.called]
        computing_kernel = kernel.awaits or kernel
        outputs = _array_among(computing_kernel.outputs, leaf)
        return [(output, output_leaf) for output, output_leaf in outputs if output is not op]


def _callers_by_parameter(kernels: list[Kernel]) -> dict[Op, tuple[Kernel, int]]:
    """Maps each parameter of a loop, a branch or a call to its kernel and its branch's number."""
    callers = {}
    for kernel in kernels:
        if kernel.called:
            for branch, body in enumerate(kernel.op.called):
                for parameter in body.parameters:
                    callers[parameter] = (kernel, branch)
    return callers


def _carried_arrays(loop: Kernel, leaf: int) -> list[_Array]:
    """Returns what an array of a loop's state may be: a round's result, or the initial value."""
    body = loop.called[0]
    return [(body.root, leaf), *_array_among(loop.op.operands, leaf)]


def _array_among(ops: list[Op], leaf: int) -> list[_Array]:
    """Returns the array of that number among all these ops' arrays. The list is empty if none."""
    for op in ops:
        if leaf < len(op.shapes):
            return [(op, leaf)]
        leaf -= len(op.shapes)
    return []
