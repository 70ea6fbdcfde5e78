"""A traced program as one flat graph, without the work that any compiler would drop.

Calls are inlined, repeated ops merged, and dead ones left out. What does not change within a scan
counts once. A `while`, a `cond`, a Pallas kernel or what the host computes is a single node.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import prod
from typing import Any, NamedTuple

import jax
import numpy as np

from tpugraphs.xla.computations import depth_first
from tpugraphs.xla.internals.jaxprs import inner_jaxpr, interpret, scan_counts

# Nodes of our own, where values cross into or out of a scan or a `shard_map`.
CARRY, UNSTACK, STACK, TO_LOCAL, TO_GLOBAL = "carry", "unstack", "stack", "to_local", "to_global"
ON_HOST = "on_host"
_BODIES = ("jaxpr", "call_jaxpr", "fun_jaxpr")


@dataclass(eq=False)
class Value:
    """An array.

    Attributes:
        repeats: how often it is computed in a call: 0 if the arguments have no say in it.
        is_on_host: it takes none of the device's memory.
    """

    shape: tuple[int, ...]
    dtype: Any
    repeats: int
    maker: "Node | None" = None
    is_on_host: bool = False

    @property
    def itemsize(self) -> float:
        """A device packs the types of less than a byte."""
        if not isinstance(self.dtype, np.dtype):  # A random key, or a token.
            return getattr(self.dtype, "itemsize", 0)
        return jax.dtypes.itemsize_bits(self.dtype) / 8

    @property
    def bytes(self) -> float:
        return prod(self.shape) * self.itemsize


@dataclass(eq=False)
class Node:
    """Within a `shard_map` its shapes are those of a part, and `parts` says of how many."""

    primitive: str
    params: Mapping[str, Any]
    inputs: list[Value]
    parts: int
    outputs: list[Value] = field(default_factory=list)


class FlatProgram(NamedTuple):
    """The nodes are in program order."""

    arguments: list[Value]
    nodes: list[Node]
    results: list[Value]


def flat_program(closed: Any) -> FlatProgram:
    arguments = [_value(variable, 1) for variable in inner_jaxpr(closed).invars]
    flattener = _Flattener()
    results = flattener.call(closed, arguments, 1)
    live = feeding(results)
    return FlatProgram(arguments, [n for n in flattener.nodes if live & {*n.outputs}], results)


def feeding(values: Sequence[Value]) -> set[Value]:
    """These, and all that they are computed from."""
    return {*depth_first(values, lambda value: value.maker.inputs if value.maker else ())}


class _Flattener:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._known: dict[Any, list[Value]] = {}

    def call(self, closed: Any, inputs: Sequence[Value], parts: int) -> list[Value]:
        jaxpr = inner_jaxpr(closed)
        given = [(variable, _value(variable, 0)) for variable in jaxpr.constvars]
        given += zip(jaxpr.invars, inputs, strict=True)
        return interpret(jaxpr, given, partial(self._equation, parts=parts), self._constant)

    def _constant(self, literal: Any) -> Value:
        return self._known.setdefault((str(literal.val), str(literal.aval)), [_value(literal, 0)])[
            0
        ]

    def _equation(self, equation: Any, inputs: list[Value], parts: int) -> list[Value]:
        name, params = equation.primitive.name, equation.params
        if name == "scan":
            return self._scan(equation, inputs, parts)
        if name == "shard_map":
            return self._shard_map(equation, inputs, parts)
        compute_type = params.get("compute_type") or getattr(equation.ctx, "compute_type", None)
        if compute_type == "device_host":  # None of it is the device's work.
            return self._add(Node(ON_HOST, {}, inputs, parts), equation.outvars)
        body = next((params[key] for key in _BODIES if key in params), None)
        if body is not None and name != "pallas_call" and _is_called(body, equation):
            return self.call(body, inputs, parts)
        key = name, tuple(inputs), tuple(map(_identity, params.values()))
        if key not in self._known:
            self._known[key] = self._add(Node(name, params, inputs, parts), equation.outvars)
        return self._known[key]

    def _scan(self, scan: Any, inputs: list[Value], parts: int) -> list[Value]:
        (constants, carried), body = scan_counts(scan), inner_jaxpr(scan.params["jaxpr"])
        outside = max([1, *(value.repeats for value in inputs)])
        inside, own = outside * scan.params["length"], inputs[:constants]
        for place in range(constants, len(inputs)):
            entry = CARRY if place < constants + carried else UNSTACK
            node = Node(entry, {}, [inputs[place]], parts)
            own += self._add(node, [body.invars[place]], inside)
        outputs = []
        for place, result in enumerate(self.call(body, own, parts)):
            if place < carried and (carry := own[constants + place].maker):
                carry.inputs.append(result)
            node = Node(CARRY if place < carried else STACK, {"scan": id(scan)}, [result], parts)
            outputs += self._add(node, [scan.outvars[place]], outside)
        return outputs

    def _shard_map(self, equation: Any, inputs: list[Value], parts: int) -> list[Value]:
        params, body = equation.params, inner_jaxpr(equation.params["jaxpr"])
        inner = parts * prod(params["mesh"].shape[axis] for axis in params["newly_manual_axes"])
        own = [
            self._add(Node(TO_LOCAL, {}, [value], inner), [variable])[0]
            for value, variable in zip(inputs, body.invars, strict=True)
        ]
        returned = self.call(body, own, inner)
        results = zip(returned, params["out_specs"], equation.outvars, strict=True)
        return [
            self._add(Node(TO_GLOBAL, {"spec": spec}, [value], parts), [variable])[0]
            for value, spec, variable in results
        ]

    def _add(self, node: Node, variables: Sequence[Any], repeats: int | None = None) -> list[Value]:
        if repeats is None:
            repeats = max((value.repeats for value in node.inputs), default=0)
        node.outputs = [_value(variable, repeats, node) for variable in variables]
        self.nodes.append(node)
        return node.outputs


def _is_called(body: Any, equation: Any) -> bool:
    """And not applied to each element, as a reduction's is."""
    own = [getattr(variable.aval, "shape", None) for variable in inner_jaxpr(body).invars]
    return own == [getattr(variable.aval, "shape", None) for variable in equation.invars]


def _value(variable: Any, repeats: int, maker: Node | None = None) -> Value:
    shape, dtype = (getattr(variable.aval, name, None) for name in ("shape", "dtype"))
    is_on_host = getattr(variable.aval, "memory_space", None) == jax.memory.Space.Host
    return Value(tuple(shape or ()), dtype, repeats, maker, is_on_host)


def _identity(setting: Any) -> Any:
    try:
        hash(setting)
    except TypeError:
        return id(setting)
    return setting
