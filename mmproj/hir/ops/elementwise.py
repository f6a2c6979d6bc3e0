"""Ops on single elements. Operands broadcast as in torch, but dtypes never mix without a cast."""

import operator
from collections.abc import Callable
from dataclasses import replace
from itertools import zip_longest

import torch
import torch.nn.functional as F
from torch import Tensor

from mmproj.hir.facts import Fact, expect
from mmproj.hir.node import Node, Op, op, row_by_row


def broadcast(*operands: Node | float | None) -> Fact:
    nodes = [operand for operand in operands if isinstance(operand, Node)]
    dtype = nodes[0].dtype
    expect(all(node.dtype == dtype for node in nodes), "the dtypes differ")
    expect(dtype.is_floating_point or not any(isinstance(x, float) for x in operands), "a float needs float operands")
    shape = []
    for extents in zip_longest(*(node.shape[::-1] for node in nodes), fillvalue=1):
        wide = set(extents) - {1}
        expect(len(wide) <= 1, "the shapes do not broadcast")
        shape.append(wide.pop() if wide else 1)
    return Fact(dtype, tuple(shape[::-1]))


def _floats(*operands: Node | float) -> Fact:
    fact = broadcast(*operands)
    expect(fact.dtype.is_floating_point, "it takes floats")
    return fact


def _truth(a: Node | float, b: Node | float) -> Fact:
    return replace(broadcast(a, b), dtype=torch.bool)


def _unary(name: str, function: Callable[[Tensor], Tensor]) -> Op:
    return Op(name, lambda x: function(x), _floats, reach=row_by_row)


add = Op("add", operator.add, broadcast, reach=row_by_row)
sub = Op("sub", operator.sub, broadcast, reach=row_by_row)
mul = Op("mul", operator.mul, broadcast, reach=row_by_row)
floordiv = Op("floordiv", operator.floordiv, broadcast, reach=row_by_row)
mod = Op("mod", operator.mod, broadcast, reach=row_by_row)
truediv = Op("truediv", operator.truediv, _floats, reach=row_by_row)
le = Op("le", operator.le, _truth, reach=row_by_row)
eq = Op("eq", operator.eq, _truth, reach=row_by_row)

sin = _unary("sin", torch.sin)
cos = _unary("cos", torch.cos)
log = _unary("log", torch.log)
log10 = _unary("log10", torch.log10)
sqrt = _unary("sqrt", torch.sqrt)
softplus = _unary("softplus", F.softplus)

QUICK_GELU_SLOPE = 1.702
ACTIVATIONS = {
    "gelu": _unary("gelu", F.gelu),
    "gelu_tanh": _unary("gelu_tanh", lambda x: F.gelu(x, approximate="tanh")),
    "quick_gelu": _unary("quick_gelu", lambda x: x * torch.sigmoid(x * QUICK_GELU_SLOPE)),
    "relu": _unary("relu", F.relu),
    "sigmoid": _unary("sigmoid", torch.sigmoid),
    "silu": _unary("silu", F.silu),
}


def _clamp_fact(x: Node, low: Node | float | None, high: Node | float | None) -> Fact:
    kinds = {isinstance(bound, Node) for bound in (low, high) if bound is not None}
    expect(len(kinds) == 1, "it takes one or two bounds, both nodes or both numbers")
    return broadcast(x, low, high)


@op(_clamp_fact, reach=row_by_row)
def clamp(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    return x.clamp(low, high)


@op(_floats, reach=row_by_row)
def delicate(x: Tensor) -> Tensor:
    """Marks a value that slight rounding, anywhere on the way to it, can change by much."""
    return x


@op(lambda x, dtype: Fact(dtype, x.shape), reach=row_by_row)
def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype)
