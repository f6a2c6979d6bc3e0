"""8-bit matrix products that need no calibration data.

Weights have a scale per output channel, and activations one per token. A few channels of either are far larger
than the rest, so both are first turned by the same Hadamard blocks, which spread those channels out and cancel
in the product.
"""

import math
from functools import partial, reduce
from itertools import accumulate

import torch
from torch import Tensor

from mmproj.hir import Fact, Module, Node, Rewritten, Stage, ops, rewrite
from mmproj.hir.node import Args, evaluate, op
from mmproj.hir.passes.precision import delicate_part
from mmproj.runtime.cpu import onednn
from mmproj.runtime.cpu.kernels import pack
from mmproj.runtime.proofs import Noise, proven

_BLOCK = 32
NARROWEST = 640
"""In a narrower layer, turning and rounding the activations costs all that the product gains."""
_EARLY = 0.45
"""The share of a tower's weights that stays unrounded. In early layers a few tokens grow values hundreds of times
the usual size, and slight rounding can make other tokens do so instead."""
_TINY = 1e-30
_TOLERANCE = 0.03
"""For one layer, whose rounding costs about a hundredth."""


@op(lambda weight: Fact(torch.float32, weight.shape[:1]))
def channel_scales(weight: Tensor) -> Tensor:
    return weight.abs().amax(1).clamp(min=_TINY) / 127


@op(lambda weight, scales: Fact(torch.int8, weight.shape))
def quantise(weight: Tensor, scales: Tensor) -> Tensor:
    return (weight / scales[:, None]).round_().to(torch.int8)


@op(
    lambda x, turn, weight, scales, bias: Fact(x.dtype, (*x.shape[:-1], weight.shape[0])),
    cost=ops.linear.cost,
    reach=ops.linear.reach,
    kernel=True,
)
def int8_linear(x: Tensor, turn: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    turned = onednn.product(x.reshape(-1, turn.shape[0]), turn).view(x.shape)
    steps = _peaks(turned).clamp_(min=_TINY).div_(126)  # 126 leaves room for rounding
    levels = turned.div_(steps).round_().to(torch.int8).view(torch.uint8).bitwise_xor_(128)
    sums = onednn.int8_product(levels, weight, scales, x.dtype)
    return sums.mul_(steps) if bias is None else torch.addcmul(bias, sums, steps, out=sums)


def _peaks(x: Tensor) -> Tensor:
    """Each row's largest magnitude. The bits of magnitudes sort as integers, which torch compares far sooner."""
    return x.abs().view(torch.int16 if x.itemsize == 2 else torch.int32).amax(-1, keepdim=True).view(x.dtype)


def _hadamard(size: int) -> Node:
    pair = torch.tensor([[1.0, 1.0], [1.0, -1.0]], dtype=torch.float32, device="cpu")
    return ops.constant(ops.Constant.of("hadamard", reduce(torch.kron, [pair] * int(math.log2(size)))))


def _late_layers(module: Module) -> list[Node]:
    layers = [node for node in module.find(ops.linear) if node.stage is Stage.RUN]
    *starts, total = accumulate((layer.operand("x").width * layer.width for layer in layers), initial=0)
    return [layer for layer, start in zip(layers, starts, strict=True) if start > total * _EARLY]


def _in_8_bits(x: Node, weight: Node, bias: Node | None) -> Node:
    turn = _hadamard(size := math.gcd(x.width, _BLOCK))
    turned = ops.matmul(weight.to(torch.float32).reshape(-1, size), turn / size).reshape(-1, x.width)
    scales = channel_scales(turned)
    return int8_linear(x, pack(turn.to(x.dtype)), pack(quantise(turned, scales)), scales, bias)


def _trial(dtype: torch.dtype, noise: Noise) -> tuple[Tensor, Tensor]:
    shapes = {"x": (5, 64), "weight": (32, 64), "bias": (32,)}
    args = {ops.given(name, shape, dtype): noise(*shape) for name, shape in shapes.items()}
    result, expected = evaluate([_in_8_bits(*args), ops.linear(*args)], args.__getitem__)
    return result, expected


def quantise_products(module: Module, device: torch.device) -> Rewritten:
    """The early layers stay as they are, and so does the graph's delicate part."""
    chosen = set(_late_layers(module)) - delicate_part(module)

    def rule(node: Node, args: Args) -> Node | None:
        if node.op is ops.gelu_tanh and any(x.op is int8_linear for x in args):
            return ops.gelu(*args)  # six times as fast in torch, and within 5e-4 of it
        if node not in chosen:
            return None
        x, weight, bias = args
        if math.gcd(x.width, _BLOCK) < 4 or min(x.width, node.width) < NARROWEST:
            return None
        name = f"int8_linear({str(x.dtype).removeprefix('torch.')})"
        is_sound = proven(name, device, x.dtype, partial(_trial, x.dtype), _TOLERANCE)
        return _in_8_bits(x, weight, bias) if is_sound else None

    return rewrite(module, rule)
