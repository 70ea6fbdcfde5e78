"""The network written out densely in float64, with no states, plans, padding or chunks."""

import numpy as np
from scipy.special import softmax

from tpugraphs.inputs.features import node_features
from tpugraphs.inputs.pruning import prune


def gelu(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def reference_scores(model, graph, rows):
    """`rows` holds distinct configs in the dataset's shape."""
    weights = {name: np.asarray(array, float) for name, array in model._weights.items()}
    inputs, settings = model._description.inputs, model._description.model

    def linear(name, x):
        return x @ weights[f"{name}.kernel"] + weights.get(f"{name}.bias", 0)

    def slots(tokens):
        return weights["embedding.slots.embedding"][tokens].reshape(*tokens.shape[:-1], -1)

    kept, edges = prune(graph, inputs.hops if inputs.prune else None)
    nodes = node_features(graph, kept, inputs.extras)
    opcodes = weights["embedding.opcodes.embedding"][nodes.opcodes]
    values = (nodes.values - weights["embedding.mean"]) / weights["embedding.spread"]
    by_node = linear("embedding.node", np.hstack([opcodes, values, slots(nodes.layouts)]))

    if graph.kind == "tile":
        raw = np.repeat(rows[:, None], len(kept), axis=1)
        options = np.log1p(raw)
    else:
        raw = np.full((len(rows), len(kept), 18), -2)
        raw[:, np.searchsorted(kept, graph.node_config_ids)] = rows
        options = slots(raw + 2)
    if settings.attention:
        shares = (raw[:, None] == raw[None]).all(axis=-1).mean(axis=0)[..., None]
        options = np.concatenate([options, shares, np.log(shares + 0.02)], axis=-1)
    states = by_node + linear("embedding.option", options)  # [configs, nodes, width]

    consumes = np.zeros((len(kept), len(kept)))
    consumes[tuple(np.searchsorted(kept, edges).T)] = 1
    means = [a / np.maximum(a.sum(axis=1, keepdims=True), 1) for a in (consumes, consumes.T)]
    for depth in range(settings.layers + 1):
        name = f"activations.{depth}"
        centred = states - states.mean(axis=-1, keepdims=True)
        normal = centred / np.sqrt(states.var(axis=-1, keepdims=True) + 1e-6)
        shown = gelu(normal * weights[f"{name}.norm.scale"] + weights[f"{name}.norm.bias"])
        if settings.attention:
            temperature = np.exp(weights[f"{name}.attention.log_temperature"])
            attention = np.minimum(len(rows) * softmax(shown / temperature, axis=0), 8)
            shown = np.concatenate([shown, shown * attention], axis=-1)
        if depth < settings.layers:
            sent = np.split(linear(f"rounds.{depth}.neighbours", shown), 2, axis=-1)
            own = linear(f"rounds.{depth}.own", shown)
            states = states + own + means[0] @ sent[0] + means[1] @ sent[1]
    scores = linear("cost", gelu(linear("head", shown))).sum(axis=1)
    if settings.readout == "pooled":
        pooled = scores - scores.mean(axis=0)
        hidden = gelu(linear("pooled_head.hidden", pooled))
        scores = linear("pooled_head.direct", pooled) + linear("pooled_head.output", hidden)
    scores = scores[:, 0]
    return scores - scores.mean()
