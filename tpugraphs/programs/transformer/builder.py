"""A `Transformer.build` that has not been called yet, for code that must plan how to call it.

Users hand `model.build` to `compare` like any function of their own. To search for a mesh, the
comparison also needs the model's sizes. So `model.build` is a `Builder`: an object that is called
like a method, and that holds its model.
"""

import inspect
from collections.abc import Callable, Mapping
from functools import partial, update_wrapper
from types import MethodType
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, Self, TypeVar, overload

from tpugraphs.base.errors import InputError
from tpugraphs.programs.transformer.dimensions import Dimensions
from tpugraphs.programs.transformer.setup import Setup, abstract_mesh

_Options = ParamSpec("_Options")
_Program = TypeVar("_Program")

_LONGEST_QUOTED_NAME_CHARACTERS = 80  # An error quotes no more of an option that it does not know.


class Builder(Generic[_Options, _Program]):
    """The `build` method of one model, with that method's name, signature and docstring.

    Attributes:
        model: the model whose programs it builds.
    """

    def __init__(
        self, model: Dimensions, method: Callable[Concatenate[Any, _Options], _Program]
    ) -> None:
        self.model = model
        self._method = MethodType(method, model)
        update_wrapper(self, self._method)

    def __call__(self, *args: _Options.args, **keywords: _Options.kwargs) -> _Program:
        return self._method(*args, **keywords)

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        """Returns itself. `help` shows a signature only for an object that has this method."""
        return self

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Dimensions, str]]:
        """Pickles only the model and the method's name, as Python does for a method."""
        return getattr, (self.model, self._method.__name__)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Builder) and self._method == other._method

    def __hash__(self) -> int:
        return hash(self._method)

    def __repr__(self) -> str:
        return f"{self.model!r}.{self._method.__name__}"


class BuilderMethod(Generic[_Options, _Program]):
    """Decorates a model's method, so that `model.method` is a `Builder`."""

    def __init__(self, method: Callable[Concatenate[Any, _Options], _Program]) -> None:
        self._method = method
        update_wrapper(self, method)  # type: ignore[arg-type]  # Doctest looks for it here.

    @overload
    def __get__(
        self, model: None, owner: type
    ) -> Callable[Concatenate[Any, _Options], _Program]: ...

    @overload
    def __get__(self, model: Dimensions, owner: type) -> Builder[_Options, _Program]: ...

    def __get__(self, model: Dimensions | None, owner: type) -> Callable[..., _Program]:
        """Returns a model's `Builder`, or the plain function if it is looked up on the class."""
        if model is None:
            return self._method
        return Builder(model, self._method)


class LanguageModel(NamedTuple):
    """A `Transformer.build`, of which a `functools.partial` may have fixed some keywords.

    Attributes:
        model: the model whose programs it builds.
        defaults: the value of each keyword but `mesh`, unless a call gives another.
        fixed_keywords: the keywords whose defaults come from the `functools.partial`.
    """

    model: Dimensions
    defaults: dict[str, Any]
    fixed_keywords: frozenset[str]

    @classmethod
    def of(cls, build: Callable[..., Any]) -> "LanguageModel | None":
        """Returns the language model that a function builds.

        The result is None for any function but a `Transformer.build`, and for one whose mesh is
        fixed, since that leaves no mesh to plan.
        """
        builder = build
        fixed_keywords: frozenset[str] = frozenset()
        if isinstance(build, partial):
            builder = build.func
            fixed_keywords = frozenset(build.keywords)
        if not isinstance(builder, Builder):
            return None

        parameters = inspect.signature(build).parameters
        if "mesh" not in parameters or parameters["mesh"].default is not None:
            return None
        defaults = {name: parameter.default for name, parameter in parameters.items()}
        del defaults["mesh"]
        return cls(builder.model, defaults, fixed_keywords)

    def setup(self, choice: Mapping[str, Any]) -> Setup:
        """Plans a call with these keywords. A "mesh" among them gives the sizes of its axes."""
        options = {name: value for name, value in choice.items() if name not in ("mesh", "device")}
        unknown_options = options.keys() - self.defaults.keys()
        if unknown_options:
            name = min(unknown_options)[:_LONGEST_QUOTED_NAME_CHARACTERS]
            known_options = ", ".join(self.defaults)
            raise InputError(f"is given {name}, but a language model takes {known_options}.")
        mesh = abstract_mesh(choice.get("mesh", {"data": 1}))
        return Setup.of(self.model, mesh, self.defaults | options)
