"""What can be chosen for a JAX function, and keeping a choice in a file.

A *site* is a convolution, dot or reshape of the function's jaxpr. A *column* is a site that has a
choice of layouts, and a config takes one *option* in each column.
"""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun
from pydantic import BaseModel

from tpugraphs.base import formats
from tpugraphs.base.arrays import AnyArray, frozen
from tpugraphs.base.errors import InputError, concerning, warn
from tpugraphs.base.files import StrPath, require_free
from tpugraphs.data.configs import Configs, ConfigsLike, one_config
from tpugraphs.data.graph import Graph
from tpugraphs.data.hlo.layouts import complete, legal_options, sample_configs, shapes_of
from tpugraphs.data.hlo.module import Module, axis_slots
from tpugraphs.data.schema import AXIS_SLOTS
from tpugraphs.programs.function import Signature, TracedFunction
from tpugraphs.xla import messages, protos
from tpugraphs.xla.internals.jaxprs import structure_checksum
from tpugraphs.xla.internals.rewrites import FIRST_TRIED, Rewrite, rewrites_of
from tpugraphs.xla.internals.sites import Axes, Site, change_sites, site_of, tag_sites
from tpugraphs.xla.internals.stages import serialised_module

_REMEDY = "Tune the function again."
_TENSORS_PER_SITE = 3  # An option has slots for the axes of an output and of two operands.


class Changes(NamedTuple):
    """What a config does to a function.

    Attributes:
        layouts: by site, the layouts of its output and then of its operands.
        rewrites: by site, the name of its rewrite. Such a site has no layouts.
    """

    layouts: dict[int, list[Axes]]
    rewrites: dict[int, str]


class _Choice(BaseModel):
    """The content of a saved choice.

    Attributes:
        program: the checksum of the function's jaxpr.
        outline: a looser checksum, which is compared if the version of JAX has changed.
        jax: the version of JAX that traced the function.
        estimated: whether a compiler's estimates made the choice.
        layouts: as in `Changes`.
        rewrites: as in `Changes`.
    """

    program: str
    outline: str
    jax: str
    estimated: bool
    layouts: dict[int, list[Axes]]
    rewrites: dict[int, str]


@runtime_checkable
class SearchSpace(Protocol):
    """The ways to compile one function, which `collect` and `tune` take in the function's place.

    `LayoutSpace` is one. To search other choices, such as a kernel's block sizes, write a class
    with these attributes and methods. It need not inherit from this one.

    Attributes:
        graph: the graph on which a model scores the configs.
        options: the options of each column, as `Configs.from_choices` takes them. Each column's
            option 0 is its default.
        key: names the program in the cache of measurements. It must change when the program does.

    Examples:
        >>> import jax
        >>> import tpugraphs as tg
        >>> x = jax.ShapeDtypeStruct((4, 8), "float32")
        >>> isinstance(tg.LayoutSpace(lambda x: x @ x.T, x), tg.SearchSpace)
        True
    """

    graph: Graph
    options: tuple[AnyArray, ...]
    key: str

    def original(self, *args: Any) -> Any:
        """Calls the function as it is. Every config is compared with its outputs and its time.

        Args:
            *args: the function's arguments.

        Returns:
            The function's outputs.
        """

    def apply(self, config: Configs, /) -> Callable[..., Any]:
        """Returns the function under one config.

        Args:
            config: a `Configs` of length 1.

        Returns:
            A function that takes the same arguments as `original`, and that `jax.jit` can trace.
        """


class LayoutSpace:
    """The convolutions, dots and reshapes of `function(*args)`, and their legal layouts.

    A layout is the order of an array's axes in memory. It changes a program's speed, and not what
    the program computes. The operations are found at any depth: in nested `jit`, loops, branches,
    custom derivatives and gradients.

    Args:
        function: anything that `jax.jit` takes.
        *args: the function's arguments, which may be pytrees. Nothing is compiled or run, so arrays
            may be given as `jax.ShapeDtypeStruct`s.

    Attributes:
        graph: the function's HLO, for a model to score configs on.
        options: for each of `graph.node_config_ids`, its layouts, `[options, 18]`. Option 0 lets
            the compiler choose. The tuple is empty if the function has nothing to configure.
        key: a checksum of the program, which names it in the cache of measurements.

    Examples:
        >>> import jax.numpy as jnp
        >>> import tpugraphs as tg
        >>> x = jnp.ones((4, 8))
        >>> space = tg.LayoutSpace(lambda x: x @ x.T, x)
        >>> configs = space.sample(4)
        >>> with_other_layouts = space.apply(configs[3])
        >>> float(with_other_layouts(x)[0, 0])
        8.0
    """

    graph: Graph
    options: tuple[AnyArray, ...]
    key: str

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self._function = TracedFunction(function, args)
        signature = self._function.signature
        tagged, self._sites = tag_sites(self._function.jaxpr)
        traced = jax.jit(jaxpr_as_fun(tagged)).trace(*signature.arrays(args))
        lowered = _lowered(traced)

        text = lowered.as_text()
        self._is_sharded = "mhlo.num_partitions = 1 " not in text
        donation = str(signature.donated) if signature.donated else ""
        self.key = hashlib.sha256((text + donation).encode()).hexdigest()

        serialised = serialised_module(lowered) or b""
        module = Module(messages.parse_trusted(protos.HloModuleProto, serialised), inline=True)
        options_by_node = legal_options(module)
        node_by_site = _nodes_by_site(module, options_by_node, self._sites)
        nodes = list(node_by_site.values())
        self._column_sites = list(node_by_site)
        self.graph = module.graph(nodes)
        self.options = tuple(frozen(options_by_node[node]) for node in nodes)

    def sample(self, count: int, seed: int = 0) -> Configs:
        """Draws distinct random configs, after a first one that is the compiler's own choice.

        Args:
            count: how many configs to return in all.
            seed: fixes the sample.

        Returns:
            `count` configs, or all that there are if those are fewer.
        """
        return sample_configs(self.options, count, seed)

    def apply(self, config: ConfigsLike) -> Callable[..., Any]:
        """Returns the function, jitted with one config's layouts.

        Args:
            config: one config, such as `space.sample(8)[3]`.

        Returns:
            A function that takes arguments of the original shapes and types. It can be called,
            differentiated or used inside another `jit`. Its outputs keep their default layouts. It
            has a method `lower`, as a jitted function does. It donates and updates the same
            arguments as the original.
        """
        return self._changed(self._changes(config))

    def save(self, config: ConfigsLike, path: StrPath, *, overwrite: bool = False) -> None:
        """Writes one config's layouts as JSON, for `load_tuned`. Nothing is measured or checked.

        Args:
            config: one config, such as `space.sample(8)[3]`.
            path: the file to write.
            overwrite: whether to replace a file that is already there.
        """
        path = Path(path).expanduser()
        require_free(path, overwrite=overwrite)
        write_choice(path, self, one_config(self.graph, config), {"estimated": False})

    def original(self, *args: Any) -> Any:
        """Calls the function as it was traced, with no layouts set.

        Args:
            *args: arguments of the original shapes and types.

        Returns:
            The function's outputs.
        """
        return self._function.rebuilt(self._function.jaxpr)(*args)

    def __repr__(self) -> str:
        return f"LayoutSpace({len(self.options)} configurable nodes, {self.graph!r})"

    def _changed(self, changes: Changes) -> Callable[..., Any]:
        """Returns the function, jitted with these changes."""
        rewrites = {site: self._rewrites(site)[name] for site, name in changes.rewrites.items()}
        jaxpr = change_sites(self._function.jaxpr, changes.layouts, rewrites)
        return self._function.rebuilt(jaxpr)

    def _rewrites(self, site: int) -> dict[str, Rewrite]:
        """Returns the rewrites that a site allows, by name."""
        return rewrites_of(self._sites[site].equation, in_loop=self._sites[site].in_loop)

    def _changes(self, config: ConfigsLike) -> Changes:
        """Returns what a config changes. A site that it leaves to the compiler is not listed."""
        slots = np.asarray(one_config(self.graph, config), int)
        slots = slots.reshape(-1, _TENSORS_PER_SITE, AXIS_SLOTS)  # The first axis is the columns.
        layouts = {}
        for site, site_slots in zip(self._column_sites, slots, strict=True):
            shapes = self._sites[site].shapes  # A reshape has only two tensors.
            site_layouts = [
                _layout(tensor_slots, rank=len(shape))
                for tensor_slots, shape in zip(site_slots, shapes, strict=False)
            ]
            if any(site_layouts):
                layouts[site] = site_layouts
        return Changes(layouts, rewrites={})


class RewriteSpace(LayoutSpace):
    """The space that `tune` searches, in which a site's options are its layouts and its rewrites.

    A model sees a rewrite as the layouts that it brings about. A sharded function has rewrites
    alone, since XLA gathers an array onto every device to constrain its layout.

    Attributes:
        first_tried: choices `[configs, columns]`, each with one rewrite wherever that applies.
    """

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        super().__init__(function, *args)
        self.key += " with rewrites"
        self.first_tried = np.zeros((len(FIRST_TRIED), len(self._column_sites)), int)
        # For each column, this holds the names of its rewrites by the bytes of their options.
        self._rewrite_names: list[dict[bytes, str]] = []
        options = []
        for column, site in enumerate(self._column_sites):
            layouts = self.options[column]
            if self._is_sharded:
                layouts = layouts[:1]
            rows = {name: _as_option(rewrite) for name, rewrite in self._rewrites(site).items()}
            self._rewrite_names.append({row.tobytes(): name for name, row in rows.items()})
            options.append(frozen(np.array([*layouts, *rows.values()])))
            numbers = {name: number for number, name in enumerate(rows, start=len(layouts))}
            self.first_tried[:, column] = [numbers.get(name, 0) for name in FIRST_TRIED]
        self.options = tuple(options)

    def _changes(self, config: ConfigsLike) -> Changes:
        layouts = super()._changes(config).layouts
        rows = np.asarray(config, np.int8)
        rows = rows.reshape(len(self._column_sites), _TENSORS_PER_SITE * AXIS_SLOTS)
        rewrites = {}
        for site, row, names in zip(self._column_sites, rows, self._rewrite_names, strict=True):
            name = names.get(row.tobytes())
            if name:
                rewrites[site] = name
                layouts.pop(site, None)
        return Changes(layouts, rewrites)


def _nodes_by_site(module: Module, nodes: Iterable[int], sites: Sequence[Site]) -> dict[int, int]:
    """Returns which of the configurable nodes stands for each site, in the order of the columns.

    A dead site has no node, and one in an unrolled loop has several, of which the first is taken. A
    site that is lowered to other shapes, as random keys are, is left out, since it has axes that
    its node's options do not describe.
    """
    node_by_site: dict[int, int] = {}
    # Saved configs and cached trials go by the order of the columns before inlining.
    for node in sorted(nodes, key=module.origins.__getitem__):
        site = site_of(messages.text(module.instructions[node].metadata.op_name))
        if site is not None and sites[site].shapes == shapes_of(module, node):
            node_by_site.setdefault(site, node)
    return node_by_site


def _as_option(rewrite: Rewrite) -> AnyArray:
    """Returns a rewrite as an option: the layouts that it brings about, from minor to major.

    An option for a layout names two axes of each tensor. So that the two stay apart, this never
    does, and names only the minor axis of a matrix.
    """
    layouts = []
    for order in rewrite:
        minor_to_major = order[::-1]
        layouts.append(minor_to_major[:1] if len(order) == 2 else minor_to_major)
    return np.array(axis_slots(layouts), np.int8)


def _lowered(traced: jax.stages.Traced) -> jax.stages.Lowered:
    """Lowers for this machine, or for a TPU if a Pallas kernel cannot be lowered here."""
    try:
        return traced.lower()
    except ValueError as error:
        if "Only interpret mode" not in str(error):
            raise
        return traced.lower(lowering_platforms=("tpu",))  # Such a function can only be estimated.


def _layout(slots: AnyArray, rank: int) -> Axes:
    """Returns the whole layout that one tensor's slots begin, or no axes if they leave it free."""
    axes = slots[slots >= 0].tolist()
    if len(set(axes)) < len(axes) or max(axes, default=-1) >= rank:
        raise InputError(f"{axes} is not a layout of a tensor of rank {rank}.")
    return complete(axes, rank) if axes and rank > 1 else ()


def space_of(
    function: Callable[..., Any] | SearchSpace, args: tuple[Any, ...], *, rewrites: bool = False
) -> SearchSpace:
    """Returns a function's space of layouts, and perhaps rewrites. A space is returned as it is."""
    if isinstance(function, SearchSpace):
        return function
    if rewrites:
        return RewriteSpace(function, *args)
    return LayoutSpace(function, *args)


def signature_of(space: SearchSpace, args: tuple[Any, ...]) -> Signature:
    """Returns the signature of a space's function. A user's own space donates nothing."""
    return space._function.signature if isinstance(space, LayoutSpace) else Signature(args)


def changes_of(space: SearchSpace, config: Configs) -> Changes | None:
    """Returns what a config changes, or None for a user's own space, which does not say."""
    return space._changes(config) if isinstance(space, LayoutSpace) else None


def write_choice(
    path: Path, space: SearchSpace, config: Configs, outcome: Mapping[str, Any]
) -> None:
    """Writes a config's changes as JSON, with what identifies the program and with `outcome`.

    Changes go by site, which unlike a graph's node is the same on every platform.
    """
    if not isinstance(space, LayoutSpace):
        raise InputError("only layouts can be saved. For another search space, keep tuned.config.")
    identity = {
        "program": structure_checksum(space._function.jaxpr_without_updates),
        "outline": _outline(space),
        "jax": jax.__version__,
    }
    changes = space._changes(config)._asdict()
    formats.CHOICE.write(path, {**identity, **outcome, **changes})


def load_tuned(path: StrPath, function: Callable[..., Any], *args: Any) -> Callable[..., Any]:
    """Applies the layouts and rewrites that tuning saved to a function.

    Args:
        path: a file that `Tuned.save`, `LayoutSpace.save` or `tpugraphs tune --out` wrote.
        function: the function that was tuned.
        *args: its arguments. Nothing is searched or measured, so arrays may be given as
            `jax.ShapeDtypeStruct`s.

    Returns:
        The tuned function, jitted, for arguments of these shapes and types.

    Raises:
        InputError: if the function's operations, or its arguments' shapes or types, have changed.

    Examples:
        >>> import jax.numpy as jnp
        >>> import tpugraphs as tg
        >>> def block(x, w):
        ...     return jnp.tanh(x @ w) @ w.T
        >>> x, w = jnp.ones((256, 512)), jnp.ones((512, 512))  # doctest: +SKIP
        >>> tg.tune(block, x, w).save("block.json")  # doctest: +SKIP
        >>> faster = tg.load_tuned("block.json", block, x, w)  # doctest: +SKIP
        >>> faster(x, w).shape  # doctest: +SKIP
        (256, 512)
    """
    path = Path(path).expanduser()
    if not path.is_file():
        raise InputError(f"{path}: no such file. Give one that tuning saved.")
    saved = formats.CHOICE.read(path, _Choice, _REMEDY)
    space = LayoutSpace(function, *args)
    changes = Changes(saved.layouts, saved.rewrites)
    with concerning(path):
        _require_same_program(path, saved, space)
        if not _changes_fit(changes, space):
            raise InputError(f"is damaged: its changes do not fit the program's tensors. {_REMEDY}")
    if saved.estimated:
        warn(f"{path} was chosen by a compiler's estimates, and was neither measured nor checked.")
    return space._changed(changes)


def _require_same_program(path: Path, saved: _Choice, space: LayoutSpace) -> None:
    """Refuses a choice for another program. Under another JAX, equal outlines earn a warning."""
    if saved.program == structure_checksum(space._function.jaxpr_without_updates):
        return
    if saved.jax == jax.__version__ or saved.outline != _outline(space):
        raise InputError(
            "was chosen for another program: the function or its arguments' shapes or "
            f"types have changed. {_REMEDY}"
        )
    warn(
        f"{path} was chosen with JAX {saved.jax}, so only the function's shapes could "
        "be compared. Its layouts may no longer be the fastest."
    )


def _outline(space: LayoutSpace) -> str:
    """Returns a checksum of the shapes of the arguments, results and sites.

    Unlike that of the jaxpr, it outlasts a change in how JAX traces.
    """
    jaxpr = space._function.jaxpr_without_updates
    avals: list[Any] = [*jaxpr.in_avals, *jaxpr.out_avals]
    array_types = [(aval.shape, str(aval.dtype)) for aval in avals]
    site_shapes = [site.shapes for site in space._sites]
    return hashlib.sha256(repr((array_types, site_shapes)).encode()).hexdigest()


def _changes_fit(changes: Changes, space: LayoutSpace) -> bool:
    """Says whether every change names a site of the function, and is one that the site allows."""
    site_numbers = range(len(space._sites))
    for site, layouts in changes.layouts.items():
        if site not in site_numbers or not _layouts_fit(layouts, space._sites[site]):
            return False
    return all(
        site in site_numbers and name in space._rewrites(site)
        for site, name in changes.rewrites.items()
    )


def _layouts_fit(layouts: Sequence[Axes], site: Site) -> bool:
    """Says whether each of a site's tensors has a layout: none, or an order of all its axes."""
    if len(layouts) != len(site.shapes):
        return False
    return all(
        not axes or sorted(axes) == list(range(len(shape)))
        for axes, shape in zip(layouts, site.shapes, strict=True)
    )
