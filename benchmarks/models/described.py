"""Makes a model from the words in which `models.csv` describes it."""

from collections.abc import Callable

from benchmarks.models import convnets, diffusion_transformers, encoders, lora, pipeline, t5, unets
from benchmarks.models.base import Model, Settings

_USUAL_NORM_GROUPS = 32
_WAN_PATCH_PIXELS = 4  # Each of Wan's tokens covers 1 x 2 x 2 latent pixels.
_LORA_TARGETS = {"all_linear": lora.ALL_TARGETS, "q,v": ("query", "value")}


class Dims(dict[str, str]):
    """A row's `dims`, such as "layers=24 mult=1,2,4", by name. Its `input` is among them."""

    def number(self, name: str, default: int | None = None) -> int:
        """Returns a whole number, which must be there unless it has a default."""
        return int(self[name] if default is None else self.get(name, default))

    def numbers(self, name: str, separator: str = ",") -> tuple[int, ...]:
        """Returns a list of whole numbers."""
        return tuple(map(int, self[name].split(separator)))


def model_of(family: str, dims: Dims, settings: Settings) -> Model:
    """Returns a model of any family but "pipeline"."""
    return _MAKERS[family](dims, settings)


def pipeline_sizes(dims: Dims, stages: int) -> pipeline.Sizes:
    """Returns the sizes of a pipeline over so many devices.

    The source folds its stages into a V, so that a device has one from each end. We give each
    device as many layers in a row, and the loss to the one with the fewest.
    """
    by_stage = dims.numbers("layers_per_stage")
    folded = [by_stage[number] + by_stage[-1 - number] for number in range(len(by_stage) // 2)]
    return pipeline.Sizes(
        layers=tuple(sorted(folded, reverse=True)) if stages > 1 else (sum(by_stage),),
        width=dims.number("d_model"),
        heads=dims.number("heads"),
        kv_heads=dims.number("kv_heads"),
        depth=dims.number("head_dim"),
        window=dims.number("window"),
        experts=dims.number("experts"),
        experts_per_token=dims.number("experts_per_token"),
        expert_width=dims.number("d_ff"),
        shared_width=dims.number("shared_d_ff"),
        vocab=dims.number("vocab"),
    )


def _resnet(dims: Dims, settings: Settings) -> Model:
    return convnets.ResNet(
        settings,
        side=dims.number("input"),
        classes=dims.number("classes"),
        blocks=dims.numbers("blocks"),
        width=dims.number("width"),
        strides_first=dims["stride_in"] == "1x1",
        is_preactivated="preact" in dims,
    )


def _efficientnet(dims: Dims, settings: Settings) -> Model:
    stages = dims["stages_expand_out_kernel_stride_repeats"].split(",")
    return convnets.EfficientNet(
        settings,
        side=dims.number("input"),
        classes=dims.number("classes"),
        stages=tuple(convnets.Stage(*map(int, stage.split(":"))) for stage in stages),
        stem=dims.number("stem"),
        head=dims.number("head"),
        squeezed_share=float(dims["se_ratio"]),
        width_factor=float(dims["width_mult"]),
        depth_factor=float(dims["depth_mult"]),
    )


def _encoder_sizes(dims: Dims, layers: str = "layers") -> encoders.Sizes:
    return encoders.Sizes(*map(dims.number, (layers, "d_model", "heads", "d_ff")))


def _bert(dims: Dims, settings: Settings) -> Model:
    return encoders.Bert(
        settings,
        _encoder_sizes(dims),
        length=dims.number("input"),
        vocab=dims.number("vocab"),
        masked_positions=dims.number("masked_positions", 0),
        classes=dims.number("classes", 0),
    )


def _vit(dims: Dims, settings: Settings) -> Model:
    sizes = _encoder_sizes(dims)
    side = dims.number("input")
    patch = dims.number("patch")
    if "window" not in dims:
        return encoders.VisionTransformer(settings, side, dims.number("classes"), sizes, patch)
    return encoders.SegmentAnythingEncoder(
        settings,
        sizes,
        side,
        patch,
        window=dims.number("window"),
        global_layers=dims.numbers("global_layers"),
        neck=int(dims["neck"].rpartition(":")[2]),
    )


def _t5(dims: Dims, settings: Settings) -> Model:
    sizes = t5.Sizes(*map(dims.number, ("d_model", "heads", "head_dim", "d_ff")))
    counts = map(dims.number, ("enc_layers", "dec_layers", "vocab"))
    return t5.T5(settings, sizes, *counts, *dims.numbers("input", "+"))


def _unet(dims: Dims, settings: Settings) -> Model:
    return _stable_diffusion(dims, settings) if "latent" in dims else _imagen(dims, settings)


def _widths(base: str, multiples: str) -> tuple[int, ...]:
    return tuple(int(base) * int(multiple) for multiple in multiples.split(","))


def _stable_diffusion(dims: Dims, settings: Settings) -> Model:
    widths = _widths(dims["base"], dims["mult"])
    side, _, channels = dims.numbers("latent", "x")
    text_length, text_width = dims.numbers("context", "x")
    if "heads" in dims:
        heads = (dims.number("heads"),) * len(widths)
    else:
        heads = tuple(width // dims.number("head_dim") for width in widths)
    encoder = dims.get("frozen_vae_encoder")
    return unets.StableDiffusion(
        settings,
        image=(side, channels),
        text=(text_length, text_width),
        widths=widths,
        blocks=dims.number("res_blocks"),
        groups=dims.number("norm_groups", _USUAL_NORM_GROUPS),
        layers=(*dims.numbers("transformer_depth"), dims.number("mid_depth")),
        heads=heads,
        encoder_widths=_widths(*encoder.split(":")) if encoder else (),
    )


def _imagen(dims: Dims, settings: Settings) -> Model:
    side, _, channels = dims.numbers("image", "x")
    text_length, text_width = dims.numbers("text", "x")
    return unets.Imagen(
        settings,
        image=(side, channels),
        text=(text_length, text_width),
        widths=_widths(dims["base"], dims["mult"]),
        blocks=dims.number("res_blocks"),
        groups=_USUAL_NORM_GROUPS,
        attended_sides=dims.numbers("attention_at"),
        heads=dims.number("heads"),
        depth=dims.number("head_dim"),
        text_width=dims.number("text_proj"),
    )


def _diffusion_transformer(dims: Dims, settings: Settings) -> Model:
    if "double_blocks" in dims:
        return diffusion_transformers.Flux(
            settings,
            _encoder_sizes(dims, "double_blocks"),
            patches=dims.number("image_tokens"),
            channels=dims.number("in_channels"),
            text_length=dims.number("text_tokens"),
            single_blocks=dims.number("single_blocks"),
        )
    return diffusion_transformers.Wan(
        settings,
        _encoder_sizes(dims),
        patches=dims.number("tokens"),
        channels=dims.number("in_channels") * _WAN_PATCH_PIXELS,
        text_length=dims.number("cross_attention_tokens"),
    )


def _lora(dims: Dims, settings: Settings) -> Model:
    sizes = lora.Sizes(
        width=dims.number("d_model"),
        heads=dims.number("heads"),
        depth=dims.number("head_dim"),
        mlp_width=dims.number("d_ff"),
        rank=dims.number("lora_rank"),
        targets=_LORA_TARGETS[dims["lora_targets"]],
    )
    return lora.AdaptedDecoder(
        settings,
        sizes,
        layers=dims.number("layers"),
        vocab=dims.number("vocab"),
        length=dims.number("input"),
        is_tied="tied" in dims,
    )


_MAKERS: dict[str, Callable[[Dims, Settings], Model]] = {
    "resnet": _resnet,
    "efficientnet": _efficientnet,
    "bert": _bert,
    "vit": _vit,
    "t5": _t5,
    "unet": _unet,
    "dit": _diffusion_transformer,
    "lora": _lora,
}
