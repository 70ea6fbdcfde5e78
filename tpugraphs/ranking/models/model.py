"""Defines `CostModel`: a network, its weights, and the settings with which it reads a graph."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import jax
import numpy as np
from numpy.typing import NDArray

from tpugraphs.base.arrays import checksum, round_up
from tpugraphs.base.errors import InputError
from tpugraphs.base.files import StrPath
from tpugraphs.data.configs import ConfigsLike, configs_for
from tpugraphs.data.graph import Graph
from tpugraphs.data.record import Record, collection_of
from tpugraphs.data.schema import Kind
from tpugraphs.gnn import storage
from tpugraphs.gnn.weights import Weights, default_jax_settings
from tpugraphs.ranking.features.search import come_from_a_search
from tpugraphs.ranking.features.settings import Feature
from tpugraphs.ranking.models.network import Network
from tpugraphs.ranking.models.predictor import Ensemble, Predictor
from tpugraphs.ranking.models.scorer import Scorer
from tpugraphs.ranking.models.scoring import Scores, Scoring
from tpugraphs.ranking.models.spec import ModelSpec, merged, read_model
from tpugraphs.ranking.sharing.segments import cut

_PRETRAINED_FOLDER = Path(__file__).parents[2] / "pretrained"
_LARGEST_CACHE_MIB = 16384
_FEWEST_VARIANTS = 8  # `CostModel.spread` compares at least this many variants of a model.
_WEIGHT_NOISE = 0.05  # The standard deviation of what is added to each weight of a variant.


@dataclass(frozen=True, eq=False, repr=False)
class CostModel:
    """A model that scores the configs of a graph. A lower score means a faster config.

    Get one from `train`, `CostModel.load` or `CostModel.pretrained`.

    A score is not a time. It is relative to a set of configs of the same graph, the *context*.
    Scores are shifted so that their mean over the context's distinct configs is 0. The context is
    also an input to the model, which sees which options are common there, and how a node's option
    differs from that node's options in the other configs. So two scores can be compared only if
    they have the same context. `predict` makes its configs their own context, and `scorer` fixes
    one context for many calls.

    Wherever configs are expected, a `Configs` or an array in the dataset's shape will do.

    Attributes:
        spec: the settings and provenance, under the keys of `model.json`.
        weights: the arrays by their path in the network, such as "head.kernel".

    Examples:
        >>> import tpugraphs as tg
        >>> model = tg.CostModel.pretrained("layout")  # doctest: +SKIP
        >>> record = tg.load("program.npz")  # doctest: +SKIP
        >>> scores = model.predict(record.graph, record.configs)  # doctest: +SKIP
        >>> best_five = model.rank(record.graph, record.configs, top_k=5)  # doctest: +SKIP
    """

    spec: ModelSpec
    weights: Weights

    @classmethod
    @default_jax_settings()
    def load(
        cls,
        folder: StrPath,
        *,
        network: type[Network] | str | None = None,
        features: Sequence[Feature | str] = (),
    ) -> Self:
        """Opens a model folder. No code is imported but what the arguments name.

        Args:
            folder: a folder that `save` or `train(out=...)` wrote.
            network: your own network, if the model was trained with one. Give the class itself,
                `module:name` or `file.py:name`.
            features: your own features, if the model was trained with any, in the same order. Give
                each as the function itself, `module:name` or `file.py:name`.

        Returns:
            The model.

        Raises:
            InputError: if the folder holds no intact model, or code that it needs is not given.
        """
        spec, weights = read_model(Path(folder).expanduser(), network, features)
        return cls(spec, jax.device_put(weights))

    @classmethod
    def pretrained(cls, name: str = "layout") -> Self:
        """Opens a model that comes with the package. `docs/model-card.md` has its data and limits.

        Args:
            name: "layout" for the candidates of a genetic search, "layout-random" for candidates
                that were drawn at random, or "tile".

        Returns:
            The model.
        """
        if name not in pretrained_names():
            raise InputError(
                f"no pretrained model is called {name!r}, only: {', '.join(pretrained_names())}. "
                "Train one with `tpugraphs train PATH --out DIR`."
            )
        return cls.load(_PRETRAINED_FOLDER / name)

    @classmethod
    @default_jax_settings()
    def ensemble(cls, models: Iterable[Predictor]) -> "Self | Ensemble":
        """Combines several models into one.

        Args:
            models: any predictors, all for layout or all for tile.

        Returns:
            A `CostModel`, if these are up to 64 `CostModel`s with the same settings, such as seeds
            of one recipe. It gives the mean of their scores, and builds each batch only once. Any
            other predictors give an `Ensemble`, which averages their ranks.
        """
        predictors = list(models)
        cost_models = [model for model in predictors if isinstance(model, CostModel)]
        if not predictors or len(cost_models) < len(predictors):
            return Ensemble(predictors)
        spec = merged([model.spec for model in cost_models])
        if spec is None:
            return Ensemble(predictors)
        stacked = {}
        for name, shape in spec.network.shapes().items():
            # The arrays are flattened, because a model may already have an axis of members.
            flat = [np.ravel(model.weights[name]) for model in cost_models]
            stacked[name] = np.concatenate(flat).reshape(shape)
        return cls(spec, jax.device_put(stacked))

    def save(self, folder: StrPath, *, overwrite: bool = False) -> None:
        """Writes the model to a self-contained folder, which `CostModel.load` opens.

        Args:
            folder: where to write.
            overwrite: whether to replace another model that is already there.
        """
        weights = jax.device_get(self.weights)
        storage.RANKING.write(Path(folder).expanduser(), self.spec.model_dump(), weights, overwrite)

    @default_jax_settings()
    def untrained(self, seed: int = 0) -> Self:
        """Makes the same network as training would start it: the baseline for what training added.

        Args:
            seed: the seed of the random weights.

        Returns:
            A model with new trainable weights. It keeps the statistics that standardise its inputs.
        """
        network = self.spec.network
        no_statistics = np.zeros(0, np.float32)
        initial = network.initial_weights(seed, no_statistics, no_statistics)
        weights = self.weights | network.trainable(initial)
        return replace(self, spec=self.spec.model_copy(update={"provenance": {}}), weights=weights)

    @property
    def kind(self) -> Kind:
        """What the model ranks: "layout" or "tile"."""
        return self.spec.kind

    @property
    def trained_on(self) -> set[str]:
        """The `Graph.checksum` of each graph that the model was trained on."""
        return set(self.spec.provenance.get("graphs", []))

    @default_jax_settings()
    def predict(self, graph: Graph, configs: ConfigsLike) -> Scores:
        """Scores configs in the context of each other.

        Args:
            graph: the program or kernel, such as `record.graph`.
            configs: the candidates, such as `record.configs`.

        Returns:
            `[configs]` float64 scores, in the order given. Lower is faster.
        """
        scoring = scoring_of(self, graph)
        configs = configs_for(graph, configs)
        if len(configs) == 0:
            return np.zeros(0)
        scores, _ = scoring.predict(configs)
        return scores

    @default_jax_settings()
    def spread(self, graph: Graph, configs: ConfigsLike) -> Scores:
        """Estimates how unsure each of `predict`'s scores is.

        A spread is the standard deviation of a score among at least eight variants of the model, so
        it takes that many times as long as `predict`. A variant is a copy of the network with
        Gaussian noise of 0.05 added to its weights. If the model is an ensemble, each of its
        members gives equally many variants.

        The order of two configs counts as *sure* if their scores differ by more than their two
        spreads together. This picks sure pairs no better than the gap between their scores does,
        which costs nothing.

        Args:
            graph: the program or kernel.
            configs: the candidates.

        Returns:
            `[configs]` spreads, in the unit of the scores.
        """
        scores = [variant.predict(graph, configs) for variant in _variants(self)]
        return np.std(scores, axis=0)

    def rank(
        self, graph: Graph, configs: ConfigsLike, top_k: int | None = None
    ) -> NDArray[np.intp]:
        """Orders configs by their scores.

        Args:
            graph: the program or kernel.
            configs: the candidates.
            top_k: how many of the best to return. By default, all are returned.

        Returns:
            Indices into `configs`, fastest first. Equal configs stay in the order given.
        """
        if top_k is not None and top_k < 1:
            raise InputError(f"top_k must be at least 1, not {top_k}.")
        return np.argsort(self.predict(graph, configs), kind="stable")[:top_k]

    @default_jax_settings()
    def scorer(
        self, graph: Graph, context: ConfigsLike, *, cache_mib: float = 8
    ) -> Callable[[ConfigsLike], Scores]:
        """Makes a scoring function for search loops, whose results compare across calls.

        A config's score depends on `context` alone, never on the other configs in the call. The
        configs may use options that the context lacks. `scorer(g, c)(c)` equals `predict(g, c)`.

        Args:
            graph: the program or kernel.
            context: the configs among which later ones are placed. There must be at least one.
            cache_mib: for a layout graph, the size in MiB of a cache of results for single nodes.
                For a config that differs little from earlier ones, only the nodes that the
                difference affects are then computed. 0 turns the cache off.

        Returns:
            A function that takes configs to `[configs]` scores.
        """
        scoring = scoring_of(self, graph)
        context = configs_for(graph, context, "context")
        if len(context) == 0:
            raise InputError("the context is empty. Give at least one config to compare with.")
        if not 0 <= cache_mib <= _LARGEST_CACHE_MIB:
            raise InputError(f"cache_mib must be from 0 to {_LARGEST_CACHE_MIB}, not {cache_mib}.")
        return Scorer(scoring, graph, context, cache_mib * 2**20)

    def __repr__(self) -> str:
        return f"CostModel({self.kind}, {self.spec.model})"


def _variants(model: CostModel) -> Iterator[CostModel]:
    """Yields the model's members in turn, all equally often, with noise on their weights."""
    member_count = model.spec.model.members
    one_member = model.spec.model.model_copy(update={"members": 1})
    spec = model.spec.model_copy(update={"model": one_member})
    rng = np.random.default_rng(0)
    for variant in range(round_up(_FEWEST_VARIANTS, multiple=member_count)):
        weights = dict(model.weights)
        if member_count > 1:
            weights = {name: array[variant % member_count] for name, array in weights.items()}
        for name, array in spec.network.trainable(weights).items():
            weights[name] = array + _WEIGHT_NOISE * rng.standard_normal(array.shape, np.float32)
        yield replace(model, spec=spec, weights=weights)


def scoring_of(model: CostModel, graph: Graph) -> Scoring:
    """Prepares the graph as the model reads it, and returns the model's `Scoring` on it."""
    require_same_kind(model, graph)
    spec = model.spec
    segments = cut(graph, spec.inputs, spec.segmentation).segments
    return Scoring(spec.network, model.weights, segments, spec.inputs.feature_version)


def pretrained_names() -> list[str]:
    """Returns the names of the ranking models that come with the package."""
    return sorted(path.parent.name for path in _PRETRAINED_FOLDER.glob("*/model.json"))


def pretrained_name_for(record: Record) -> str:
    """Names the model that suits a record: by its collection, or else by its candidates."""
    if record.kind == "tile":
        return "tile"
    collection = collection_of(record)
    if collection:
        return pretrained_name_of(collection)
    return "layout" if come_from_a_search(record.configs) else "layout-random"


def pretrained_name_of(collection: str) -> str:
    """Names the model that suits one of the dataset's collections, such as "layout:xla:default"."""
    if collection.startswith("tile"):
        return "tile"
    return "layout" if collection.endswith(":default") else "layout-random"


def weights_checksum(model: CostModel) -> str:
    """Returns a short hash of the model's weights, taken in the order of their names."""
    return checksum(np.asarray(array) for _, array in sorted(model.weights.items()))


def require_same_kind(model: CostModel, graph: Graph) -> None:
    """Refuses anything but a layout graph for a layout model, or a tile graph for a tile model."""
    if not isinstance(graph, Graph):
        raise TypeError(f"expected a Graph, such as record.graph, not {type(graph).__name__}")
    if graph.kind != model.kind:
        raise InputError(
            f"this is a {graph.kind} graph, but the model ranks {model.kind} configs. Use a "
            f"{graph.kind} model with --model: `tpugraphs train PATH --out DIR` makes one from "
            f"labelled {graph.kind} records."
        )
