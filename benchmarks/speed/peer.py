"""The Kaggle winner's architecture in PyTorch Geometric, written from its published description.

It is given every fair advantage: graphs are pruned and prepared once, outside the timed scoring,
configs stay in bytes until they are needed, and inference records no gradients. For tile, where it
has no layouts to embed, the config's log sizes are joined to every node.
"""

import os
import time
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch_geometric.nn import SAGEConv

from benchmarks.speed.worker import serve

WIDTH, LIST = 128, 64


class Program(NamedTuple):
    values: Tensor  # [nodes, 134]
    opcodes: Tensor
    layouts: Tensor  # [nodes, 6] tokens
    edges: Tensor  # [2, edges]
    configurable: Tensor | None
    configs: Tensor  # [configs, configurable, 18] tokens, or [configs, 24]
    runtimes: Tensor


class Gated(nn.Module):
    """The channel gate, then cross-configuration attention."""

    def __init__(self, attention: bool) -> None:
        super().__init__()
        narrow = WIDTH // 8
        self.gate = nn.Sequential(nn.Linear(WIDTH, narrow), nn.ReLU(), nn.Linear(narrow, WIDTH))
        self.temperature = nn.Parameter(torch.tensor(0.5)) if attention else None

    def forward(self, x: Tensor) -> Tensor:
        x = x * self.gate(x).sigmoid()
        if self.temperature is None:
            return x
        return torch.cat([x, x * (x / self.temperature).softmax(dim=0)], dim=-1)


class Winner(nn.Module):
    def __init__(self, attention: bool, tile: bool) -> None:
        super().__init__()
        shown = 2 * WIDTH if attention else WIDTH
        inputs = 134 + 16 + 4 * 6 + (24 if tile else 4 * 18)
        self.opcodes, self.slots = nn.Embedding(121, 16), nn.Embedding(8, 4)
        self.inputs = nn.ModuleList([nn.Linear(inputs, WIDTH), nn.Linear(shown, WIDTH)])
        self.rounds = nn.ModuleList(SAGEConv(shown, WIDTH) for _ in range(2))
        self.gates = nn.ModuleList(Gated(attention) for _ in range(4))
        self.output = nn.Linear(shown, 1)

    def forward(self, program: Program, rows: Tensor) -> Tensor:
        shape = len(rows), len(program.values), -1
        if program.configurable is None:
            chosen = program.configs[rows, None].expand(shape)
        else:
            tokens = torch.zeros(*shape[:2], 18, dtype=torch.int32)
            tokens[:, program.configurable] = program.configs[rows].int()
            chosen = self.slots(tokens).flatten(2)
        own = [
            program.values,
            self.opcodes(program.opcodes),
            self.slots(program.layouts).flatten(1),
        ]
        x = torch.cat([torch.cat(own, dim=-1).expand(shape), chosen], dim=-1)
        for linear, gate in zip(self.inputs, self.gates, strict=False):
            x = nn.functional.gelu(gate(instance_norm(linear(x))))
        for convolution, gate in zip(self.rounds, self.gates[2:], strict=True):
            x = nn.functional.gelu(x + gate(convolution(instance_norm(x), program.edges)))
            x = nn.functional.dropout(x, 0.2, self.training)
        return self.output(x.mean(dim=1))[:, 0]


def instance_norm(x: Tensor) -> Tensor:
    """Over the nodes of `[configs, nodes, channels]`."""
    centred = x - x.mean(dim=1, keepdim=True)
    return centred * torch.rsqrt(centred.square().mean(dim=1, keepdim=True) + 1e-5)


@cache
def prepared(path: str) -> Program:
    with np.load(path) as file:
        features, edges = file["node_feat"], file["edge_index"]
        kept, configurable = np.arange(len(features)), None
        if "node_config_ids" in file:
            ids = file["node_config_ids"]
            edges = edges[np.isin(edges, ids).any(axis=1)]
            kept = np.union1d(edges, ids)
            configurable = torch.tensor(np.searchsorted(kept, ids))
            configs = file["node_config_feat"].astype(np.int8) + 2
        else:
            configs = np.log1p(file["config_feat"])
        values, ranks = features[kept, :134], (features[kept, 21:27] > 0).sum(axis=1, keepdims=True)
        return Program(
            torch.tensor((values - values.mean(axis=0)) / (values.std(axis=0) + 1e-3)),
            torch.tensor(file["node_opcode"][kept]).int(),
            torch.tensor(np.where(np.arange(6) < ranks, features[kept, 134:], -1) + 2).int(),
            torch.tensor(np.searchsorted(kept, edges).T).contiguous(),
            configurable,
            torch.tensor(configs),
            torch.tensor(file["config_runtime"]),
        )


@torch.inference_mode()
def predict(model: Winner, program: Program, rows: list[int], chunk: int) -> Tensor:
    model.eval()
    return torch.cat([model(program, part) for part in torch.tensor(rows).split(chunk)])


def score(path: str, rows: list[int], attention: bool) -> dict[str, Any]:
    """`PAIRS_AT_ONCE` (node, config) pairs go into a chunk: a small one stays in the cache."""
    program = prepared(path)
    chunk = max(int(os.environ["PAIRS_AT_ONCE"]) // len(program.values), 2)
    model = Winner(attention, tile=program.configurable is None)
    started = time.perf_counter()
    assert predict(model, program, rows, chunk).isfinite().all()
    seconds = time.perf_counter() - started
    return {"seconds": seconds, "parameters": sum(p.numel() for p in model.parameters())}


def train(paths: list[str], steps: int) -> dict[str, Any]:
    torch.manual_seed(0)
    started = time.perf_counter()
    programs, model = [prepared(path) for path in paths], Winner(attention=True, tile=False)
    distinct = [
        torch.tensor([*{c.numpy().tobytes(): i for i, c in enumerate(p.configs)}.values()])
        for p in programs
    ]
    optimiser = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=1e-5)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser,
        lambda step: min((step + 1) / (steps / 20), (1 + np.cos(np.pi * step / steps)) / 2),
    )
    for step in range(steps):
        program, pool = programs[step % len(paths)], distinct[step % len(paths)]
        picked = pool[torch.randperm(len(pool))[:LIST]]
        scores, runtimes = model.train()(program, picked), program.runtimes[picked]
        loss = (1 - (scores[:, None] - scores))[runtimes[:, None] > runtimes].relu().mean()
        optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimiser.step()
        schedule.step()
    return {"seconds": time.perf_counter() - started, "pairs": steps * LIST}


if __name__ == "__main__":
    serve(score=score, train=train)
