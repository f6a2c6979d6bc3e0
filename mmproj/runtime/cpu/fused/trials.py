"""Each fused kernel on a small input, beside the plain ops that it stands for.

Sizes never lead to new machine code, so a trial runs the very code that the graph will.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from mmproj.hir import Node, Op, ops
from mmproj.runtime.cpu.convolutions import conv_fields
from mmproj.runtime.cpu.fused.attention import fused_attention
from mmproj.runtime.cpu.fused.fields import field_levels
from mmproj.runtime.cpu.fused.formulas import plainly
from mmproj.runtime.cpu.fused.local import windowed_attention
from mmproj.runtime.cpu.fused.products import fused_product, panels
from mmproj.runtime.cpu.fused.rows import fused_levels, fused_rows, values_of, weight_levels
from mmproj.runtime.cpu.int8 import TOLERANCE
from mmproj.runtime.proofs import Noise, Trial, passes

_ROWS, _INNER, _WIDTH = 7, 37, 83
"""None of them fills whole tiles."""


def _like(operands: Sequence[Node], noise: Noise) -> list[Tensor]:
    values = (noise(*(_ROWS, _WIDTH)[-len(each.shape) :], dtype=torch.float32) for each in operands)
    return [
        (x if each.dtype.is_floating_point else abs(x) * 9).to(each.dtype)
        for x, each in zip(values, operands, strict=True)
    ]


def _rows(node: Node, noise: Noise) -> tuple[Tensor, Tensor]:
    formula, dtype, operands = node.operand("formula"), node.operand("dtype"), _like(node.inputs, noise)
    return fused_rows.run(formula, dtype, *operands), plainly(formula, *operands)


def _levels(node: Node, noise: Noise) -> tuple[Tensor, Tensor]:
    formula, operands = node.operand("formula"), _like(node.inputs, noise)
    return values_of(fused_levels.run(formula, *operands))[:, :_WIDTH], plainly(formula, *operands)


def _fields(node: Node, noise: Noise) -> tuple[Tensor, Tensor]:
    x, pad_steps = noise(2, 6, 5, _INNER, dtype=node.operand("x").dtype), node.operand("pad_steps")
    return values_of(field_levels.run(x, pad_steps))[..., : 9 * _INNER], conv_fields.run(x, pad_steps).float()


def _weight(node: Node, noise: Noise) -> tuple[Tensor, Tensor]:
    weight = noise(_ROWS, _WIDTH, dtype=node.operand("weight").dtype)
    return values_of(weight_levels.run(weight))[:, :_WIDTH], weight.float()


def _product(node: Node, noise: Noise) -> tuple[Tensor, Tensor]:
    formula, dtype, (own, _, *others) = node.operand("formula"), node.operand("dtype"), node.inputs
    kind = own.dtype if own.dtype.is_floating_point else torch.float32
    x, weight, operands = noise(_ROWS, _INNER, dtype=kind), noise(_WIDTH, _INNER, dtype=kind) / 6, _like(others, noise)
    exact = [each.float() for each in (x, weight)]
    if not own.dtype.is_floating_point:
        x, weight = fused_levels.run("x0", x), weight_levels.run(weight)
        exact = [values_of(each) for each in (x, weight)]
    result = fused_product.run(x, panels.run(weight), _INNER, _WIDTH, formula, dtype, *operands)
    return result, plainly(formula, ops.linear.run(*exact), *operands)


def _attention(node: Node, noise: Noise) -> tuple[Tensor, Tensor]:
    segments, scale = torch.tensor([_ROWS, 150], device="cpu"), node.width**-0.5
    inputs, tables = noise(3, int(segments.sum()), 1, node.width), []
    q, k, v = inputs.float()
    if (cos := node.operand("cos")) is not None:
        angles = noise(len(q), cos.extent(1), cos.width, dtype=torch.float32)
        tables = [angles.cos(), angles.sin()]
        q, k = (ops.rotate.run(x, *tables) for x in (q, k))
    result = fused_attention.run(*inputs, segments, scale, node.operand("products"), *tables)
    return result, ops.attention.run(q, k, v, segments, scale)


def _windowed(node: Node, noise: Noise) -> tuple[Tensor, Tensor]:
    q, k, v, relative = noise(4, 3 * _ROWS, 2, _INNER) / 2
    rest = relative[:_ROWS], torch.arange(len(q), device="cpu") % (2 * _ROWS), 5.0
    return windowed_attention.run(q, k, v, *rest), ops.local_attention.run(q, k, v, *rest)


TRIALS: dict[Op, Trial] = {
    field_levels: _fields,
    fused_attention: _attention,
    fused_levels: _levels,
    fused_product: _product,
    fused_rows: _rows,
    weight_levels: _weight,
    windowed_attention: _windowed,
}


def is_sound(kernel: Node) -> bool:
    """Whether it passes its trial, and so do the kernels that round its inputs."""
    rounders = field_levels, fused_levels, weight_levels
    sides = (x.operand("weight") if x.op is panels else x for x in kernel.inputs)
    rounds = kernel.op in rounders or (kernel.op is fused_attention and kernel.operand("products") == "int8")
    inputs_are = all(is_sound(each) for each in sides if each.op in rounders)
    return inputs_are and passes(kernel, TRIALS[kernel.op], torch.device("cpu"), TOLERANCE if rounds else None)
