"""Finds arguments that a call returns updated, but whose memory it may not reuse."""

from collections import deque
from collections.abc import Iterator

from tpugraphs.base.errors import first_few
from tpugraphs.compiler import opcodes
from tpugraphs.timing.reports.diagnosis.buffers import argument_name
from tpugraphs.timing.reports.diagnosis.evidence import Evidence, Finding
from tpugraphs.xla.program import Op

# The result of such an op can be an updated version of its operand.
_UPDATING_OPCODES = {"add", "subtract", "select", "convert", "copy", "reshape", *opcodes.UPDATES}


def find(evidence: Evidence) -> Iterator[Finding]:
    """Yields one finding for all arguments that should be donated."""
    results_by_argument = _updated_arguments(evidence)
    if not results_by_argument:
        return
    arguments = list(results_by_argument)
    users = [user for argument in arguments for user in evidence.flow.users[argument]]
    copies = [op for op in users if _is_plain_copy(op)]
    copy_kernels = [kernel for kernel in evidence.kernels_with(copies) if len(kernel.body) == 1]
    argument_numbers = [op.proto.parameter_number for op in arguments]
    saved_bytes = evidence.bytes_saved(dict.fromkeys(copies, 0), donated=argument_numbers)

    largest_first = sorted(arguments, key=lambda op: -op.bytes)
    names = list(dict.fromkeys(_pytree_name(argument_name(op)) for op in largest_first))
    pronoun = "it" if len(names) == 1 else "them"
    advice = (
        f"The call updates {first_few(names)}, and keeps the old values too. Donate {pronoun} with "
        "jit's donate_argnums."
    )
    source = results_by_argument[largest_first[0]].origin.source
    yield Finding("donation", source, advice, evidence.seconds_of(copy_kernels), saved_bytes)


def _updated_arguments(evidence: Evidence) -> dict[Op, Op]:
    """Maps each argument that is updated but not donated to the result that holds its new value."""
    flow = evidence.flow
    usage = evidence.plan.usage
    candidates = {op for op in usage.arguments if op.proto.parameter_number not in usage.donated}
    is_inference = all(blame.phase == "forward" for blame in evidence.blames.values())
    if is_inference:
        # A residual layer's input also comes back with something added, but is no state. So what a
        # matmul reads is left out, unless it is first written into, as a cache is.
        layer_inputs = flow.upstream(evidence.matmuls, lambda op: op.opcode not in opcodes.UPDATES)
        candidates -= set(layer_inputs)

    results_by_argument = {}
    for producers in flow.results:
        if not producers:
            continue
        result = producers[0]
        if result.origin.gradient_pass == "backward":
            continue
        argument = _argument_updated_by(result, candidates, evidence)
        if argument:
            candidates.remove(argument)
            results_by_argument[argument] = result
    return results_by_argument


def _argument_updated_by(result: Op, arguments: set[Op], evidence: Evidence) -> Op | None:
    """Returns the nearest of the arguments that a result is an update of, by breadth-first search.

    An update may scale the argument, add to it, or write into it.
    """
    inputs = evidence.flow.inputs
    queue = deque([result])
    seen = {result}
    while queue:
        op = queue.popleft()
        if op is not result and op in arguments and _has_same_type(op, result):
            return op
        is_scaling = op.opcode == "multiply" and any(
            operand.opcode == "broadcast" for operand in inputs[op]
        )
        # Scaling alone is no update, so it cannot be the last step.
        if op.opcode in _UPDATING_OPCODES or (is_scaling and op is not result):
            for operand in inputs[op]:
                if operand.shape.elements == result.shape.elements and operand not in seen:
                    seen.add(operand)
                    queue.append(operand)
    return None


def _has_same_type(first: Op, second: Op) -> bool:
    return first.shape.dtype == second.shape.dtype and first.shape.dims == second.shape.dims


def _is_plain_copy(op: Op) -> bool:
    """Says whether an op copies without a change of layout, only to leave its operand intact."""
    if op.opcode != "copy":
        return False
    original = op.operands[0]
    has_same_layout = op.shape.layout == original.shape.layout
    return _has_same_type(op, original) and has_same_layout and op.shape.tile == original.shape.tile


def _pytree_name(leaf_name: str) -> str:
    """Returns the name of the whole argument that a leaf belongs to.

    >>> _pytree_name("state.params['dense']")
    'state'
    """
    before_index, _, _ = leaf_name.partition("[")
    name, _, _ = before_index.partition(".")
    return name
