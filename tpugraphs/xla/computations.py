"""A module's computations, with their references checked, and with their calls inlined.

XLA inlines calls before it assigns layouts. So a function is the same program to the compiler
whether or not its layers have a `jax.jit` of their own.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from operator import attrgetter
from typing import Any, TypeVar

from tpugraphs.base.errors import InputError
from tpugraphs.xla.messages import text

INLINED_NODES = 500_000  # What inlining a program's calls may add.
CALL_DEPTH = 128
_Item = TypeVar("_Item")


@dataclass(eq=False, slots=True)
class Node:
    """One use of an `HloInstructionProto`.

    Attributes:
        origin: that proto's number in module order.
        caller: the call that it was inlined from.
    """

    instruction: Any
    origin: int
    operands: list["Node"] = field(default_factory=list)
    called: list["Computation"] = field(default_factory=list)
    caller: "Node | None" = None


@dataclass(eq=False)
class Computation:
    name: bytes
    nodes: list[Node]
    root: Node


def instructions_of(module: Any) -> Iterator[Any]:
    return (op for computation in module.computations for op in computation.instructions)


def read_computations(module: Any) -> dict[int, Computation]:
    """By id, in module order."""
    computations: dict[int, Computation] = {}
    count = 0
    for proto in module.computations:
        nodes = {i.id: Node(i, count + place) for place, i in enumerate(proto.instructions)}
        if len(nodes) < len(proto.instructions) or proto.id in computations:
            raise damaged(proto, "repeats an id")
        for node in nodes.values():
            own = node.instruction
            for operand in own.operand_ids[:]:  # A list is quicker to go through.
                node.operands.append(nodes.get(operand) or _find(nodes, operand, own, "operand"))
        root = _find(nodes, proto.root_id, proto, "root")
        computations[proto.id] = Computation(proto.name, list(nodes.values()), root)
        count += len(nodes)
    for computation in computations.values():
        for node in computation.nodes:
            if ids := (own := node.instruction).called_computation_ids:
                node.called = [_find(computations, i, own, "called computation") for i in ids]
    return computations


def computations_of(module: Any, *, inline: bool) -> list[Computation]:
    """With `inline`, the entry and all that it runs. A module without calls stays as it is."""
    computations = read_computations(module)
    if not (inline and _has_calls(computations)):
        return list(computations.values())
    entry = _flattened(_checked_entry(module, computations))
    return depth_first([entry], lambda each: (x for node in each.nodes for x in node.called))


def entry_computation(module: Any, *, inline: bool) -> Computation:
    computations = read_computations(module)
    entry = _checked_entry(module, computations)
    return _flattened(entry) if inline and _has_calls(computations) else entry


def damaged(owner: Any, fault: str) -> InputError:
    return InputError(f"the HLO is damaged: {text(owner.name)[:80]!r} {fault}. Export it again.")


def _find(known: dict[int, Any], wanted: int, owner: Any, role: str) -> Any:
    if wanted not in known:
        raise damaged(owner, f"has id {wanted} as its {role}, which does not exist")
    return known[wanted]


def _has_calls(computations: dict[int, Computation]) -> bool:
    return any(_is_call(node) for each in computations.values() for node in each.nodes)


def _checked_entry(module: Any, computations: dict[int, Computation]) -> Computation:
    entry = _find(computations, module.entry_computation_id, module, "entry")
    added = _inlined_size(entry) - sum(len(each.nodes) for each in computations.values())
    if added > INLINED_NODES:
        raise InputError(
            f"inlining its calls would add {added:,} instructions, above the limit of "
            f"{INLINED_NODES:,}. Give a part of the program, or put its layers in a loop."
        )
    return entry


def _is_call(node: Node) -> bool:
    return len(node.called) == 1 and node.instruction.opcode == b"call"


def _inlined_size(entry: Computation) -> int:
    """Found without inlining anything, since a few lines of nested calls can mean billions."""
    sizes: dict[Computation, int] = {}
    depths: dict[Computation, int] = {}

    def visit(computation: Computation, depth: int) -> None:
        if depth + depths.get(computation, 0) > CALL_DEPTH:
            raise InputError(f"its calls nest over {CALL_DEPTH} deep, or form a cycle.")
        if computation not in sizes:
            callees = [callee for node in computation.nodes for callee in node.called]
            for callee in callees:
                visit(callee, depth + 1)
            depths[computation] = max((depths[callee] + 1 for callee in callees), default=0)
            sizes[computation] = len(computation.nodes) + sum(sizes[callee] for callee in callees)

    visit(entry, 0)
    return sizes[entry]


def _flattened(computation: Computation, caller: Node | None = None) -> Computation:
    unused: list[Node] = []
    root = _copy(computation, None, caller, unused)
    return Computation(computation.name, operands_first([*unused, root]), root)


def _copy(
    computation: Computation, call: Node | None, caller: Node | None, unused: list[Node]
) -> Node:
    """Copies the nodes, with a call's operands for parameters, and returns the root's copy.

    Nodes that nothing reads, such as side effects, are added to `unused`.
    """
    copies: dict[Node, Node] = {}
    # Each copy of a function gets loops of its own, since each loop gets layouts of its own.
    flattened: Callable[[Computation], Computation] = cache(partial(_flattened, caller=caller))
    read = {computation.root, *(other for node in computation.nodes for other in node.operands)}
    for node in operands_first(computation.nodes):
        own = node.instruction
        copy = Node(own, node.origin, [copies[operand] for operand in node.operands], caller=caller)
        if call and own.opcode == b"parameter":
            copies[node] = _element(call.operands, own.parameter_number, own)
            continue
        if _is_call(node):
            copy = _copy(node.called[0], copy, copy, unused)
        elif own.opcode == b"get-tuple-element" and _are_one_tuple(copy.operands):
            copy = _element(copy.operands[0].operands, own.tuple_index, own)
        else:
            copy.called = [flattened(callee) for callee in node.called]
        copies[node] = copy
        if node not in read:
            unused.append(copy)
    return copies[computation.root]


def _are_one_tuple(nodes: Sequence[Node]) -> bool:
    return [node.instruction.opcode for node in nodes] == [b"tuple"]


def _element(nodes: Sequence[Node], index: int, owner: Any) -> Node:
    if not 0 <= index < len(nodes):
        raise damaged(owner, f"takes value {index} of only {len(nodes)}")
    return nodes[index]


def depth_first(ends: Iterable[_Item], inputs: Callable[[_Item], Iterable[_Item]]) -> list[_Item]:
    """These and all that they need, each after its inputs. A chain may be thousands long.

    >>> depth_first([6], lambda number: [n for n in range(1, number) if number % n == 0])
    [1, 2, 3, 6]
    """
    order: list[_Item] = []
    seen: set[_Item] = set()
    stack: list[tuple[Any, Iterator[_Item]]] = [(None, iter(ends))]
    while stack:
        for item in stack[-1][1]:
            if item not in seen:
                seen.add(item)
                stack.append((item, iter(inputs(item))))
                break
        else:
            order.append(stack.pop()[0])
    return order[:-1]


def operands_first(ends: Sequence[Node]) -> list[Node]:
    """These nodes and all that they read, in the order in which XLA lists them."""
    order, done = depth_first(ends, attrgetter("operands")), set[Node]()
    for node in order:
        if not done.issuperset(node.operands):
            raise damaged(node.instruction, "depends on itself")
        done.add(node)
    return order
