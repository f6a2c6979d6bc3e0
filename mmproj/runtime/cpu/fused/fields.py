"""A convolution's fields as 8-bit levels. Written out as floats first, they would be the largest value of a tower."""

from collections.abc import Iterator

import torch
from torch import Tensor

from mmproj.hir import Fact, Node
from mmproj.hir.facts import expect
from mmproj.hir.node import op, row_by_row
from mmproj.runtime.cpu.convolutions import conv_fields
from mmproj.runtime.cpu.fused.formulas import check_operands
from mmproj.runtime.cpu.fused.rows import levels_shape, round_row
from mmproj.runtime.cpu.jit.calls import Call, Layout, Scratch
from mmproj.runtime.cpu.jit.language import Value, loop, vector, when
from mmproj.runtime.cpu.jit.launching import launch
from mmproj.runtime.cpu.jit.memory import LINE, Matrix, Pointer, Span, spans


def _write_fields(places: Iterator[Value], x: Matrix, out: Matrix, held: Pointer, *sizes: Value) -> None:
    """A task is one place of the convolution's result. A row of x holds all of its steps, bands and channels."""
    steps, bands, channels, pad_steps, down, across = sizes
    for place in places:
        for start in loop(out.width - LINE, vector().lanes):
            held[Span(start)] = 0
        row, top, left = x[place // across // down], place // across % down * 2 - pad_steps, place % across * 2 - 1
        for tap in loop(9):
            step, band = top + tap // 3, left + tap % 3
            with when((step >= 0) & (step < steps) & (band >= 0) & (band < bands)):
                source, into = row + (step * bands + band) * channels, held + tap * channels
                for span in spans(channels):
                    into[span] = source[span]
        round_row(held, out[place], out.width - LINE)


def _plan(layouts: list[Layout], steps: int, bands: int, channels: int, pad_steps: int) -> Call:
    (x,) = layouts
    check_operands((x.shape[0], steps * bands * channels), layouts)
    expect(min(steps, bands, channels) > 0 and steps + 2 * pad_steps >= 3, "there is too little to convolve")
    rows, down, across = x.shape[0], (steps + 2 * pad_steps - 1) // 2, (bands + 1) // 2
    out = Layout(torch.uint8, levels_shape((rows, down, across, 9 * channels)))
    sizes = steps, bands, channels, pad_steps, down, across
    return Call(_write_fields, rows * down * across, x, out, Scratch(out.shape[-1]), *sizes)


def _fact(x: Node, pad_steps: int) -> Fact:
    return Fact(torch.uint8, levels_shape(conv_fields(x, pad_steps).shape))


@op(_fact, reach=row_by_row, kernel=True)
def field_levels(x: Tensor, pad_steps: int) -> Tensor:
    """What `fused_levels` gives for `conv_fields`. The rows of x may overlap, as those of `frames` do."""
    _, steps, bands, channels = x.shape
    return launch(_plan, (x.flatten(1),), steps, bands, channels, pad_steps)
