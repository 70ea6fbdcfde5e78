"""What a language model's function tells an estimate about itself."""

from dataclasses import asdict
from typing import Any, NamedTuple

from tpugraphs.programs.transformer.dimensions import Dimensions, Tokens, layer_kinds
from tpugraphs.programs.transformer.splash_blocks import padded_length


class Summary(NamedTuple):
    """The description that a function from `Transformer.build` carries as its `summary`.

    Attributes:
        model: the model that built the function.
        options: the arguments of `build` that bear on its job, with the defaults filled in.
        tokens: the work of one call.
        split_length: the length, once it has been padded for the mesh to split it evenly.
    """

    model: Dimensions
    options: dict[str, Any]
    tokens: Tokens
    split_length: int

    @property
    def sizes(self) -> dict[str, Any]:
        """The model's arguments, as values that JSON can hold."""
        return asdict(self.model) | {"windows": list(self.model.windows)}

    def padded_length(self, platform: str) -> int:
        """Returns the greatest length to which any layer pads a sequence on this platform."""
        length = self.split_length
        uses_splash = platform == "tpu" and self.options.get("attention") == "flash"
        if not uses_splash:
            return length
        # A window that covers the whole sequence counts as none.
        windows = [
            layer_kind.window if layer_kind.window < length else 0
            for layer_kind in layer_kinds(self.model)
        ]
        return max(padded_length(length, window) for window in windows)


def summary_of(function: object) -> Summary | None:
    """Returns a function's summary, or None if no `Transformer` has built the function."""
    summary = getattr(function, "summary", None)
    return summary if isinstance(summary, Summary) else None
