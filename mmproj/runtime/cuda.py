"""The CUDA target: uploads through pinned memory, and one attention kernel for a whole packed batch."""

from collections.abc import Hashable
from functools import cached_property, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from mmproj.hir import Module, Node, Phase, Rewritten, ops, replay
from mmproj.hir.node import Args, op
from mmproj.hir.passes import merge_projections
from mmproj.runtime.replay import Recorder
from mmproj.runtime.target import Target


@op(
    lambda q, k, v, segments, ends, scale: ops.attention.fact(q, k, v, segments, scale),
    cost=lambda q, k, v, segments, ends, scale: ops.attention.cost(q, k, v, segments, scale),
    reach=ops.attention.reach,
    host=("segments",),
)
def packed_attention(q: Tensor, k: Tensor, v: Tensor, segments: Tensor, ends: Tensor, scale: float) -> Tensor:
    """FlashAttention over segments of any lengths. The longest is read from the host's copy of them."""
    return _flash(q, k, v, ends, max(segments.tolist()), scale)


@op(lambda q, k, v, ends, scale: q.fact, reach=ops.attention.reach, kernel=True)
def replayable_attention(q: Tensor, k: Tensor, v: Tensor, ends: Tensor, scale: float) -> Tensor:
    """The same with nothing from the host, which a CUDA graph would freeze: all the rows bound the longest."""
    return _flash(q, k, v, ends, len(q), scale)


def _flash(q: Tensor, k: Tensor, v: Tensor, ends: Tensor, longest: int, scale: float) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn  # slow to import, and needed on CUDA alone

    bounds = F.pad(ends, (1, 0))
    result = varlen_attn(q, k, v, bounds, bounds, longest, longest, scale=scale)
    assert isinstance(result, Tensor)
    return result


def choose_kernels(module: Module, replayable: bool) -> Rewritten:
    def rule(node: Node, args: Args) -> Node | None:
        # FlashAttention takes 16-bit heads whose width is a multiple of 8, up to 256.
        if node.op is not ops.attention or node.dtype.itemsize != 2 or node.width % 8 or node.width > 256:
            return None
        q, k, v, segments, scale = args
        ends = (ops.starts(segments) + segments).to(torch.int32)
        return (
            replayable_attention(q, k, v, ends, scale)
            if replayable
            else packed_attention(q, k, v, segments, ends, scale)
        )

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
            phases["kernels"] = partial(choose_kernels, replayable=self.compile)
        return phases

    @property
    def resizes(self) -> bool:
        """A few pixels then differ by a level from the CPU's, which only float32 would notice."""
        return self.compile and self.dtype != torch.float32

    def recorder(self) -> Recorder | None:
        return Recorder(self.device) if self.compile else None

    def upload(self, tensor: Tensor) -> Tensor:
        if not tensor.is_cpu:
            return tensor.to(self.device)
        staged = tensor.contiguous().pin_memory()  # from pageable memory a copy would wait for all queued work
        if not self.compile:
            return staged.to(self.device, non_blocking=True)
        with torch.cuda.stream(self._copies):  # so that it overlaps the batch before
            uploaded = staged.to(self.device, non_blocking=True)
        (work := torch.cuda.current_stream(self.device)).wait_stream(self._copies)
        uploaded.record_stream(work)
        return uploaded

    @cached_property
    def _copies(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)

    def queue(self) -> Hashable:
        return torch.cuda.current_stream(self.device)
