"""The plans that `benchmarks.maxtext_settings` checks, and how MaxText is known to differ."""

from typing import Any, NamedTuple

import tpugraphs as tg
from tpugraphs.hardware.slices import Slice, slice_named
from tpugraphs.programs.transformer.builder import LanguageModel
from tpugraphs.programs.transformer.setup import Setup

# The keys are MaxText's names for these models.
MODELS = {
    "llama3.1-8b": tg.Transformer(
        layers=32, d_model=4096, heads=32, kv_heads=8, head_dim=128, d_ff=14336, vocab=128_256
    ),
    "llama3.1-70b": tg.Transformer(
        layers=80, d_model=8192, heads=64, kv_heads=8, head_dim=128, d_ff=28672, vocab=128_256
    ),
    "mixtral-8x7b": tg.Transformer(
        layers=32,
        d_model=4096,
        heads=32,
        kv_heads=8,
        head_dim=128,
        d_ff=14336,
        vocab=32_000,
        experts=8,
        experts_per_token=2,
    ),
    "qwen3-30b-a3b": tg.Transformer(
        layers=48,
        d_model=2048,
        heads=32,
        kv_heads=4,
        head_dim=128,
        d_ff=768,
        vocab=151_936,
        experts=128,
        experts_per_token=8,
    ),
    "gemma3-12b": tg.Transformer(
        layers=48,
        d_model=3840,
        heads=16,
        kv_heads=8,
        head_dim=256,
        d_ff=15360,
        vocab=262_144,
        tied_embeddings=True,
        windows=(1024, 1024, 1024, 1024, 1024, 0),
    ),
    "deepseek3-671b": tg.Transformer(
        layers=61,
        d_model=7168,
        heads=128,
        kv_heads=128,
        head_dim=128,
        d_ff=2048,
        vocab=129_280,
        experts=256,
        experts_per_token=8,
        shared_d_ff=2048,
        dense_d_ff=18432,
        dense_layers=3,
        q_rank=1536,
        kv_rank=512,
        rope_dim=64,
    ),
}
# Each line is a plan's title. It names a model, a cluster, a mesh, and the options of `build`.
# A cluster such as "v6e-32*2" has two slices.
PLANS = """
llama3.1-8b     v6e-64      data=64  batch=512 remat=qkv+attn_out
llama3.1-8b     v6e-32*2    replica=2,data=16,model=2  batch=256 microbatches=2 offload=input+qkv
llama3.1-8b     v5e-16      replica=4,data=4  batch=32 remat=none weights=bfloat16
llama3.1-8b     v5e-16      data=16  batch=32 remat=attn_out attention=dot matmuls=float32
llama3.1-8b     v5e-16      data=16  batch=32 remat=none attention=dot
llama3.1-8b     v5e-256     data=256  batch=512 remat=matmuls matmuls=int8
llama3.1-8b     v5p-64      data=8,context=4  batch=8 length=32768 remat=attn_out
llama3.1-8b     v5p-64      data=2,context=4,model=4  batch=2 length=65536
llama3.1-8b     v5e-4*4     data=2,context=8  batch=2 length=16384
llama3.1-8b     v5e-4*4     data=2,context=8  batch=2 length=4096
llama3.1-8b     v5e-4*4     data=2,context=8  batch=2 length=512
llama3.1-8b     v6e-64      data=8,model=8  batch=16 microbatches=2
llama3.1-70b    v5p-384     replica=3,data=16,model=4  batch=48 length=8192 offload=input
llama3.1-70b    v5p-256     data=8,model=16  batch=64
llama3.1-70b    7x:4x4x4    data=128  batch=256 length=8192 matmuls=fp8
llama3.1-70b    7x:2x2x4*2  replica=2,data=32  batch=256 matmuls=fp8 microbatches=4
llama3.1-8b     v6e-8       data=8  batch=8 length=4000
llama3.1-8b     h100:8      data=8  batch=32
llama3.1-8b     h100:64     replica=2,data=16,model=2  batch=256 remat=qkv+attn_out
llama3.1-70b    b200:32     data=32  batch=128 matmuls=fp8 microbatches=2
llama3.1-8b     a100:16     data=4,context=4  batch=4 length=16384
mixtral-8x7b    v5p-64      data=32  batch=64 remat=mlp_in+mlp_out
mixtral-8x7b    v6e-64      data=4,expert=8,model=2  batch=64
mixtral-8x7b    h100:32     data=4,expert=8  batch=64 remat=matmuls
mixtral-8x7b    h100:32     data=4,expert=8  batch=64 matmuls=fp8
mixtral-8x7b    h100:32     data=4,expert=8  batch=64 matmuls=fp8 microbatches=2
qwen3-30b-a3b   v5p-8192    data=512,expert=8  batch=4096
mixtral-8x7b    a100:32     data=4,expert=8  batch=64 matmuls=int8
qwen3-30b-a3b   7x:2x2x4    data=4,expert=8  batch=64 matmuls=fp8
qwen3-30b-a3b   v6e-32      data=32  batch=64 matmuls=int8
gemma3-12b      v6e-32      data=32  batch=32 length=8192
gemma3-12b      v6e-32      data=16,context=2  batch=16 length=8192
deepseek3-671b  v5p-1024    data=32,expert=16  batch=512 length=4096 remat=attn_out
deepseek3-671b  v5p-1024    data=128,context=4  batch=128 length=16384
llama3.1-8b     v6e-1       model=1  job=prefill batch=1 length=1024
llama3.1-70b    v5e-8       model=8  job=prefill batch=1 length=8192 matmuls=int8
llama3.1-70b    h200:4      model=4  job=prefill batch=1 length=4096
llama3.1-70b    7x:2x2x1    model=8  job=prefill batch=8 matmuls=fp8 cache=fp8
mixtral-8x7b    v5p-8       model=4  job=prefill batch=1
mixtral-8x7b    h100:4      model=4  job=prefill batch=1
deepseek3-671b  7x:2x2x1    model=8  job=prefill batch=1 weights=fp8 matmuls=fp8
mixtral-8x7b    h100:4      model=4  job=prefill batch=1 weights=fp8 matmuls=fp8
mixtral-8x7b    h100:4      model=4  job=prefill batch=1 matmuls=fp8
llama3.1-70b    h100:4      model=4  job=prefill batch=1 weights=fp8 matmuls=fp8
llama3.1-8b     v5e-1       model=1  job=prefill batch=1 weights=int8 matmuls=int8
gemma3-12b      h100:4      model=4  job=prefill batch=1 length=4096
gemma3-12b      v6e-4       model=4  job=prefill batch=1 length=4096
llama3.1-8b     v6e-8       replica=2,model=4  job=prefill batch=2
llama3.1-8b     v6e-8       context=2,model=4  job=prefill batch=1 length=16384
llama3.1-8b     v6e-1       model=1  job=decode batch=16
llama3.1-8b     v5e-8       replica=2,model=4  job=decode batch=64 length=8192
llama3.1-70b    v5p-32      data=2,model=8  job=decode batch=2 weights=float32
llama3.1-70b    v5e-8       model=8  job=decode batch=32 weights=int8 matmuls=int8 cache=int8
llama3.1-70b    v6e-8       replica=2,model=4  job=decode batch=32 weights=int8
llama3.1-8b     v6e-8       replica=2,model=4  job=decode batch=32 cache=int8
llama3.1-70b    v6e-4       model=4  job=decode batch=32 weights=int4
llama3.1-70b    7x:2x2x1    model=8  job=decode batch=64 weights=fp8 matmuls=fp8 cache=fp8
llama3.1-70b    h100:16     replica=2,model=8  job=decode batch=64 weights=fp8
mixtral-8x7b    v5e-16      replica=2,expert=4,model=2  job=decode batch=32
mixtral-8x7b    v6e-4       model=4  job=decode batch=32 weights=int8 matmuls=int8
deepseek3-671b  7x:2x2x4    expert=8,model=4  job=decode batch=32 weights=fp8 matmuls=fp8
mixtral-8x7b    v6e-4       model=4  job=decode batch=32 matmuls=int8
llama3.1-8b     v6e-1       model=1  job=decode batch=32 weights=int8 matmuls=int8 cache=int8
deepseek3-671b  7x:2x2x4    expert=8,model=4  job=decode batch=32 weights=fp8
qwen3-30b-a3b   h100:4      expert=4  job=decode batch=1
qwen3-30b-a3b   7x:2x2x1    replica=4,model=2  job=decode batch=8 weights=fp8 matmuls=fp8
deepseek3-671b  v5p-64      expert=8,model=4  job=decode batch=32
deepseek3-671b  v5p-64      expert=8,model=4  job=decode batch=32 cache=int8
llama3.1-70b    v6e-16      model=16  job=decode batch=32
llama3.1-8b     v6e-8       context=2,model=4  job=decode batch=4 length=32768
llama3.1-8b     v6e-4       model=4  job=decode batch=4 cache=float32
gemma3-12b      v6e-4       model=4  job=decode batch=8 length=8192
"""


class KnownDifference(NamedTuple):
    """A way in which MaxText runs some plans otherwise than we do, whatever its settings.

    Attributes:
        title_words: It applies to the plans whose titles have all of these.
        measures: Only these measures may differ.
        reason: Why they differ.
    """

    title_words: list[str]
    measures: set[str]
    reason: str


KNOWN_DIFFERENCES = [
    KnownDifference(
        ["remat=none", "attention=dot"],
        {"kept bytes"},
        "MaxText has no name for attention's logits, so it computes them again.",
    ),
    KnownDifference(
        ["context=8", "length=4096"],
        {"attention kernels"},
        "Where MaxText gathers the keys, a device has fewer queries than one of our blocks.",
    ),
    KnownDifference(
        ["gemma3", "data="],
        {"kept bytes", "matmul flops"},
        "MaxText keeps one input for each group of six Gemma layers, and computes more again.",
    ),
    KnownDifference(
        ["mixtral", "h100", "job=prefill"],
        {"matmul flops"},
        "On GPUs, MaxText moves tokens to their experts by matmuls. It does so in training too, "
        "where these are batched and so go uncounted.",
    ),
    KnownDifference(
        ["job=decode", "weights=fp8", "matmuls=fp8"],
        {"matmul flops", "experts' types"},
        "MaxText widens the fp8 weights of the experts and of attention's output to multiply them.",
    ),
]


class Plan(NamedTuple):
    """One way to run a model on a cluster.

    Attributes:
        model_name: A key of `MODELS`.
        cluster: The devices.
        mesh: The size of each axis of the mesh.
        options: The keyword arguments of `Transformer.build`.
    """

    model_name: str
    cluster: Slice
    mesh: dict[str, int]
    options: dict[str, Any]

    @classmethod
    def parse(cls, title: str) -> "Plan":
        """Returns the plan that a line of `PLANS` describes."""
        model_name, devices, mesh, *options = title.split()
        slice_name, _, slice_count = devices.partition("*")
        cluster = slice_named(slice_name).replicated(int(slice_count or 1))
        return cls(model_name, cluster, _parse_pairs(mesh.split(",")), _parse_pairs(options))

    @property
    def setup(self) -> Setup:
        """The plan's options and mesh, with all defaults filled in."""
        model = LanguageModel.of(MODELS[self.model_name].build)
        assert model
        return model.setup(self.options | {"mesh": self.mesh})

    @property
    def sizes(self) -> dict[str, Any]:
        """The arguments by which `describe_step` recognises the head and the experts."""
        model = MODELS[self.model_name]
        expert_shapes = []
        if model.experts:
            sharded_width = model.d_ff // self.mesh.get("model", 1)
            expert_shapes = [[model.d_model, width] for width in {model.d_ff, sharded_width}]
        return {"vocab": model.vocab, "expert_shapes": expert_shapes}


def _parse_pairs(words: list[str]) -> dict[str, Any]:
    """Parses words such as "batch=8". A value of digits becomes an integer."""
    pairs = (word.split("=") for word in words)
    return {name: int(value) if value.isdigit() else value for name, value in pairs}
