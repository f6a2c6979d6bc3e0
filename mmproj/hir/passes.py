"""Passes that hold on any device. They emit nodes and never touch a weight: staging moves that work to binding."""

from collections.abc import Container
from dataclasses import replace
from itertools import accumulate

import torch

from mmproj.hir import ops
from mmproj.hir.module import Module, SizesLike
from mmproj.hir.node import Args, Node, Source, Stage, schedule
from mmproj.hir.ops.elementwise import QUICK_GELU_SLOPE
from mmproj.hir.rewrite import Rewritten, replay


def pin_sizes(module: Module, sizes: SizesLike) -> Rewritten:
    """Fix the items' sizes. Every shape becomes a number, and every layout node a known value."""
    pinned = ops.constant(ops.Constant.of("pinned", torch.tensor(module.read_sizes(sizes), device="cpu")))
    return replay(module, lambda node, args: pinned if node.op is ops.sizes else None)


def supply(module: Module, name: str) -> Rewritten:
    """Take an output that has one number per item from the caller, instead of computing it."""
    supplied = ops.per_item(name, module.sizes)
    return replay(module, lambda node, args: supplied if node is module.outputs[name] else None)


def unfreeze(module: Module, names: Container[str]) -> Rewritten:
    """Take these weights anew in every run, so that nothing is computed from them ahead of it."""
    return replay(module, lambda node, args: ops.given(*args) if node.op is ops.weight and args[0] in names else None)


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


def delicate_part(module: Module) -> set[Node]:
    return set(schedule(module.find(ops.delicate)))


def set_precision(module: Module, dtype: torch.dtype, spare_delicate: bool = False) -> Rewritten:
    """Run the linear layers in `dtype`, and give the embeddings in it.

    Any other op works in the widest dtype among its activations. So what comes before the first layer stays
    float32, and so does a stretch that a builder starts with a cast.
    """
    spared = delicate_part(module) if spare_delicate else set()

    def rule(node: Node, args: Args) -> Node | None:
        floats = [arg for arg in args if isinstance(arg, Node) and arg.dtype.is_floating_point]
        activations = [arg.dtype for arg in floats if Source.MEDIA in arg.sources]
        if not activations or node in spared or node.op in (ops.cast, ops.rotate):
            return None
        working = (
            dtype if node.op in (ops.linear, ops.strided_conv) else max(activations, key=lambda kind: kind.itemsize)
        )
        return node.op(*(_convert(arg, working) if isinstance(arg, Node) else arg for arg in args))

    result, moved = replay(module, rule)
    outputs = {name: _convert(x, dtype) if x.shape[1:] else x for name, x in result.outputs.items()}
    return Rewritten(replace(result, outputs=outputs), moved)


_MOVES = (ops.concat, ops.narrow, ops.permute, ops.reshape, ops.take)


def _convert(node: Node, dtype: torch.dtype) -> Node:
    """`node` in `dtype`. A weight is read in that dtype straight away, and never passes through float32."""
    if node.dtype == dtype or not node.dtype.is_floating_point:
        return node
    if node.op is ops.weight:
        return ops.weight(*node.args[:2], dtype)
    if node.op in _MOVES and Source.MEDIA not in node.sources and node.stage is not Stage.LAYOUT:
        args = tuple(_convert(arg, dtype) if isinstance(arg, Node) else arg for arg in node.args)
        return Node.of(node.op, args, node.controls)
    return node.to(dtype)
