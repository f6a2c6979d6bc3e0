"""Passes that rearrange matrix products."""

from itertools import accumulate

from mmproj.hir import ops
from mmproj.hir.module import Module
from mmproj.hir.node import Args, Node
from mmproj.hir.ops.elementwise import QUICK_GELU_SLOPE
from mmproj.hir.rewriting import Rewritten, replay


def merge_projections(module: Module) -> Rewritten:
    """Compute attention's Q, K and V in one matrix product."""

    def rule(node: Node, args: Args) -> Node | None:
        if node.op is not ops.attention or any(head.op is not ops.reshape for head in args[:3]):
            return None
        layers = [head.args[0] for head in args[:3]]
        if any(layer.op is not ops.linear or layer.args[0] is not layers[0].args[0] for layer in layers):
            return None
        weight = ops.concat(0, *(layer.args[1] for layer in layers))
        merged = ops.linear(layers[0].args[0], weight, ops.concat(0, *map(_bias, layers)))
        starts = accumulate((layer.width for layer in layers), initial=0)
        parts = (
            ops.narrow(merged, len(merged.shape) - 1, start, layer.width)
            for start, layer in zip(starts, layers, strict=False)
        )
        return ops.attention(*(part.reshape(*args[0].args[1]) for part in parts), *args[3:])

    return replay(module, rule)


def _bias(layer: Node) -> Node:
    *_, bias = layer.args
    return (ops.arange(layer.width) * 0).to(layer.dtype) if bias is None else bias


def fold_quick_gelu(module: Module) -> Rewritten:
    """Between two linear layers, quick_gelu is a silu once both are rescaled, and kernels can fuse a silu."""

    def rule(node: Node, args: Args) -> Node | None:
        if node.op is not ops.linear or args[0].op is not ops.ACTIVATIONS["quick_gelu"]:
            return None
        if (first := args[0].args[0]).op is not ops.linear:
            return None
        steeper = ops.linear(first.args[0], *(part * QUICK_GELU_SLOPE for part in first.inputs[1:]))
        return ops.linear(ops.ACTIVATIONS["silu"](steeper), args[1] / QUICK_GELU_SLOPE, args[2])

    return replay(module, rule)


def align_hidden_widths(module: Module) -> Rewritten:
    """Widen an MLP with zeros where its hidden width is no multiple of 8, which a GPU's fastest products need."""

    def padded(weight: Node, axis: int) -> Node:
        size = weight.extent(axis)
        zeros = ops.narrow(weight, axis, 0, min(-size % 64, size)) * 0
        return ops.concat(axis, weight, zeros)

    def widened(hidden: Node) -> Node | None:
        if hidden.op is ops.linear:
            x, weight, bias = hidden.args
            return ops.linear(x, padded(weight, 0), None if bias is None else padded(bias, 0))
        if hidden.op not in (ops.mul, *ops.ACTIVATIONS.values()) or any(x.shape != hidden.shape for x in hidden.inputs):
            return None
        operands = [widened(arg) if isinstance(arg, Node) else arg for arg in hidden.args]
        return None if None in operands else hidden.op(*operands)

    def rule(node: Node, args: Args) -> Node | None:
        if node.op is not ops.linear or args[0].width % 8 == 0:
            return None
        hidden, weight, bias = args
        return None if (wide := widened(hidden)) is None else ops.linear(wide, padded(weight, 1), bias)

    return replay(module, rule)
