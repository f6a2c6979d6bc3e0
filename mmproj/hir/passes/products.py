"""Passes that rearrange matrix products."""

from functools import reduce
from itertools import accumulate

from mmproj.hir import ops
from mmproj.hir.module import Module
from mmproj.hir.node import Args, Node
from mmproj.hir.ops.elementwise import QUICK_GELU_SLOPE
from mmproj.hir.rewriting import Rewritten, rewrite


def merge_projections(module: Module) -> Rewritten:
    """Compute attention's Q, K and V in one matrix product."""

    def rule(node: Node, args: Args) -> Node | None:
        match node.op, args:
            case ops.attention, (
                Node(ops.reshape, (Node(ops.linear) as q, into_heads)),
                Node(ops.reshape, (Node(ops.linear) as k, _)),
                Node(ops.reshape, (Node(ops.linear) as v, _)),
                segments,
                scale,
            ) if q.operand("x") is k.operand("x") is v.operand("x"):
                return ops.attention(*(part.reshape(*into_heads) for part in _merged(q, k, v)), segments, scale)
        return None

    return rewrite(module, rule)


def _merged(*layers: Node) -> list[Node]:
    """Linear layers of one input, as parts of a single wider one."""
    weights = [layer.operand("weight") for layer in layers]
    biases = [ops.zeros((x.width,), x.dtype) if (bias := x.operand("bias")) is None else bias for x in layers]
    whole = ops.linear(layers[0].operand("x"), ops.concat(0, *weights), ops.concat(0, *biases))
    starts = accumulate((layer.width for layer in layers), initial=0)
    return [ops.narrow(whole, len(whole.shape) - 1, start, x.width) for start, x in zip(starts, layers, strict=False)]


def fold_quick_gelu(module: Module) -> Rewritten:
    """Between two linear layers, quick_gelu is a silu once both are rescaled, and kernels can fuse a silu."""

    def rule(node: Node, args: Args) -> Node | None:
        match node.op, args:
            case ops.linear, (Node(ops.quick_gelu, (Node(ops.linear, (x, up, up_bias)),)), down, down_bias):
                steeper = ops.linear(x, up * QUICK_GELU_SLOPE, None if up_bias is None else up_bias * QUICK_GELU_SLOPE)
                return ops.linear(ops.silu(steeper), down / QUICK_GELU_SLOPE, down_bias)
        return None

    return rewrite(module, rule)


def unroll_taps(module: Module) -> Rewritten:
    """A depthwise convolution as a sum with a term for each tap, which a kernel can take along with its neighbours."""

    def rule(node: Node, args: Args) -> Node | None:
        match node.op, args:
            case ops.reduce, (Node(ops.mul, (Node(ops.frames) as x, Node() as taps)), 1, "sum") if len(
                x.shape
            ) == 3 and taps.shape == (1, *x.shape[1:]):
                rows, row = x.reshape(-1, x.extent(1) * x.width), taps.reshape(-1)
                starts = range(0, rows.width, x.width)
                return reduce(
                    ops.add, (ops.narrow(rows, 1, at, x.width) * ops.narrow(row, 0, at, x.width) for at in starts)
                )
        return None

    return rewrite(module, rule)


def align_hidden_widths(module: Module) -> Rewritten:
    """Widen an MLP with zeros where its hidden width is no multiple of 8, which a GPU's fastest products need."""

    def padded(weight: Node, axis: int) -> Node:
        shape = [weight.extent(each) for each in range(len(weight.shape))]
        shape[axis] = -shape[axis] % 64
        return ops.concat(axis, weight, ops.zeros(tuple(shape), weight.dtype))

    def widened(hidden: Node) -> Node | None:
        if hidden.op is ops.linear:
            x, weight, bias = hidden.args
            return ops.linear(x, padded(weight, 0), None if bias is None else padded(bias, 0))
        if hidden.op not in (ops.mul, *ops.ACTIVATIONS.values()) or any(x.shape != hidden.shape for x in hidden.inputs):
            return None
        operands = [widened(arg) if isinstance(arg, Node) else arg for arg in hidden.args]
        return None if None in operands else hidden.op(*operands)

    def rule(node: Node, args: Args) -> Node | None:
        match node.op, args:
            case ops.linear, (hidden, weight, bias) if hidden.width % 8 and (wide := widened(hidden)) is not None:
                return ops.linear(wide, padded(weight, 1), bias)
        return None

    return rewrite(module, rule)
