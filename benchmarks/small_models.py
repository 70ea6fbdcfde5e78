"""Versions of the published models for one GPU, which XLA's GPU compiler is quick to compile.

Each keeps its row's widths and, roughly, its batch on each device. Deep ones have fewer layers.
"""

from dataclasses import replace
from typing import Any

from benchmarks.published.model_steps import ModelStep, model_steps_on

# For each program: its row, its batch, the sizes that differ, and any other settings that do.
_PROGRAMS: dict[str, tuple[str, int, str, dict[str, Any]]] = {
    "ResNet": ("flax-rn50-v3-4", 128, "", {}),
    "ResNet, predicting": ("h100bench-resnet-b128", 128, "", {}),
    "EfficientNet": ("nfnet-effb0-v3", 128, "", {}),
    "BERT": ("keras-bert-fit", 32, "layers=4", {}),
    "BERT, predicting": ("keras-bert-predict", 256, "layers=4", {}),
    "ViT": ("toolbox-vitb16-fine-a100", 64, "layers=6", {}),
    "ViT, scanned": ("toolbox-vitb16-pre-a100", 256, "", {"style": "scanned"}),
    "ViT, scanned with remat": (
        "toolbox-vitb16-fine-a100",
        64,
        "",
        {"style": "scanned", "remat": "full"},
    ),
    "Segment Anything": ("keras-sam-fit", 1, "layers=8", {}),
    "T5": ("toolbox-t5large-a100-64", 32, "enc_layers=3 dec_layers=3", {}),
    "Imagen": ("toolbox-imagen500M-a100-8", 64, "res_blocks=1", {}),
    "Stable Diffusion, predicting": ("keras-sd1-predict", 13, "res_blocks=1", {}),
    "FLUX": ("maxdiff-fluxdev-train-v5p-b8", 1, "double_blocks=2 single_blocks=4", {}),
    "Gemma with LoRA": ("keras-lora-gemma7b", 8, "layers=4", {}),
    "Llama with LoRA": ("toolbox-lora-llama7b-xla-b32", 2, "layers=4", {}),
}


def small_steps() -> dict[str, ModelStep]:
    """Returns the programs by name, each as a step on one A100."""
    rows = {step.id: step for platform in ("tpu", "gpu") for step in model_steps_on(platform)}
    alone: dict[str, Any] = {"device": "gpu-a100", "chips": 1, "sharding": "single"}
    steps = {}
    for name, (row_id, batch, sizes, settings) in _PROGRAMS.items():
        row = rows[row_id]
        steps[name] = replace(row, batch=batch, dims=f"{row.dims} {sizes}", **alone, **settings)
    return steps
