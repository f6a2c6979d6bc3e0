"""Passes that change what a graph takes from its caller."""

from collections.abc import Container

import torch

from mmproj.hir import ops
from mmproj.hir.module import Module, SizesLike
from mmproj.hir.rewriting import Rewritten, rewrite


def pin_sizes(module: Module, sizes: SizesLike) -> Rewritten:
    """Fix the items' sizes. Every shape becomes a number, and every layout node a known value."""
    pinned = ops.constant(ops.Constant.of("pinned", torch.tensor(module.read_sizes(sizes), device="cpu")))
    return rewrite(module, lambda node, args: pinned if node.op is ops.sizes else None)


def supply(module: Module, name: str) -> Rewritten:
    """Take an output that has one number per item from the caller, instead of computing it."""
    supplied = ops.per_item(name, module.sizes)
    return rewrite(module, lambda node, args: supplied if node is module.outputs[name] else None)


def unfreeze(module: Module, names: Container[str]) -> Rewritten:
    """Take these weights anew in every run, so that nothing is computed from them ahead of it."""
    return rewrite(module, lambda node, args: ops.given(*args) if node.op is ops.weight and node.key in names else None)
