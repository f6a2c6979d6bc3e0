"""The pass that gathers a graph's ops into fused kernels.

A node that only one other reads may be *absorbed* by that reader. A node that is not absorbed becomes one kernel,
with all that it has absorbed. If that kernel fails its trial, they all stay the plain ops that they were.
"""

import math
from typing import Any

import torch

from mmproj.hir import Module, Node, Rewritten, Stage, ops, rewrite
from mmproj.hir.node import Args
from mmproj.runtime.cpu.convolutions import conv_fields
from mmproj.runtime.cpu.fused.attention import fused_attention
from mmproj.runtime.cpu.fused.fields import field_levels
from mmproj.runtime.cpu.fused.formulas import NORMS
from mmproj.runtime.cpu.fused.functions import ELEMENTWISE
from mmproj.runtime.cpu.fused.local import windowed_attention
from mmproj.runtime.cpu.fused.products import fused_product, panels
from mmproj.runtime.cpu.fused.rows import fused_levels, fused_rows, weight_levels
from mmproj.runtime.cpu.fused.trials import is_sound
from mmproj.runtime.cpu.int8 import rounded
from mmproj.runtime.cpu.jit import instructions
from mmproj.runtime.proofs import dtype_name


def fuse(module: Module, int8: bool = False) -> Rewritten:
    """With `int8`, attention's products are 8-bit too."""
    return rewrite(module, _Fusion(module, int8).rule)


def _fits_a_formula(node: Node) -> bool:
    """Whether a formula can hold it: it works along rows, on operands that are as large, or one row, or one number."""
    floats = instructions.current().floats

    def is_readable(arg: Any) -> bool:
        if not isinstance(arg, Node):
            return not isinstance(arg, float) or math.isfinite(arg)
        is_shared = arg.stage is Stage.INITIALIZING and arg.shape in ((), node.shape[-1:])
        return arg.dtype in (*floats, torch.uint8) and (arg.shape == node.shape or is_shared)

    is_known = node.op in ELEMENTWISE or node.op in (*NORMS, ops.cast)
    if node.op is ops.gelu and node.operand("x").op is ops.strided_conv:
        return False  # oneDNN's convolution applies it on the way out
    return is_known and len(node.shape) > 1 and node.dtype in floats and all(map(is_readable, node.args))


class _Fusion:
    def __init__(self, module: Module, int8: bool) -> None:
        self._attention_products = "int8" if int8 else "float"
        self._moved: dict[Node, Node] = {}
        self._absorbed: set[Node] = set()
        self._products: dict[Node, Node] = {}
        """For a linear layer, and for each node of its epilogue: that layer."""
        self._formulas = {node for node in module.nodes if node.stage is Stage.RUN and _fits_a_formula(node)}
        for node in module.nodes:
            self._absorb(node, [each for each in node.inputs if module.uses[each] == 1])

    def _absorb(self, node: Node, private: list[Node]) -> None:
        sums = [each for each in private if each in self._products]
        if node.op is ops.linear and node.stage is Stage.RUN and len(node.shape) > 1:
            self._products[node] = node
        elif node in self._formulas and sums and node.op not in NORMS:  # a norm needs whole rows, and a tile has none
            self._products[node] = self._products[sums[-1]]
            self._absorbed.add(sums[-1])
        elif node in self._formulas or node.op is rounded:
            self._absorbed.update(each for each in private if each in self._formulas and each not in sums)

    def rule(self, node: Node, args: Args) -> Node | None:
        self._moved.update((old, new) for old, new in zip(node.args, args, strict=True) if isinstance(old, Node))
        if node in self._absorbed:
            return None
        kernel = self._kernel_for(node, args)
        return kernel if kernel is not None and is_sound(kernel) else None

    def _kernel_for(self, node: Node, args: Args) -> Node | None:
        if node in self._products:
            return self._product(node)
        if node in self._formulas:
            formula = self._formula(node, operands := list[Node]())
            return fused_rows(formula, dtype_name(node.dtype), *operands)
        if node.op is ops.local_attention and node.stage is Stage.RUN:
            return windowed_attention(*args)
        if node.op is ops.attention and node.stage is Stage.RUN:
            return self._attention(*args)
        return None

    def _product(self, node: Node) -> Node:
        layer = self._products[node]
        x, weight, _ = layer.args
        if x.op is weight.op is rounded:
            x, weight = self._levels(x), weight_levels(self._moved[weight.operand("x")])
        else:
            x, weight = self._moved[x], self._moved[weight]
        formula = self._formula(node, operands := [layer])
        sizes = layer.operand("x").width, layer.width
        return fused_product(x, panels(weight), *sizes, formula, dtype_name(node.dtype), *operands[1:])

    def _levels(self, node: Node) -> Node:
        if (x := node.operand("x")).op is conv_fields:
            return field_levels(*self._moved[x].args)
        formula = self._term(x, node.width, operands := list[Node]())
        return fused_levels(formula, *operands)

    def _formula(self, node: Node, operands: list[Node]) -> str:
        """The text for a node and all that it has absorbed. What it reads is added to the operands."""
        if node.op is ops.linear:
            bias = node.operand("bias")
            return "x0" if bias is None else f"add(x0, {self._term(bias, node.width, operands)})"
        if node.op is ops.cast:
            return self._term(node.operand("x"), node.width, operands)
        return f"{node.op.name}({', '.join(self._term(arg, node.width, operands) for arg in node.args)})"

    def _term(self, arg: Any, width: int, operands: list[Node]) -> str:
        if not isinstance(arg, Node):
            return repr(arg)
        if arg in self._absorbed:
            return self._formula(arg, operands)
        operand = self._moved[arg]
        operands.append(operand if operand.shape else operand + ops.zeros((width,), operand.dtype))
        return f"x{len(operands) - 1}"

    def _attention(self, q: Node, k: Node, v: Node, segments: Node, scale: float) -> Node | None:
        tables: list[Node] = []
        match q, k:
            case Node(ops.rotate, (plain_q, *own)), Node(ops.rotate, (plain_k, *others)) if own == others:
                q, k, tables = plain_q, plain_k, own
        return fused_attention(q, k, v, segments, scale, self._attention_products, *tables) if scale > 0 else None
