"""The settings of a training run."""

from typing import Literal

from pydantic import Field

from tpugraphs.data.schema import Kind
from tpugraphs.inputs.prepared import InputSettings
from tpugraphs.models.network import ModelSettings
from tpugraphs.settings import Settings


class TrainingSettings(Settings):
    steps: int = Field(ge=1, lt=2**31)
    graphs_per_step: int = Field(ge=1, le=4096)
    configs_per_graph: int = Field(ge=2, le=8192)
    states_per_graph: int = Field(ge=1)
    loss: Literal["pairwise_hinge", "pairwise_logistic", "list_mle", "mse"]
    mse_weight: float = Field(ge=0)
    dropout: float = Field(ge=0, lt=1)
    learning_rate: float = Field(gt=0)
    warmup: float = Field(ge=0, lt=1)
    weight_decay: float = Field(ge=0)
    clip_norm: float = Field(gt=0)


class ValidationSettings(Settings):
    every: int = Field(ge=1)
    configs_per_graph: int = Field(ge=2)
    metric: Literal["kendall_tau", "top5_slowdown"]


class Recipe(Settings):
    kind: Kind
    inputs: InputSettings
    model: ModelSettings
    training: TrainingSettings
    validation: ValidationSettings
