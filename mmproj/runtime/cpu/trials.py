"""Each CPU kernel on a small input, beside the plain ops that it stands for."""

import torch
from torch import Tensor

from mmproj.hir import Node, Op, ops
from mmproj.hir.node import OPS
from mmproj.runtime.cpu import kernels, onednn
from mmproj.runtime.cpu.attention import SHORT_SEGMENT, attention_by_head
from mmproj.runtime.proofs import Noise, Trial


def _fused_linear(node: Node, noise: Noise) -> tuple[Tensor, Tensor]:
    x, weight, bias, then = noise(5, 48), noise(32, 48) / 7, noise(32), node.operand("then")
    bounds = (x.new_tensor(-0.5), x.new_tensor(1)) if then == "clamp" else ()
    plain = ops.linear.run(x, weight, bias)
    result = kernels.fused_linear.run(x, onednn.packed(weight), bias, then, *bounds)
    return result, OPS[then].run(plain, *bounds) if then else plain


def _linear_with(node: Node, noise: Noise) -> tuple[Tensor, Tensor]:
    x, weight, bias, how, other = noise(5, 48), noise(32, 48) / 7, noise(32), node.operand("how"), noise(5, 32)
    result = kernels.linear_with.run(x, onednn.packed(weight), bias, how, other)
    return result, OPS[how].run(ops.linear.run(x, weight, bias), other)


def _fused_conv(node: Node, noise: Noise) -> tuple[Tensor, Tensor]:
    args, then = (noise(2, 5, 6, 4), noise(8, 3, 3, 4) / 6, noise(8), 1), node.operand("then")
    plain = ops.strided_conv.run(*args)
    return kernels.fused_conv.run(*args, then), OPS[then].run(plain) if then else plain


def _lone_gelu_tanh(node: Node, noise: Noise) -> tuple[Tensor, Tensor]:
    return _both(node.op, noise(5, 32))


def _whole_rotate(node: Node, noise: Noise) -> tuple[Tensor, Tensor]:
    tables = noise(2, 5, *map(node.operand("cos").extent, (1, 2)), dtype=torch.float32)
    return _both(node.op, noise(5, 2, node.width), *tables)


def _scalar_clamp(node: Node, noise: Noise) -> tuple[Tensor, Tensor]:
    return _both(node.op, x := noise(5, 32), x.new_tensor(-0.5), x.new_tensor(1))


def _lean_rms_norm(node: Node, noise: Noise) -> tuple[Tensor, Tensor]:
    return _both(node.op, noise(5, 32), 0.1, noise(32))


def _attention_by_head(node: Node, noise: Noise) -> tuple[Tensor, Tensor]:
    lengths = [7, SHORT_SEGMENT[node.dtype]]  # one for each of its two ways
    q, k, v = noise(3, sum(lengths), 1, node.width)
    return _both(node.op, q, k, v, torch.tensor(lengths, device="cpu"), node.width**-0.5)


def _both(kernel: Op, *args: object) -> tuple[Tensor, Tensor]:
    assert kernel.stands_for is not None
    return kernel.run(*args), kernel.stands_for.run(*args)


TRIALS: dict[Op, Trial] = {
    attention_by_head: _attention_by_head,
    kernels.fused_conv: _fused_conv,
    kernels.fused_linear: _fused_linear,
    kernels.lean_rms_norm: _lean_rms_norm,
    kernels.linear_with: _linear_with,
    kernels.lone_gelu_tanh: _lone_gelu_tanh,
    kernels.scalar_clamp: _scalar_clamp,
    kernels.whole_rotate: _whole_rotate,
}
