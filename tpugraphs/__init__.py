"""A learned cost model for TPU/XLA graphs. A lower score means faster, everywhere.

The names listed here are the public interface. They load on first use, so that reading a file
does not import JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tpugraphs.cost_model import CostModel
    from tpugraphs.data.configs import Configs
    from tpugraphs.data.graph import Graph
    from tpugraphs.data.loading import load, load_all
    from tpugraphs.data.record import Record
    from tpugraphs.data.tfgnn import from_graph_tensor, graph_schema, to_graph_tensor
    from tpugraphs.errors import DivergenceError, InputError
    from tpugraphs.evaluation.explanation import explain
    from tpugraphs.evaluation.kaggle.scoring import score
    from tpugraphs.evaluation.kaggle.submitting import submit
    from tpugraphs.evaluation.plots.learning import plot_learning
    from tpugraphs.evaluation.plots.rankings import plot_ranks, plot_slowdowns
    from tpugraphs.evaluation.plots.segments import plot_segments
    from tpugraphs.evaluation.plots.taus import plot_taus
    from tpugraphs.evaluation.references import evaluate_references
    from tpugraphs.evaluation.report import evaluate
    from tpugraphs.training.run import train
    from tpugraphs.tuning.choice import load_tuned
    from tpugraphs.tuning.collection import collect
    from tpugraphs.tuning.space import LayoutSpace
    from tpugraphs.tuning.tuned import Tuned
    from tpugraphs.tuning.tuner import tune

__all__ = [
    "Configs",
    "CostModel",
    "DivergenceError",
    "Graph",
    "InputError",
    "LayoutSpace",
    "Record",
    "Tuned",
    "collect",
    "evaluate",
    "evaluate_references",
    "explain",
    "from_graph_tensor",
    "graph_schema",
    "load",
    "load_all",
    "load_tuned",
    "plot_learning",
    "plot_ranks",
    "plot_segments",
    "plot_slowdowns",
    "plot_taus",
    "score",
    "submit",
    "to_graph_tensor",
    "train",
    "tune",
]

_HOMES = {
    "Configs": "data.configs",
    "CostModel": "cost_model",
    "DivergenceError": "errors",
    "Graph": "data.graph",
    "InputError": "errors",
    "LayoutSpace": "tuning.space",
    "Record": "data.record",
    "Tuned": "tuning.tuned",
    "collect": "tuning.collection",
    "evaluate": "evaluation.report",
    "evaluate_references": "evaluation.references",
    "explain": "evaluation.explanation",
    "from_graph_tensor": "data.tfgnn",
    "graph_schema": "data.tfgnn",
    "load": "data.loading",
    "load_all": "data.loading",
    "load_tuned": "tuning.choice",
    "plot_learning": "evaluation.plots.learning",
    "plot_ranks": "evaluation.plots.rankings",
    "plot_segments": "evaluation.plots.segments",
    "plot_slowdowns": "evaluation.plots.rankings",
    "plot_taus": "evaluation.plots.taus",
    "score": "evaluation.kaggle.scoring",
    "submit": "evaluation.kaggle.submitting",
    "to_graph_tensor": "data.tfgnn",
    "train": "training.run",
    "tune": "tuning.tuner",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version(__name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
