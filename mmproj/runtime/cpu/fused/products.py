"""Matrix products in float32, bfloat16 and 8 bits, whose sums go through a formula before they are written."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mmproj.hir import Fact, Node
from mmproj.hir.facts import expect
from mmproj.hir.node import op, row_by_row
from mmproj.runtime.cpu.fused.formulas import Row, check_operands, floats_of, row_of
from mmproj.runtime.cpu.fused.rows import split_levels
from mmproj.runtime.cpu.fused.tiles import (
    ZERO,
    as_floats,
    columns,
    empty_tile,
    multiply,
    per_word,
    takes_one_instruction,
    tile_places,
)
from mmproj.runtime.cpu.jit import instructions
from mmproj.runtime.cpu.jit.calls import Call, Layout, Scratch
from mmproj.runtime.cpu.jit.language import Value, at_most, loop, when
from mmproj.runtime.cpu.jit.launching import launch
from mmproj.runtime.cpu.jit.memory import LINE, Matrix, Pointer, Span, spans

_BLOCK_ROWS = 192
"""About this many rows meet a panel while it is in the cache."""
_STRETCH_WORDS = 512
"""At most this much of a panel is in use at once."""


def _height(dtype: torch.dtype) -> int:
    """The rows of a tile."""
    return 6 if takes_one_instruction(dtype) else 5


def _words_of(dtype: torch.dtype, width: int) -> int:
    """The words of a row that are multiplied. A row of levels ends in a line that holds its step."""
    return -(-width // per_word(dtype)) if dtype.is_floating_point else (width - LINE) // 4


def _panels_shape(dtype: torch.dtype, outputs: int, width: int) -> tuple[int, int, int]:
    """A column of levels ends in two more words: what its sum starts from, and its step."""
    return -(-outputs // columns()), _words_of(dtype, width) + (0 if dtype.is_floating_point else 2), columns()


def _panels_fact(weight: Node) -> Fact:
    return Fact(torch.int32, _panels_shape(weight.dtype, weight.extent(0), weight.width))


def _in_whole_words(x: Tensor) -> Tensor:
    return F.pad(x, (0, lacking)) if (lacking := -x.shape[-1] * x.itemsize % 4 // x.itemsize) else x


@op(_panels_fact)
def panels(weight: Tensor) -> Tensor:
    """A weight of floats or of levels as [panel, word, column], which is the order in which a product reads it."""
    if weight.is_floating_point():
        words = _in_whole_words(weight).reshape(-1).view(torch.int32).view(len(weight), -1)
    else:
        levels, steps = split_levels(weight)
        # The other side's levels are all too high by ZERO. Starting each sum this much lower makes up for that.
        starts = -ZERO * (levels.sum(1, keepdim=True, dtype=torch.int32) - ZERO * levels.shape[1])
        words = torch.cat([each.view(torch.int32) for each in (levels - ZERO, starts, steps)], 1)
    if lacking := -len(words) % columns():
        words = F.pad(words, (0, 0, 0, lacking))
    return words.unflatten(0, (-1, columns())).mT.contiguous()


class _Epilogue(NamedTuple):
    """What becomes of a tile's sums. It covers the rows from `top` to `bottom`, and the columns from `left` on."""

    out: Matrix
    formula: str
    operands: tuple[Matrix, ...]
    top: Value
    bottom: Value
    left: Value

    def prefetch(self) -> None:
        for row in loop(self.bottom, start=self.top):
            for each in (self.out, *self.operands):
                (each[row] + self.left).prefetch(columns())

    def write(self, sums: Pointer, x: Matrix, panel: Pointer, words: Value) -> None:
        starts, steps = panel + words * columns(), (panel + (words + 1) * columns()).view(torch.float32)
        for span in spans(at_most(self.out.width - self.left, columns())):
            for row in loop(self.bottom, start=self.top):
                total = (sums + (row - self.top) * columns())[span]
                if not x.dtype.is_floating_point:
                    total = as_floats(total + starts[span]) * x[row].view(torch.float32)[words] * steps[span]
                values: list[Row | Value] = [total, *(each[row].__getitem__ for each in self.operands)]
                place = Span(self.left + span.start, span.mask)
                self.out[row][place] = row_of(self.formula, values, self.out.width)(place)


def _product(
    tasks: Iterator[Value],
    x: Matrix,
    weight: Matrix,
    words: Value,
    stretch: Value,
    block_rows: Value,
    held: Pointer,
    out: Matrix,
    formula: str,
    *operands: Matrix,
) -> None:
    """A task is a block of rows times one panel. `held` keeps its sums from one stretch of words to the next."""
    height = _height(x.dtype)
    for task in tasks:
        first, number = task // weight.rows * block_rows, task % weight.rows
        count, panel = at_most(x.rows - first, block_rows), weight[number]
        # While one stretch is used, the next is fetched from memory: so many bytes with each word of each tile.
        pace = (4 * columns() * height + count - 1) // count
        for start in loop(words, stretch):
            length, is_last = at_most(words - start, stretch), start + stretch >= words
            following = (panel + (start + length) * columns()).view(torch.uint8)
            for offset in loop(count, height):
                top, bottom = first + offset, first + at_most(offset + height, count)
                epilogue = _Epilogue(out, formula, operands, top, bottom, number * columns())
                with when(is_last):
                    epilogue.prefetch()
                tile, sums = empty_tile(x.dtype, height), held + offset * columns()
                with when(start > 0):
                    for span, total in tile_places(tile):
                        total.value = sums[span]
                # Past the last row, a tile takes that row again.
                rows = [x[at_most(top + row, bottom - 1)] + start * per_word(x.dtype) for row in range(height)]
                ahead = following + offset // height * length * pace, pace
                multiply(tile, rows, panel + start * columns(), length, ahead=ahead)
                for span, total in tile_places(tile):
                    sums[span] = total.value
                with when(is_last):
                    epilogue.write(sums, x, panel, words)


def _evenly(total: int, most: int, unit: int = 1) -> int:
    """The size of the fewest equal parts of about `most`, in whole units."""
    return -(-total // (max(-(-total // most), 1) * unit)) * unit or unit


def _plan(layouts: list[Layout], width: int, formula: str, dtype: str) -> Call:
    (x, weight, *operands), known = layouts, instructions.current()
    out, words = floats_of((*x.shape[:-1], width), dtype), _words_of(x.dtype, x.shape[-1])
    expect(x.dtype in (*known.floats, torch.uint8) and words > 0, "kernels cannot multiply these rows here")
    panels_shape = _panels_shape(x.dtype, width, x.shape[-1])
    expect(weight.dtype == torch.int32 and weight.shape == panels_shape, "the weight's panels do not fit the rows")
    check_operands(out.shape, operands)

    rows = math.prod(x.shape[:-1])
    block_rows, stretch = _evenly(rows, _BLOCK_ROWS, _height(x.dtype)), _evenly(words, _STRETCH_WORDS)
    held = Scratch(block_rows * columns(), torch.float32 if x.dtype.is_floating_point else torch.int32)
    tasks = -(-rows // block_rows) * weight.shape[0]
    return Call(_product, tasks, x, weight.joined(), words, stretch, block_rows, held, out, formula, *operands)


@op(
    lambda x, weight, inner, width, formula, dtype, *operands: Fact(getattr(torch, dtype), (*x.shape[:-1], width)),
    cost=lambda x, weight, inner, *args: 2 * inner,
    reach=row_by_row,
    kernel=True,
)
def fused_product(
    x: Tensor, weight: Tensor, inner: int, width: int, formula: str, dtype: str, *operands: Tensor
) -> Tensor:
    """A formula of elementwise ops, whose x0 is x times a weight of [width, inner], given as its `panels`.

    x and the weight are both floats of one dtype, or are what `fused_levels` and `weight_levels` give.
    """
    return launch(_plan, (_in_whole_words(x), weight, *operands), width, formula, dtype)
