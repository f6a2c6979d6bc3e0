"""The pass that chooses each node's dtype."""

from dataclasses import replace

import torch

from mmproj.hir import ops
from mmproj.hir.module import Module
from mmproj.hir.node import Args, Node, Source, Stage
from mmproj.hir.rewriting import Rewritten, rewrite


def set_precision(module: Module, dtype: torch.dtype) -> Rewritten:
    """Run the linear layers in `dtype`, and give the embeddings in it.

    Any other op works in the widest dtype among its activations. So what comes before the first layer stays
    float32, and so does a stretch that a builder starts with a cast.
    """

    def rule(node: Node, args: Args) -> Node | None:
        floats = [arg for arg in args if isinstance(arg, Node) and arg.dtype.is_floating_point]
        activations = [arg.dtype for arg in floats if Source.MEDIA in arg.sources]
        if not activations or node.op in (ops.cast, ops.rotate):
            return None
        working = (
            dtype if node.op in (ops.linear, ops.strided_conv) else max(activations, key=lambda kind: kind.itemsize)
        )
        return node.op(*(_convert(arg, working) if isinstance(arg, Node) else arg for arg in args))

    result, moved = rewrite(module, rule)
    outputs = {name: _convert(x, dtype) if x.shape[1:] else x for name, x in result.outputs.items()}
    return Rewritten(replace(result, outputs=outputs), moved)


_MOVES = (ops.concat, ops.narrow, ops.permute, ops.reshape, ops.take)


def _convert(node: Node, dtype: torch.dtype) -> Node:
    """`node` in `dtype`. A weight is read in that dtype straight away, and never passes through float32."""
    if node.dtype == dtype or not node.dtype.is_floating_point:
        return node
    if node.op is ops.weight:
        return ops.weight(node.key, node.operand("shape"), dtype)
    if node.op in _MOVES and Source.MEDIA not in node.sources and node.stage is not Stage.LAYOUT:
        args = tuple(_convert(arg, dtype) if isinstance(arg, Node) else arg for arg in node.args)
        return Node.of(node.op, args, node.controls)
    return node.to(dtype)
