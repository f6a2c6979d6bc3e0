"""Matrix products on packed weights with their neighbours fused in, and the rule that chooses them."""

from dataclasses import replace

import torch
from torch import Tensor

from mmproj.hir import Module, Node, Stage, ops
from mmproj.hir.node import Args, kernel_for, op
from mmproj.hir.rewriting import Rule
from mmproj.runtime.cpu import onednn
from mmproj.runtime.cpu.attention import attention_by_head

_LANES = 16


@op(lambda weight: replace(weight.fact, value=None))
def pack(weight: Tensor) -> Tensor:
    return onednn.packed(weight)


@op(lambda *args: ops.linear.fact(*args[:3]), cost=ops.linear.cost, reach=ops.linear.reach, kernel=True)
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
    lambda *args: ops.add.fact(ops.linear(*args[:3]), args[4]),
    cost=ops.linear.cost,
    reach=ops.linear.reach,
    kernel=True,
)
def linear_with(x: Tensor, weight: Tensor, bias: Tensor | None, how: str, other: Tensor) -> Tensor:
    """The product plus a residual, or times a gate."""
    return onednn.product_with(x, weight, bias, how, other)


@kernel_for(ops.ACTIVATIONS["gelu_tanh"])
def lone_gelu_tanh(x: Tensor) -> Tensor:
    """oneDNN's is so much quicker than torch's that it pays for the product with an identity which leads to it."""
    identity = torch.eye(_LANES, dtype=x.dtype, device=x.device)
    return onednn.product(x.reshape(-1, _LANES), identity, None, "gelu_tanh").view(x.shape)


@kernel_for(ops.rotate)
def whole_rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """For halves too short for torch to vectorise. A product with a permutation brings each its partner."""
    swap = torch.eye(x.shape[-1], dtype=x.dtype, device=x.device).unflatten(0, (cos.shape[1], 2, -1)).flip(1)
    own, other = (torch.cat(pair, -1).flatten(1)[:, None] for pair in ((cos, cos), (-sin, sin)))
    partners = onednn.product(x, swap.flatten(0, 2)).float()
    return partners.mul_(other).addcmul_(x.float(), own).to(x.dtype)


@op(
    lambda *args: ops.strided_conv.fact(*args[:4]),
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


def kernel_rule(module: Module, by_head: bool) -> Rule:
    """Chooses among the kernels above."""

    def rule(node: Node, args: Args) -> Node | None:
        def is_fusable(position: int) -> bool:
            """Whether the argument is a bare matrix product that nothing else reads."""
            arg = args[position]
            is_bare = isinstance(arg, Node) and arg.op is fused_linear and arg.args[3] is None
            return is_bare and module.uses[node.args[position]] == 1

        if node.stage is not Stage.RUN:
            return None
        if node.op is ops.linear:
            return fused_linear(args[0], pack(args[1]), args[2])
        if node.op is ops.strided_conv:
            return fused_conv(*args)
        if node.op is ops.ACTIVATIONS["gelu"] and args[0].op is fused_conv and module.uses[node.args[0]] == 1:
            return fused_conv(*args[0].args[:4], "gelu") if args[0].args[4] is None else None
        if node.op is ops.clamp:
            if not all(isinstance(bound, Node) and not bound.shape for bound in args[1:]):
                return None
            return fused_linear(*args[0].args[:3], "clamp", *args[1:]) if is_fusable(0) else scalar_clamp(*args)
        if node.op.name in onednn.EPILOGUES and is_fusable(0):
            return fused_linear(*args[0].args[:3], node.op.name)
        if node.op is ops.ACTIVATIONS["gelu_tanh"] and node.width % _LANES == 0:
            return lone_gelu_tanh(*args)
        if node.op in (ops.add, ops.mul):
            for product, other in ((1, args[0]), (0, args[1])):
                if is_fusable(product) and isinstance(other, Node) and other.fact == args[product].fact:
                    return linear_with(*args[product].args[:3], node.op.name, other)
        if node.op is ops.rotate and args[1].width < 2 * _LANES:
            return whole_rotate(*args)
        if node.op is ops.rms_norm:
            return lean_rms_norm(*args)
        return attention_by_head(*args) if node.op is ops.attention and by_head else None

    return rule
