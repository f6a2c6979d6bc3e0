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


def _unary(name: str, function: Callable[[Tensor], Tensor], meaning: str) -> Op:
    def run(x: Tensor) -> Tensor:
        return function(x)

    run.__doc__ = f"For each element, {meaning}."
    return Op(name, run, _floats, reach=row_by_row)


def _binary(name: str, symbol: str, fact: Callable[..., Fact]) -> Op:
    function = getattr(operator, name)

    def run(a: Tensor, b: Tensor) -> Tensor:
        return function(a, b)

    run.__doc__ = f"For each element, a {symbol} b. Either may be a number."
    return Op(name, run, fact, reach=row_by_row)


add = _binary("add", "+", broadcast)
sub = _binary("sub", "-", broadcast)
mul = _binary("mul", "*", broadcast)
floordiv = _binary("floordiv", "//", broadcast)
mod = _binary("mod", "%", broadcast)
truediv = _binary("truediv", "/", _floats)
le = _binary("le", "<=", _truth)
eq = _binary("eq", "==", _truth)

sin = _unary("sin", torch.sin, "its sine")
cos = _unary("cos", torch.cos, "its cosine")
log = _unary("log", torch.log, "its natural logarithm")
log10 = _unary("log10", torch.log10, "its logarithm to base 10")
sqrt = _unary("sqrt", torch.sqrt, "its square root")
softplus = _unary("softplus", F.softplus, "log(1 + exp(x))")

QUICK_GELU_SLOPE = 1.702
gelu = _unary("gelu", F.gelu, "x times the normal distribution's share below x")
gelu_tanh = _unary("gelu_tanh", lambda x: F.gelu(x, approximate="tanh"), "gelu, approximated by a tanh")
quick_gelu = _unary("quick_gelu", lambda x: x * torch.sigmoid(x * QUICK_GELU_SLOPE), "x * sigmoid(1.702 * x)")
relu = _unary("relu", F.relu, "max(x, 0)")
sigmoid = _unary("sigmoid", torch.sigmoid, "1 / (1 + exp(-x))")
silu = _unary("silu", F.silu, "x * sigmoid(x)")
ACTIVATIONS = {each.name: each for each in (gelu, gelu_tanh, quick_gelu, relu, sigmoid, silu)}


def _clamp_fact(x: Node, low: Node | float | None, high: Node | float | None) -> Fact:
    kinds = {isinstance(bound, Node) for bound in (low, high) if bound is not None}
    expect(len(kinds) == 1, "it takes one or two bounds, both nodes or both numbers")
    return broadcast(x, low, high)


@op(_clamp_fact, reach=row_by_row)
def clamp(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    """x, held within one or two bounds."""
    return x.clamp(low, high)


@op(_floats, reach=row_by_row)
def delicate(x: Tensor) -> Tensor:
    """x itself. Graphs that 0.1.0 saved may hold it."""
    return x


@op(lambda x, dtype: Fact(dtype, x.shape), reach=row_by_row)
def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """x in another dtype. `node.to(dtype)` adds it."""
    return x.to(dtype)


@op(lambda like: Fact(like.dtype, like.shape))
def ones(like: Tensor) -> Tensor:
    """Ones, of the same dtype and shape. Of a vector of lengths, that is one for each item."""
    return torch.ones_like(like)
