"""The sizes of a decoder-only transformer, and the weights and FLOPs that follow from them."""

from collections import Counter
from dataclasses import KW_ONLY, dataclass
from math import prod
from numbers import Integral
from typing import NamedTuple

from tpugraphs.base.errors import InputError

MOST_LAYERS = 4096  # This limit on input is far beyond any real model.
_LARGEST_SIZE = 1 << 22  # The same holds for this limit on every other size.

_POSITIVE_FIELDS = (
    "layers",
    "d_model",
    "heads",
    "kv_heads",
    "head_dim",
    "d_ff",
    "vocab",
    "experts_every",
)
_NON_NUMERIC_FIELDS = ("windows", "serving_weights", "serving_matmuls")

_FLOPS_PER_MULTIPLY_ADD = 2
_MATMULS_PER_TRAINED_MATMUL = 3  # One runs forwards, and one for each operand's gradient.


class Weight(NamedTuple):
    """The description of one array of weights.

    Attributes:
        shape: its shape in one layer.
        axes: what each dimension runs over, which decides the mesh axes that split it: "embed" (the
            model's width), "heads", "mlp", "vocab" or "experts". None is never split.
    """

    shape: tuple[int, ...]
    axes: tuple[str | None, ...]


class Tokens(NamedTuple):
    """The work of one call of a step.

    Attributes:
        per_call: the number of tokens.
        model_flops: the FLOPs of all of them, as `flops_per_token` counts those.
    """

    per_call: int
    model_flops: float


class LayerKind(NamedTuple):
    """What may differ between the layers of one model.

    Attributes:
        window: how many tokens attention sees, or 0 if it sees all earlier tokens.
        has_experts: whether the layer has a mixture of experts.
    """

    window: int
    has_experts: bool


@dataclass(frozen=True)
class Dimensions:
    """The fields of a `Transformer`, whose docstring describes each of them.

    They have a class to themselves, so that code can count with them without importing the program.
    """

    layers: int
    d_model: int
    heads: int
    kv_heads: int
    head_dim: int
    d_ff: int
    vocab: int
    gated_mlp: bool = True
    tied_embeddings: bool = False
    experts: int = 0
    experts_per_token: int = 0
    _: KW_ONLY
    windows: tuple[int, ...] = ()
    shared_d_ff: int = 0
    dense_d_ff: int = 0
    dense_layers: int = 0
    experts_every: int = 1
    q_rank: int = 0
    kv_rank: int = 0
    rope_dim: int = 0
    qk_norm: bool = False
    post_norms: bool = False
    positions: int = 0
    value_dim: int = 0
    serving_weights: str = "bfloat16"
    serving_matmuls: str = "bfloat16"

    def __post_init__(self) -> None:
        for name, size in vars(self).items():
            if name not in _NON_NUMERIC_FIELDS:
                _require_size(name, size)
        for window in self.windows:
            _require_size("a window", window)
        if self.heads % self.kv_heads:
            raise InputError(f"{self.heads} heads cannot share {self.kv_heads} kv_heads evenly.")
        if self.experts and not 0 < self.experts_per_token <= self.experts:
            raise InputError(f"experts_per_token must be from 1 to the {self.experts} experts.")
        object.__setattr__(self, "windows", tuple(self.windows))  # A list could not be hashed.

    @property
    def value_depth(self) -> int:
        """The size of each head's values."""
        return self.value_dim or self.head_dim

    @property
    def parameters(self) -> int:
        """The number of weights in the model. Biases are left out."""
        total = _count_parameters(outer_weights(self))
        for layer_kind, layers in layer_kinds(self).items():
            total += layers * _count_parameters(layer_weights(self, layer_kind))
        return total

    @property
    def active_parameters(self) -> int:
        """The number of weights that one token meets: all but those of the experts it skips."""
        expert_layers = sum(
            layers for layer_kind, layers in layer_kinds(self).items() if layer_kind.has_experts
        )
        skipped_experts = self.experts - self.experts_per_token
        parameters_per_expert = _count_parameters(_mlp_weights(self, self.d_ff))
        return self.parameters - expert_layers * skipped_experts * parameters_per_expert


def flops_per_token(model: Dimensions, job: str, length: int, *, is_frozen: bool = False) -> float:
    """Returns a token's model FLOPs, as MaxText counts them.

    Nothing counts as recomputed, and attention counts only what its causal mask leaves. Frozen
    weights need no gradient, and their adapters are too small to count.
    """
    # Of the weights outside the layers, only the output head is multiplied.
    head_weights = model.vocab * model.d_model
    weights_in_layers = model.active_parameters - _count_parameters(outer_weights(model))
    multiplied_weights = weights_in_layers + head_weights
    if job == "prefill":  # Only the last token meets the head.
        multiplied_weights -= head_weights * (length - 1) // length

    keys_seen = 0.0  # By the mean token, in all layers together.
    for layer_kind, layers in layer_kinds(model).items():
        reach = min(layer_kind.window or length, length)
        if job == "decode":
            keys_seen += layers * reach
        else:  # The first `reach` tokens see only half as many keys on average.
            keys_seen += layers * (reach * (1 - reach / length / 2))
    key_and_value_depth = model.head_dim + model.rope_dim + model.value_depth
    attention_multiplies = keys_seen * model.heads * key_and_value_depth

    forward_flops = _FLOPS_PER_MULTIPLY_ADD * (multiplied_weights + attention_multiplies)
    if job != "train":
        return forward_flops
    spared_flops = _FLOPS_PER_MULTIPLY_ADD * multiplied_weights if is_frozen else 0
    return _MATMULS_PER_TRAINED_MATMUL * forward_flops - spared_flops


def layer_kinds(model: Dimensions) -> dict[LayerKind, int]:
    """Returns how many layers are of each kind.

    The program stacks the layers of each kind and scans over them. That changes the order of the
    layers, which changes no cost.
    """
    windows = model.windows or (0,)
    return Counter(
        LayerKind(windows[index % len(windows)], _has_experts(model, index))
        for index in range(model.layers)
    )


def outer_weights(model: Dimensions) -> dict[str, Weight]:
    """Returns the weights outside the layers: the embeddings, the output head and the last norm."""
    weights = {"embedding": Weight((model.vocab, model.d_model), ("vocab", "embed"))}
    if not model.tied_embeddings:
        weights["head"] = weights["embedding"]
    if model.positions:
        weights["positions"] = Weight((model.positions, model.d_model), (None, "embed"))
    weights["norm"] = _norm_scale(model.d_model)
    return weights


def layer_weights(model: Dimensions, layer_kind: LayerKind) -> dict[str, Weight]:
    """Returns the weights of one layer.

    A shared expert has the same names as a dense MLP. The routed experts' start with "expert_".
    """
    norms = ["attention_norm", "mlp_norm"]
    if model.post_norms:
        norms += ["post_attention_norm", "post_mlp_norm"]
    weights = dict.fromkeys(norms, _norm_scale(model.d_model))
    weights |= _attention_weights(model)
    if not layer_kind.has_experts:
        return weights | _mlp_weights(model, model.dense_d_ff or model.d_ff)

    weights["router"] = Weight((model.d_model, model.experts), ("embed", None))
    for name, (shape, axes) in _mlp_weights(model, model.d_ff).items():
        weights[f"expert_{name}"] = Weight((model.experts, *shape), ("experts", *axes))
    if model.shared_d_ff:
        weights |= _mlp_weights(model, model.shared_d_ff)
    return weights


def _require_size(name: str, size: object) -> None:
    least = 1 if name in _POSITIVE_FIELDS else 0
    most = MOST_LAYERS if name == "layers" else _LARGEST_SIZE
    if not (isinstance(size, Integral) and least <= int(size) <= most):
        raise InputError(f"{name} is {size!r}. Give a whole number, {least} to {most:,}.")


def _has_experts(model: Dimensions, layer_index: int) -> bool:
    if not model.experts or layer_index < model.dense_layers:
        return False
    return (layer_index + 1) % model.experts_every == 0


def _attention_weights(model: Dimensions) -> dict[str, Weight]:
    width = model.d_model
    # Latent attention projects its input down first, and makes the heads from the narrow result.
    query_input_width = model.q_rank or width
    kv_input_width = model.kv_rank or width
    query_depth = model.head_dim + model.rope_dim
    weights = {
        "query": Weight((query_input_width, model.heads, query_depth), ("embed", "heads", None)),
        "out": Weight((model.heads, model.value_depth, width), ("heads", None, "embed")),
        # These two are flat, so that more devices than there are heads can split them.
        "key": Weight((kv_input_width, model.kv_heads * model.head_dim), ("embed", "heads")),
        "value": Weight((kv_input_width, model.kv_heads * model.value_depth), ("embed", "heads")),
    }
    if model.q_rank:
        weights["query_down"] = Weight((width, model.q_rank), ("embed", None))
        weights["query_down_norm"] = _norm_scale(model.q_rank)
    if model.kv_rank:
        weights["kv_down"] = Weight((width, model.kv_rank + model.rope_dim), ("embed", None))
        weights["kv_down_norm"] = _norm_scale(model.kv_rank)
    if model.qk_norm:
        weights["query_norm"] = _norm_scale(model.head_dim)
        weights["key_norm"] = _norm_scale(model.head_dim)
    return weights


def _mlp_weights(model: Dimensions, hidden_width: int) -> dict[str, Weight]:
    up = Weight((model.d_model, hidden_width), ("embed", "mlp"))
    down = Weight((hidden_width, model.d_model), ("mlp", "embed"))
    if model.gated_mlp:
        return {"gate": up, "up": up, "down": down}
    return {"up": up, "down": down}


def _norm_scale(width: int) -> Weight:
    return Weight((width,), (None,))


def _count_parameters(weights: dict[str, Weight]) -> int:
    return sum(prod(weight.shape) for weight in weights.values())
