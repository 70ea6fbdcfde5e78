"""Takes the place of JAX's compiler, so that a script's large programs are seen and never run.

Every program that JAX would compile passes through one function, whether it is an eager op, a
`jit`, a `pmap` or a `lower().compile()`. Here that function lowers it for the absent device.
Calling the result runs only the program's small part, on the CPU. The other results are hollow.

`intercept` changes JAX for good, so this module is only for the process that runs a user's script.
"""

import inspect
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import jax
from jax._src import core, named_sharding, stages as jax_stages
from jax._src.interpreters import partial_eval, pxla
from jax._src.layout import Layout
from jax.sharding import Mesh

from tpugraphs.xla.internals import absent, cudnn, hollow, propagation, stages
from tpugraphs.xla.internals.gradients import Gradient, gradient_in
from tpugraphs.xla.internals.small_parts import part_of, runnable_equations

# Of a large program, only results of at most so many elements are computed. Counters, keys and
# learning rates are among them. Larger ones would cost a compilation, and steer no script.
_MOST_ELEMENTS_OF_A_COUNTER = 8

_lower = pxla.lower_sharding_computation

# An observer sees each call before it is made. What it returns is the `maker` of hollow results.
Observer = Callable[["Program", Sequence[Any]], object]


class _Request(NamedTuple):
    """The positional arguments of JAX's `lower_sharding_computation`."""

    jaxpr: Any
    api_name: str
    name: str
    in_shardings: tuple[Any, ...]
    out_shardings: tuple[Any, ...]
    in_layouts: tuple[Any, ...]
    out_layouts: tuple[Any, ...]
    donated: tuple[bool, ...]


def intercept(observer: Observer, platform: str, describer: absent.Describer) -> None:
    """Makes JAX lower every program for the platform, and hand each call of one to the observer."""

    @cache
    def lower(*args: Any, **options: Any) -> Any:
        if options["lowering_platforms"]:  # The script exports a program, and does not run it.
            return _lower(*args, **options)
        request, closed_over = _with_constants_as_arguments(_Request(*args))
        shapes = [getattr(aval, "shape", ()) for aval in request.jaxpr.in_avals]
        arguments = list(map(cudnn.ArrayArgument, shapes, request.in_shardings))
        parameters = replace(
            options["lowering_parameters"],
            override_lowering_rules=absent.rules_for(platform, request.jaxpr, describer, arguments),
        )
        platforms = (absent.LOWERING_PLATFORMS[platform],)
        for_device = {"lowering_platforms": platforms, "lowering_parameters": parameters}
        lowering: Any = _lower(*request, **options | for_device)
        program = Program(request, options, lowering, observer)
        lowering.const_args = [*lowering.const_args, *closed_over]
        lowering.compile = lambda *_, **__: program
        return lowering

    vars(pxla)["lower_sharding_computation"] = lower


def _with_constants_as_arguments(request: _Request) -> tuple[_Request, list[Any]]:
    """Turns the arrays that a program closes over into its first arguments, if any is hollow.

    JAX would write their values into the program, which would take as much memory as they claim to.
    """
    constants = list(request.jaxpr.consts)
    if not any(map(hollow.allocation_of, constants)):
        return request, []
    opened = partial_eval.convert_constvars_jaxpr(request.jaxpr.jaxpr)
    shardings = [
        constant.sharding if getattr(constant, "committed", False) else named_sharding.UNSPECIFIED
        for constant in constants
    ]
    request = request._replace(
        jaxpr=core.ClosedJaxpr(opened, ()),
        in_shardings=(*shardings, *request.in_shardings),
        in_layouts=(None,) * len(constants) + request.in_layouts,
        donated=(False,) * len(constants) + request.donated,
    )
    return request, constants


def _pmapped_name() -> str | None:
    """Returns the name of the function that `pmap` is calling. It names all its programs alike."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals.get("__name__") == "jax._src.pmap" and "infer_params" in frame.f_locals:
            variables = inspect.getclosurevars(frame.f_locals["infer_params"]).nonlocals
            return variables["wrapped_fun"].__name__
    return None


class Program(jax_stages.Executable):
    """One of a script's programs, in the place of the executable that JAX expects.

    Attributes:
        name: the name of the function that was jitted.
        devices: the devices that it runs on.
    """

    def __init__(
        self, request: _Request, options: dict[str, Any], lowering: Any, observer: Observer
    ) -> None:
        self._pmapped_name = _pmapped_name() if request.name == "_fun" else None
        self.name = self._pmapped_name or request.name
        self.devices = tuple(lowering._device_list)
        self._request = request
        self._options = options
        self._lowering = lowering
        self._observer = observer
        self._parts: dict[frozenset[int], Callable[[Sequence[Any]], dict[int, Any]]] = {}

        # JAX's `Compiled` reads these, to say what a program takes and returns.
        details = lowering.compile_args
        self.in_avals = details["global_in_avals"]
        self.out_avals = details["global_out_avals"]
        self._kept_var_idx = details["kept_var_idx"]
        self._all_args_info = details["all_args_info"]
        self._hoisted_count = len(lowering.const_args)

    @property
    def is_jaxs_own(self) -> bool:
        """Whether the program is one of JAX's own functions, such as an eager op."""
        source = self._request.jaxpr.jaxpr.debug_info.func_src_info or ""
        return not self._pmapped_name and (" at " not in source or "/jax/_src/" in source)

    @cached_property
    def gradient(self) -> Gradient | None:
        """What the program does with its gradient, or None if it takes none."""
        return gradient_in(self._request.jaxpr)

    @property
    def argument_shapes(self) -> list[Any]:
        """The abstract value of each argument."""
        return list(self._request.jaxpr.in_avals)

    @property
    def result_shapes(self) -> list[Any]:
        """The abstract value of each result."""
        return list(self._request.jaxpr.out_avals)

    @property
    def new_result_shapes(self) -> list[Any]:
        """The abstract value of each result that is no argument, handed back unchanged."""
        jaxpr = self._request.jaxpr.jaxpr
        arguments = set(map(id, jaxpr.invars))
        return [result.aval for result in jaxpr.outvars if id(result) not in arguments]

    @property
    def has_large_arrays(self) -> bool:
        """Whether any result is large, or any value in the program's outermost jaxpr."""
        equations = self._request.jaxpr.eqns
        sizes = [result.aval.size for equation in equations for result in equation.outvars]
        return not hollow.is_small(max(sizes, default=0), 1)

    @property
    def header(self) -> str:
        """The StableHLO text of the program's meshes, and of its arguments' attributes."""
        return stages.header_of_module(self._lowering.stablehlo())

    def module(self) -> bytes:
        """Returns the program's serialised HLO, as it was lowered for the absent device."""
        return self._lowering.hlo().as_serialized_hlo_module_proto()

    def read_among(self, arguments: Sequence[Any]) -> list[Any]:
        """Returns those of a call's arguments that the program reads. JAX drops the others."""
        numbered = enumerate(arguments, self._hoisted_count)
        return [argument for number, argument in numbered if number in self._kept_var_idx]

    # The rest is what JAX asks of an executable.

    def unsafe_call(self, *arguments: Any) -> list[Any]:
        """Makes one call, and returns its results."""
        arguments = arguments[self._hoisted_count :]
        maker = self._observer(self, arguments)
        allocations = map(hollow.allocation_of, arguments)
        made_up = frozenset(number for number, is_hollow in enumerate(allocations) if is_hollow)
        if made_up not in self._parts:
            self._parts[made_up] = self._small_part(made_up)
        true_results = self._parts[made_up](arguments)
        if self._runs_whole(made_up):
            return list(true_results.values())
        return self._completed(true_results, arguments, maker)

    call = unsafe_call

    def shard_const_args(self, const_args: Sequence[Any]) -> list[Any]:
        return list(const_args)

    def as_text(self) -> str:
        return self._lowering.as_text("hlo")

    def cost_analysis(self) -> dict[str, float]:
        return self._lowering.cost_analysis()

    @cached_property
    def _in_shardings(self) -> list[Any]:
        everywhere = propagation.replicated(self._lowering, self._meshes)
        return [
            everywhere if isinstance(sharding, named_sharding.UnspecifiedValue) else sharding
            for sharding in self._lowering.compile_args["in_shardings"]
        ]

    @cached_property
    def _out_shardings(self) -> list[Any]:
        return propagation.result_shardings(self._lowering, self._meshes)

    @property
    def _xla_in_layouts(self) -> list[Layout]:
        return [Layout(tuple(range(aval.ndim)), ()) for aval in self.in_avals]

    @property
    def _xla_out_layouts(self) -> list[Layout]:
        return [Layout(tuple(range(aval.ndim)), ()) for aval in self.out_avals]

    @cached_property
    def _meshes(self) -> list[Mesh]:
        details = self._lowering.compile_args
        names = ("in_shardings", "out_shardings", "intermediate_shardings")
        meshes = [getattr(sharding, "mesh", None) for name in names for sharding in details[name]]
        meshes.append(details["context_mesh"])
        return [mesh for mesh in dict.fromkeys(meshes) if isinstance(mesh, Mesh) and not mesh.empty]

    @cache  # noqa: B019 - JAX keeps a program for as long as the script runs in any case.
    def _runs_whole(self, made_up: frozenset[int]) -> bool:
        jaxpr = self._request.jaxpr
        equations, are_true = runnable_equations(jaxpr, made_up, len(self.devices))
        return len(equations) == len(jaxpr.eqns) and all(are_true)

    def _small_part(self, made_up: frozenset[int]) -> Callable[[Sequence[Any]], dict[int, Any]]:
        """Compiles what can run. The function that it returns gives the true results by number."""
        request = self._request
        numbers = list(range(len(self.result_shapes)))
        options = self._options | {"lowering_platforms": ("cpu",), "compiler_options_kvs": ()}
        if not self._runs_whole(made_up):
            equations, are_true = runnable_equations(request.jaxpr, made_up, len(self.devices))
            is_counter = [aval.size <= _MOST_ELEMENTS_OF_A_COUNTER for aval in self.result_shapes]
            numbers = [number for number in numbers if are_true[number] and is_counter[number]]
            if not numbers or any(equation.effects for equation in equations):
                return lambda _: {}
            options["keep_unused"] = False
            request = request._replace(
                jaxpr=part_of(request.jaxpr, equations, numbers),
                out_shardings=tuple(self._stated_sharding(number) for number in numbers),
                out_layouts=(None,) * len(numbers),
                donated=(False,) * len(request.donated),
            )
        lowering = _lower(*request, **options)
        executable = lowering.compile()
        constants = executable.shard_const_args(lowering.const_args)

        def run(arguments: Sequence[Any]) -> dict[int, Any]:
            results = executable.unsafe_call(*constants, *arguments)
            return dict(zip(numbers, results, strict=True))

        return run

    def _stated_sharding(self, number: int) -> Any:
        """Returns a result's sharding as `jit` takes it, where stating one commits the array."""
        is_committed = self._lowering.compile_args["committed"]
        return self._out_shardings[number] if is_committed else named_sharding.UNSPECIFIED

    def _completed(
        self, true_results: dict[int, Any], arguments: Sequence[Any], maker: object
    ) -> list[Any]:
        """Returns all results of a call, and does to its arguments what a real call would do."""
        details = self._lowering.compile_args
        known = true_results | self._handed_through(arguments)
        returned = set(map(id, known.values()))
        for argument, is_donated in zip(arguments, self._request.donated, strict=True):
            if is_donated and isinstance(argument, jax.Array) and id(argument) not in returned:
                argument.delete()

        results = []
        for number, aval in enumerate(self.out_avals):
            if number in known:
                results.append(known[number])
            else:
                sharding = self._out_shardings[number]
                committed = details["committed"]
                results.append(hollow.hollow(aval, sharding, committed=committed, maker=maker))

        mutation = details["mut"]
        if mutation:  # The new values of mutable arrays follow the program's own results.
            references = [*self.read_among(arguments), *mutation.in_mut]
            for number, result in zip(mutation.out_mut, results, strict=True):
                if number is not None:
                    hollow.overwrite(references[number], result)
        return results[: len(self.result_shapes)]

    def _handed_through(self, arguments: Sequence[Any]) -> dict[int, Any]:
        """Returns the arguments that the program returns unchanged, by their result's number."""
        jaxpr = self._request.jaxpr.jaxpr
        argument_of = dict(zip(jaxpr.invars, arguments, strict=True))
        unchanged = {}
        for number, atom in enumerate(jaxpr.outvars):
            argument = None if isinstance(atom, core.Literal) else argument_of.get(atom)
            is_array = isinstance(argument, jax.Array)
            if is_array and hollow.is_placed_as(argument, self._out_shardings[number]):
                unchanged[number] = argument
        return unchanged
