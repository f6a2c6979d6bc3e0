"""The CUDA target: uploads through pinned memory, and one attention kernel for a whole packed batch."""

from collections.abc import Hashable

import torch
import torch.nn.functional as F
from torch import Tensor

from mmproj.hir import Module, Node, Phase, Rewritten, ops, replay
from mmproj.hir.node import Args, op
from mmproj.hir.passes import merge_projections
from mmproj.runtime.target import Target


@op(
    lambda q, k, v, segments, ends, scale: ops.attention.fact(q, k, v, segments, scale),
    cost=lambda q, k, v, segments, ends, scale: ops.attention.cost(q, k, v, segments, scale),
    reach=ops.attention.reach,
    host=("segments",),
)
def packed_attention(q: Tensor, k: Tensor, v: Tensor, segments: Tensor, ends: Tensor, scale: float) -> Tensor:
    """FlashAttention over segments of any lengths. The longest is read from the host's copy of them."""
    from torch.nn.attention.varlen import varlen_attn  # slow to import, and needed on CUDA alone

    bounds, longest = F.pad(ends, (1, 0)), max(segments.tolist())
    result = varlen_attn(q, k, v, bounds, bounds, longest, longest, scale=scale)
    assert isinstance(result, Tensor)
    return result


def choose_kernels(module: Module) -> Rewritten:
    def rule(node: Node, args: Args) -> Node | None:
        # FlashAttention takes 16-bit heads whose width is a multiple of 8, up to 256.
        if node.op is not ops.attention or node.dtype.itemsize != 2 or node.width % 8 or node.width > 256:
            return None
        q, k, v, segments, scale = args
        return packed_attention(q, k, v, segments, (ops.starts(segments) + segments).to(torch.int32), scale)

    return replay(module, rule)


def _is_ampere_or_later(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device)[0] >= 8


class Cuda(Target):
    @staticmethod
    def computes(device: torch.device, dtype: torch.dtype) -> bool:
        return _is_ampere_or_later(device) if dtype == torch.bfloat16 else dtype.is_floating_point

    @property
    def capacity(self) -> int:
        return 256 << 20

    def phases(self) -> dict[str, Phase]:
        phases: dict[str, Phase] = {"merge": merge_projections, **super().phases()}
        if _is_ampere_or_later(self.device):
            phases["kernels"] = choose_kernels
        return phases

    def upload(self, tensor: Tensor) -> Tensor:
        # From pageable memory a copy would wait for all the work that is queued.
        staged = tensor.contiguous().pin_memory() if tensor.is_cpu else tensor
        return staged.to(self.device, non_blocking=True)

    def queue(self) -> Hashable:
        return torch.cuda.current_stream(self.device)
