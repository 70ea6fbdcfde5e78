# The public names, which `__init__.py` loads from here on first use.
from . import layers as layers, losses as losses, metrics as metrics
from .base.errors import DivergenceError as DivergenceError, InputError as InputError
from .base.report import Report as Report
from .comparing.compare import compare as compare
from .comparing.comparison import Comparison as Comparison
from .comparing.standing import Candidate as Candidate
from .data.configs import Configs as Configs, export_config as export_config
from .data.graph import Graph as Graph
from .data.loading import load as load, load_all as load_all
from .data.profiles.loading import load_profiles as load_profiles
from .data.profiles.profile import Profile as Profile
from .data.record import Record as Record
from .data.tfgnn import (
    from_graph_tensor as from_graph_tensor,
    graph_schema as graph_schema,
    to_graph_tensor as to_graph_tensor,
)
from .losses import Loss as Loss
from .programs.meshes import simulated_mesh as simulated_mesh
from .programs.transformer.model import Transformer as Transformer
from .ranking.contest.run import Contest as Contest, contest as contest
from .ranking.evaluation.crossval import (
    crossval as crossval,
    paired_difference as paired_difference,
)
from .ranking.evaluation.explanation import explain as explain
from .ranking.evaluation.kaggle import score as score, submit as submit
from .ranking.evaluation.plots import (
    plot_learning as plot_learning,
    plot_ranks as plot_ranks,
    plot_segments as plot_segments,
    plot_slowdowns as plot_slowdowns,
    plot_taus as plot_taus,
)
from .ranking.evaluation.references import evaluate_references as evaluate_references
from .ranking.evaluation.report import evaluate as evaluate
from .ranking.features.nodes import Widths as Widths
from .ranking.features.settings import Feature as Feature
from .ranking.models.model import CostModel as CostModel
from .ranking.models.network import ModelSettings as ModelSettings, Network as Network
from .ranking.models.predictor import Ensemble as Ensemble, Predictor as Predictor
from .ranking.sharing.batch import Batch as Batch
from .ranking.training.run import train as train
from .scripts.script import Script as Script
from .serving.answer import ServingEstimate as ServingEstimate
from .serving.estimate import estimate_serving as estimate_serving
from .serving.plan import ServingPlan as ServingPlan
from .serving.planning import plan_serving as plan_serving
from .timing.estimate import estimate as estimate
from .timing.reports.answer import Estimate as Estimate
from .timing.reports.diagnosis.buffers import BufferEstimate as BufferEstimate
from .timing.reports.diagnosis.evidence import Finding as Finding
from .timing.reports.kernel_rows import KernelEstimate as KernelEstimate
from .timing.reports.scenario import Scenario as Scenario
from .timing.reports.script_answer import ScriptEstimate as ScriptEstimate, ScriptRun as ScriptRun
from .timing.script import estimate_script as estimate_script
from .timing.time_model import TimeModel as TimeModel
from .tuning.collection import collect as collect
from .tuning.space import (
    LayoutSpace as LayoutSpace,
    SearchSpace as SearchSpace,
    load_tuned as load_tuned,
)
from .tuning.tuner import Tuned as Tuned, tune as tune

__all__: list[str]
__version__: str
