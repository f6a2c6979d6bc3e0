"""Kernels that compute a formula row by row: as floats, or as the 8-bit levels that a product takes."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from mmproj.hir import Fact, Node
from mmproj.hir.node import op, row_by_row
from mmproj.runtime.cpu import int8
from mmproj.runtime.cpu.fused.formulas import Row, check_operands, floats_of, row_of
from mmproj.runtime.cpu.fused.functions import hadamard, magnitude_bits, nearest_integer
from mmproj.runtime.cpu.fused.tiles import ZERO
from mmproj.runtime.cpu.jit import instructions
from mmproj.runtime.cpu.jit.calls import Call, Layout, Scratch
from mmproj.runtime.cpu.jit.language import (
    Value,
    Variable,
    across_lanes,
    at_least,
    at_most,
    constant,
    loop,
    swapped,
    vector,
)
from mmproj.runtime.cpu.jit.launching import launch
from mmproj.runtime.cpu.jit.memory import LINE, Matrix, Pointer, Span, spans

_TASK_ELEMENTS = 1 << 14


def _rows_of(
    tasks: Iterator[Value], per_task: Value, out: Matrix, width: Value, formula: str, operands: tuple[Matrix, ...]
) -> Iterator[tuple[Pointer, Row]]:
    """A loop over a thread's rows: where each one goes, and its values."""
    for task in tasks:
        for row in loop(at_most((task + 1) * per_task, out.rows), start=task * per_task):
            yield out[row], row_of(formula, [x[row].__getitem__ for x in operands], width)


def _write_floats(tasks: Iterator[Value], per_task: Value, out: Matrix, formula: str, *operands: Matrix) -> None:
    for into, values in _rows_of(tasks, per_task, out, out.width, formula, operands):
        for span in spans(out.width):
            into[span] = values(span)


def _turned(block: list[Value]) -> list[Value]:
    """The fast Hadamard transform: within each vector, and then across them."""
    block = [hadamard(x, vector().lanes) for x in block]
    for apart in (1 << step for step in range(len(block).bit_length() - 1)):
        block = [block[at ^ apart] - x if at & apart else x + block[at ^ apart] for at, x in enumerate(block)]
    return block


def round_row(held: Pointer, levels: Pointer, padded: Value, in_pairs: bool = False) -> None:
    """Turn floats that fill whole blocks, in place, and write their levels and their step."""
    lanes = vector().lanes
    starts, peak = range(0, int8.BLOCK, lanes), Variable(magnitude_bits(constant(vector(), int8.TINY)))
    for first in loop(padded, int8.BLOCK):
        block = [held[Span(first + at)] * constant(vector(), int8.SIGNS[at : at + lanes]) for at in starts]
        for start, x in zip(starts, _turned(block), strict=True):
            held[Span(first + start)] = x
            peak.value = at_least(peak.value, magnitude_bits(x))
            if in_pairs:
                peak.value = at_least(peak.value, magnitude_bits(x + swapped(x, 1)))

    step = across_lanes(at_least, peak.value).bits_as("float") / int8.TOP
    per_step = 1 / step
    for span in map(Span, loop(padded, lanes)):
        levels[span] = nearest_integer(held[span] * per_step) + ZERO
    for start in range(0, LINE // 4, lanes):
        (levels + padded).view(torch.float32)[Span(start)] = step


def _write_levels(
    tasks: Iterator[Value], per_task: Value, out: Matrix, held: Pointer, in_pairs: bool, formula: str, *operands: Matrix
) -> None:
    width, padded = operands[0].width, out.width - LINE
    for levels, values in _rows_of(tasks, per_task, out, width, formula, operands):
        for start in range(0, int8.BLOCK, vector().lanes):
            held[Span(padded - int8.BLOCK + start)] = 0
        for span in spans(width):
            held[Span(span.start)] = span.masked(values(span))
        round_row(held, levels, padded, in_pairs)


def _plan(kernel: Callable[..., None], out: Layout, operands: list[Layout], *args: Any) -> Call:
    check_operands(shape := _largest(operands), operands)
    per_task = -(-_TASK_ELEMENTS // shape[-1])
    return Call(kernel, -(-math.prod(shape[:-1]) // per_task), per_task, out, *args, *operands)


def _largest(operands: Sequence[Node] | Sequence[Layout]) -> tuple[Any, ...]:
    return max((x.shape for x in operands), key=len)


def _plan_floats(operands: list[Layout], formula: str, dtype: str) -> Call:
    return _plan(_write_floats, floats_of(_largest(operands), dtype), operands, formula)


def _plan_levels(operands: list[Layout], formula: str, in_pairs: bool) -> Call:
    shape = levels_shape(_largest(operands))
    return _plan(_write_levels, Layout(torch.uint8, shape), operands, Scratch(shape[-1]), in_pairs, formula)


def levels_shape(shape: tuple[Any, ...]) -> tuple[Any, ...]:
    *leading, width = shape
    return *leading, width + -width % int8.BLOCK + LINE


@op(lambda formula, dtype, *operands: Fact(getattr(torch, dtype), _largest(operands)), reach=row_by_row, kernel=True)
def fused_rows(formula: str, dtype: str, *operands: Tensor) -> Tensor:
    """A formula along the last axis. Each operand has the shape of the result, or is one row for all."""
    return launch(_plan_floats, operands, formula, dtype)


@op(lambda formula, *operands: Fact(torch.uint8, levels_shape(_largest(operands))), reach=row_by_row, kernel=True)
def fused_levels(formula: str, *operands: Tensor) -> Tensor:
    """A formula's rows, turned and rounded as `int8.rounded` says, in one pass.

    Each row holds its levels, and then a line of the cache filled with the float32 that one level is worth.
    """
    return launch(_plan_levels, operands, formula, False)


@op(lambda weight: Fact(torch.uint8, levels_shape(weight.shape)), kernel=True)
def weight_levels(weight: Tensor) -> Tensor:
    """`fused_levels`, for the signed side of a product.

    Without VNNI the step is about a third wider, so that the sum of two neighbours is a level too. Whatever bytes they
    then meet, their two products fit in 16 bits.
    """
    return launch(_plan_levels, (weight,), "x0", not instructions.current().has_vnni)


def split_levels(rows: Tensor) -> tuple[Tensor, Tensor]:
    """From what `fused_levels` gives: the levels, and each row's step."""
    levels, steps = rows.split(rows.shape[-1] - LINE, -1)
    return levels, steps.view(torch.float32)[..., :1]


def values_of(rows: Tensor) -> Tensor:
    """The floats that levels stand for, with the channels that pad them to whole blocks."""
    levels, steps = split_levels(rows)
    return int8.turned_back((levels.float() - ZERO) * steps)
