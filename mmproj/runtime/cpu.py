"""The CPU target: oneDNN's matrix products with their neighbours fused in, and attention that stays in cache.

torch's private oneDNN ops are called here and nowhere else.
"""

import math
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from mmproj.hir import Module, Node, Phase, Rewritten, Stage, ops, replay
from mmproj.hir.node import Args, op
from mmproj.hir.ops.neural import equal_runs
from mmproj.hir.passes import merge_projections
from mmproj.runtime.target import Target

_EPILOGUES = {
    None: ("none", ""),
    "gelu": ("gelu", "none"),
    "gelu_tanh": ("gelu", "tanh"),
    "silu": ("swish", ""),
    "sigmoid": ("sigmoid", ""),
}
_SHORT_SEGMENT = 384
"""Below this, a product per head is too small to pay for its call."""
_SCORES = 2_500_000
"""The scores that are held at once."""
_OFFSET = 68.0
"""Takes scores far below zero, while their exponentials stay well inside float32."""


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None) -> Tensor:
    name, algorithm = _EPILOGUES[activation]
    result: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, name, [], algorithm)
    return result


@op(lambda weight: replace(weight.fact, value=None))
def pack(weight: Tensor) -> Tensor:
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous())
    return packed


@op(lambda *args: ops.linear.fact(*args[:3]), cost=ops.linear.cost, kernel=True)
def fused_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None = None) -> Tensor:
    return _product(x, weight, bias, activation)


@op(lambda *args: ops.add.fact(ops.linear(*args[:3]), args[3]), cost=ops.linear.cost, kernel=True)
def linear_add(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor) -> Tensor:
    result: Tensor = torch.ops.mkldnn._linear_pointwise.binary(x, residual, weight, bias, "add")
    return result


@op(ops.attention.fact, cost=ops.attention.cost, reach=ops.attention.reach, host=("segments",))
def attention_by_head(q: Tensor, k: Tensor, v: Tensor, segments: Tensor, scale: float) -> Tensor:
    if segments.max() < _SHORT_SEGMENT:
        return ops.attention.run(q, k, v, segments, scale)
    result = torch.empty(q.shape, dtype=q.dtype, device=q.device)
    for run, length in equal_runs(segments):
        for start in range(run.start, run.stop, length):
            _attend(scale, *(x[start : start + length].transpose(0, 1) for x in (q, k, v, result)))
    return result


def _attend(scale: float, q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> None:
    """One segment, [heads, rows, width]: two matrix products a head, and a softmax that never seeks its maximum.

    Softmax ignores what all keys share. With their mean taken off, a row's scores average zero, so its largest
    exponential is at least 1 and the sum cannot underflow. A head whose sum grows too large is redone.
    """
    heads, length, _ = q.shape
    exact = q.dtype == torch.float32
    factor = scale * math.log2(math.e) if exact else scale
    keys = torch.add(k.mean(1, keepdim=True) * -factor, k, alpha=factor).contiguous()
    queries, values, sums = q.contiguous(), v.contiguous(), q.new_empty((heads, length))
    offsets = q.new_full((length,), -_OFFSET)
    step = math.ceil(length / math.ceil(length**2 / _SCORES))
    for head in range(heads):
        for rows in (slice(start, start + step) for start in range(0, length, step)):
            if exact:
                weights = _product(queries[head, rows], keys[head]).exp2_()
            else:  # Far below zero a sigmoid is the exponential, and oneDNN applies it before the scores are rounded.
                weights = _product(queries[head, rows], keys[head], offsets, "sigmoid")
            torch.sum(weights, -1, out=sums[head, rows])
            out[head, rows] = _product(weights, values[head].T)
    out /= sums[..., None]
    for head, largest in enumerate(sums.amax(1).tolist()):
        if not largest < (2.0**100 if exact else 2.0**-9):
            one = (None, slice(head, head + 1))
            out[one] = F.scaled_dot_product_attention(q[one], k[one], v[one], scale=scale)


def choose_kernels(module: Module, by_head: bool) -> Rewritten:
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
        if node.op.name in _EPILOGUES and is_fusable(0):
            return fused_linear(*args[0].args[:3], node.op.name)
        if node.op is ops.add:
            for product, other in ((1, args[0]), (0, args[1])):
                if is_fusable(product) and isinstance(other, Node) and other.fact == args[product].fact:
                    return linear_add(*args[product].args[:3], other)
        if node.op is ops.attention and by_head:
            return attention_by_head(*args)
        return None

    return replay(module, rule)


def has_onednn() -> bool:
    x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return bool(x86 and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled)


class Cpu(Target):
    @staticmethod
    def computes(device: torch.device, dtype: torch.dtype) -> bool:
        return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported())

    @property
    def capacity(self) -> int:
        return 16 << 20

    def phases(self) -> dict[str, Phase]:
        phases: dict[str, Phase] = {"merge": merge_projections, **super().phases()}
        if has_onednn() and self.computes(self.device, self.dtype):
            # torch's own bfloat16 attention uses AMX where there is any.
            by_head = not (self.dtype == torch.bfloat16 and torch.cpu._is_amx_tile_supported())
            phases["kernels"] = partial(choose_kernels, by_head=by_head)
        return phases
