"""Rematerialisation: which of a layer's activations are kept for the backward pass, and where.

The forward pass marks its large activations with `checkpoint_name`:

- "input": the layer's input, which is always kept, on the device unless it is offloaded.
- "qkv": the queries, keys and values.
- "attn_out": attention's result, before its output projection.
- "out_proj": the result of that projection.
- "mlp_in": the results of the MLP's first matmuls.
- "mlp_out": the result of its last matmul.
"""

from collections.abc import Callable, Collection
from typing import Any

import jax
from jax.extend.core import Primitive

from tpugraphs.base.errors import InputError
from tpugraphs.xla.internals import cudnn

_KEEPABLE = ("qkv", "attn_out", "out_proj", "mlp_in", "mlp_out")
OPTIMISER = "optimiser"  # This is no activation, but `offload` takes it for the optimiser's state.
_OFFLOADABLE = ("input", *_KEEPABLE, OPTIMISER)
# Each of these values of `remat` is short for the activations that it keeps.
_SHORTHANDS = {"full": "", "none": "+".join(_KEEPABLE), "matmuls": "qkv+out_proj+mlp_in+mlp_out"}


def kept_activations(remat: str) -> set[str]:
    """Returns the activations that a value of the option `remat` keeps."""
    return _parse_names("remat", _SHORTHANDS.get(remat, remat), _KEEPABLE)


def offloaded_names(offload: str) -> set[str]:
    """Returns what a value of the option `offload` sends to the host."""
    return _parse_names("offload", offload, _OFFLOADABLE)


def checkpoint_policy(
    kept: set[str], offloaded: set[str], *, keeps_all_matmuls: bool
) -> Callable[..., Any]:
    """Returns a policy for `jax.checkpoint`.

    Elementwise work is always done again, as the compiler would do it.

    Args:
        kept: the activations that stay on the device.
        offloaded: the activations that the host keeps.
        keeps_all_matmuls: whether the results of matmuls without a name are kept too. It is ignored
            if anything is offloaded.
    """
    policies = jax.checkpoint_policies
    if offloaded:
        return policies.save_and_offload_only_these_names(
            names_which_can_be_saved=kept,
            names_which_can_be_offloaded=offloaded,
            offload_src="device",
            offload_dst="pinned_host",
        )
    has_kept_name = policies.save_only_these_names(*kept)

    def is_kept(primitive: Primitive, *args: Any, **params: Any) -> bool:
        if cudnn.is_forward(primitive):  # The softmax statistics of cuDNN's kernel have no name.
            return "attn_out" in kept
        if has_kept_name(primitive, *args, **params):
            return True
        return keeps_all_matmuls and policies.dots_saveable(primitive, *args, **params)

    return is_kept


def _parse_names(option: str, text: object, known: Collection[str]) -> set[str]:
    """Returns the names in a text such as "qkv+mlp_in", which must all be known."""
    if isinstance(text, str):
        names = set(text.split("+")) - {""}
        if names.issubset(known):
            return names
    shorthands = "full, none, matmuls, or " if option == "remat" else ""
    raise InputError(f"{option} is {text!r}. Give {shorthands}any of {'+'.join(known)}.")
