"""Matrix products on packed weights with their neighbours fused in, and quicker forms of a few other ops."""

from dataclasses import replace

import torch
from torch import Tensor

from mmproj.hir import ops
from mmproj.hir.node import kernel_for, op
from mmproj.runtime.cpu import onednn

LANES = 16
"""The float32 values in one of AVX-512's registers."""


@op(lambda weight: replace(weight.fact, value=None))
def pack(weight: Tensor) -> Tensor:
    return onednn.packed(weight)


@op(
    lambda x, weight, bias, *then: ops.linear.fact(x, weight, bias),
    cost=ops.linear.cost,
    reach=ops.linear.reach,
    kernel=True,
)
def fused_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    then: str | None = None,
    low: Tensor | None = None,
    high: Tensor | None = None,
) -> Tensor:
    return onednn.product(x, weight, bias, then, *(bound.item() for bound in (low, high) if bound is not None))


@op(
    lambda x, weight, bias, how, other: ops.add.fact(ops.linear(x, weight, bias), other),
    cost=ops.linear.cost,
    reach=ops.linear.reach,
    kernel=True,
)
def linear_with(x: Tensor, weight: Tensor, bias: Tensor | None, how: str, other: Tensor) -> Tensor:
    """The product plus a residual, or times a gate."""
    return onednn.product_with(x, weight, bias, how, other)


@kernel_for(ops.gelu_tanh)
def lone_gelu_tanh(x: Tensor) -> Tensor:
    """oneDNN's is far quicker than torch's, but only ends a product. So x is first multiplied by the identity."""
    identity = torch.eye(LANES, dtype=x.dtype, device=x.device)
    return onednn.product(x.reshape(-1, LANES), identity, None, "gelu_tanh").view(x.shape)


@kernel_for(ops.rotate)
def whole_rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """torch does not vectorise over a narrow head's halves. This swaps them by a product, and turns whole heads."""
    swap = torch.eye(x.shape[-1], dtype=x.dtype, device=x.device).unflatten(0, (cos.shape[1], 2, -1)).flip(1)
    own, other = (torch.cat(pair, -1).flatten(1)[:, None] for pair in ((cos, cos), (-sin, sin)))
    partners = onednn.product(x, swap.flatten(0, 2)).float()
    return partners.mul_(other).addcmul_(x.float(), own).to(x.dtype)


@op(
    lambda x, kernel, bias, pad_steps, then: ops.strided_conv.fact(x, kernel, bias, pad_steps),
    cost=ops.strided_conv.cost,
    reach=ops.strided_conv.reach,
    kernel=True,
)
def fused_conv(x: Tensor, kernel: Tensor, bias: Tensor | None, pad_steps: int, then: str | None = None) -> Tensor:
    return (
        onednn.strided_conv(x, kernel, bias, pad_steps, then)
        if len(x)
        else ops.strided_conv.run(x, kernel, bias, pad_steps)
    )


@kernel_for(ops.clamp)
def scalar_clamp(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """torch vectorises a clamp only if its bounds are numbers."""
    return x.clamp(low.item(), high.item())


@kernel_for(ops.rms_norm)
def lean_rms_norm(x: Tensor, eps: float, weight: Tensor | None) -> Tensor:
    """With one temporary, where torch's makes four."""
    wide = x.to(torch.float32, copy=True)
    wide *= torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()
    return (wide if weight is None else wide.mul_(weight.float())).to(x.dtype)
