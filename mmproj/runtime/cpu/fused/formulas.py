"""Formulas: stretches of ops along a row, which one kernel computes without writing anything in between.

A formula is text, such as "add(x2, gelu(add(x0, x1)))". Its functions are ops, and x0, x1, ... are its operands.
Everything within it is float32.
"""

import ast
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mmproj.hir import Op, ops
from mmproj.hir.facts import expect
from mmproj.hir.node import op_named
from mmproj.runtime.cpu.fused.functions import ELEMENTWISE, sqrt
from mmproj.runtime.cpu.jit import instructions
from mmproj.runtime.cpu.jit.calls import Layout
from mmproj.runtime.cpu.jit.language import Type, Value, at_least
from mmproj.runtime.cpu.jit.memory import Span, sums_along

NORMS = ops.layer_norm, ops.rms_norm
Row = Callable[[Span], Value]
"""A row whose values are computed as they are asked for."""


def interpret(formula: str, operands: Sequence[Any], apply: Callable[..., Any]) -> Any:
    """The formula's value, where `apply(op, *args)` gives that of each op."""

    def value(term: ast.expr) -> Any:
        match term:
            case ast.Call(ast.Name(name), args):
                return apply(op_named(name), *map(value, args))
            case ast.Name(name):
                return operands[int(name.removeprefix("x"))]
        return ast.literal_eval(term)

    return value(ast.parse(formula, mode="eval").body)


def plainly(formula: str, *operands: Tensor) -> Tensor:
    """What the formula means: its plain ops, one after another."""
    return interpret(formula, [x.float() for x in operands], lambda op, *args: op.run(*args))


def row_of(formula: str, operands: Sequence[Row | Value], width: Value) -> Row:
    """The formula within a kernel. A norm's passes over the row are written at once."""

    def apply(op: Op, *args: Any) -> Row:
        if op in NORMS:
            return _normed(width, op is ops.layer_norm, *args)
        return partial(_at, ELEMENTWISE[op], args)

    return partial(_at, lambda value: value, (interpret(formula, operands, apply),))


def _at(function: Callable[..., Value], args: Sequence[Any], span: Span) -> Value:
    return function(*(arg(span) if callable(arg) else arg for arg in args))


def _means(width: Value, *rows: Row) -> list[Value]:
    return [total / width.cast("sitofp", Type("float")) for total in sums_along(width, *rows)]


def _squared(x: Row) -> Row:
    return partial(_at, lambda y: y * y, (x,))


def _centred(width: Value, x: Row) -> tuple[Row, Value]:
    """The row less its mean, and its variance.

    A flat row, such as a patch of plain paper, would hold nothing but the mean's rounding error, which the norm then
    magnifies. So the second pass finds that error too.
    """
    nearly = partial(_at, operator.sub, (x, *_means(width, x)))
    rest, square = _means(width, nearly, _squared(nearly))
    return partial(_at, operator.sub, (nearly, rest)), at_least(square - rest * rest, 0)


def _normed(width: Value, centre: bool, x: Row, eps: float, weight: Row | None, bias: Row | None = None) -> Row:
    centred, variance = _centred(width, x) if centre else (x, _means(width, _squared(x))[0])
    factor = 1 / sqrt(variance + eps)

    def normed(span: Span) -> Value:
        y = centred(span) * factor
        y = y if weight is None else y * weight(span)
        return y if bias is None else y + bias(span)

    return normed


def floats_of(shape: tuple[int, ...], dtype: str) -> Layout:
    """A formula's result. Its dtype is named in text, which torch.compile can pass on."""
    expect((kind := getattr(torch, dtype)) in instructions.current().floats, f"kernels give no {dtype} here")
    return Layout(kind, shape)


def check_operands(shape: tuple[int, ...], operands: Sequence[Layout]) -> None:
    for x in operands:
        expect(x.dtype in (*instructions.current().floats, torch.uint8), "kernels cannot read this dtype here")
        expect(x.shape in (shape, shape[-1:]), "an operand has the shape of the result, or that of one row")
