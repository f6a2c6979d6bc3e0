"""8-bit matrix products that need no calibration data.

Weights have a scale per output channel, and activations one per token. A few channels of either are far larger
than the rest, so both are first turned by the same Hadamard blocks, which spread those channels out and cancel
in the product.
"""

import math
from functools import reduce

import torch
from torch import Tensor

from mmproj.hir import Fact, Module, Node, Rewritten, Source, Stage, ops, replay
from mmproj.hir.node import Args, op
from mmproj.runtime.cpu import onednn
from mmproj.runtime.cpu.kernels import pack

_BLOCK = 64
NARROWEST = 640
"""In a narrower layer, turning and rounding the activations costs all that the product gains."""
_TINY = 1e-30
_ROUNDER = 1.5 * 2**23 + 128
"""Adding it to a float32 leaves the value, rounded and with its zero at 128, in the lowest byte."""


@op(lambda weight: Fact(torch.float32, weight.shape[:1]))
def channel_scales(weight: Tensor) -> Tensor:
    return weight.abs().amax(1).clamp(min=_TINY) / 127


@op(lambda weight, scales: Fact(torch.int8, weight.shape))
def quantise(weight: Tensor, scales: Tensor) -> Tensor:
    return (weight / scales[:, None]).round_().to(torch.int8)


@op(
    lambda x, turn, weight, scales, bias: Fact(x.dtype, (*x.shape[:-1], weight.shape[0])),
    cost=ops.linear.cost,
    kernel=True,
)
def int8_linear(x: Tensor, turn: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    turned = onednn.product(x.reshape(-1, turn.shape[0]), turn).view(x.shape)
    steps = (turned.abs().amax(-1, keepdim=True).clamp_(min=_TINY) / 126).float()  # 126 leaves room for rounding
    levels = turned.float().mul_(steps.reciprocal()).add_(_ROUNDER).view(torch.int32).to(torch.uint8)
    sums, steps = onednn.int8_product(levels, weight, scales, x.dtype), steps.to(x.dtype)
    return sums.mul_(steps) if bias is None else torch.addcmul(bias, sums, steps, out=sums)


def _hadamard(size: int) -> Node:
    pair = torch.tensor([[1.0, 1.0], [1.0, -1.0]], dtype=torch.float32, device="cpu")
    return ops.constant(ops.Constant.of("hadamard", reduce(torch.kron, [pair] * int(math.log2(size)))))


def quantise_products(module: Module) -> Rewritten:
    """The first layer reads the media itself, and stays as it is."""

    def rule(node: Node, args: Args) -> Node | None:
        if node.op is ops.ACTIVATIONS["gelu_tanh"] and args[0].op is int8_linear:
            return ops.ACTIVATIONS["gelu"](*args)  # six times as fast in torch, and within 5e-4 of it
        if node.op is not ops.linear or node.stage is not Stage.RUN or Source.WEIGHTS not in args[0].sources:
            return None
        x, weight, bias = args
        if (size := math.gcd(x.width, _BLOCK)) < 4 or min(x.width, node.width) < NARROWEST:
            return None
        turn = _hadamard(size)
        turned = ops.matmul(weight.to(torch.float32).reshape(-1, size), turn / size).reshape(-1, x.width)
        scales = channel_scales(turned)
        return int8_linear(x, turn.to(x.dtype), pack(quantise(turned, scales)), scales, bias)

    return replay(module, rule)
