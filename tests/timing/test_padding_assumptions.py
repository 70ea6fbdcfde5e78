"""Padding follows the table of the time model that is asked, and not only the default one."""

from dataclasses import replace

import pytest

from tpugraphs.hardware.slices import slice_named
from tpugraphs.hardware.tiles import stored_elements
from tpugraphs.timing.costs.counting import count_work
from tpugraphs.xla import messages, protos
from tpugraphs.xla.kernels import Kernel
from tpugraphs.xla.program import Op
from tpugraphs.xla.shapes import shape_of

V5E = slice_named("tpu-v5e")


def assuming(**values):
    return V5E.assuming(replace(V5E.device.assumptions, **values))


def op(opcode, dims, *operands):
    return Op(
        opcode, opcode, (shape_of("bf16", dims),), [*operands], messages.new(protos.Instruction)
    )


def test_the_table_says_which_vectors_are_tiled():
    vector = shape_of("f32", (600,))
    assert stored_elements(vector, V5E.device) == 1024
    assert stored_elements(vector, assuming(longest_untiled_vector=1000).device) == 640


@pytest.mark.parametrize(("loading_share", "padded_rows"), [(0.25, 32), (0.5, 64)])
def test_the_table_says_how_long_a_tile_takes_to_load(loading_share, padded_rows):
    dot = op("dot", (8, 1024), op("parameter", (8, 1024)), op("parameter", (1024, 1024)))
    dot.proto.dot.lhs_contracting.append(1)
    work = count_work(Kernel.alone(dot), assuming(tile_loading_share=loading_share))
    assert work.padded_flops == 2 * padded_rows * 1024 * 1024
