"""The CUDA target: uploads through pinned memory, Triton kernels between cuBLAS's products, and CUDA graphs."""

from collections.abc import Hashable
from contextlib import AbstractContextManager
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, fx

from mmproj.hir import Module, Phase
from mmproj.hir.passes.products import align_hidden_widths, merge_projections
from mmproj.runtime.buckets import Buckets
from mmproj.runtime.cuda import resize
from mmproj.runtime.cuda.fusion import fused
from mmproj.runtime.cuda.kernels import choose_kernels
from mmproj.runtime.cuda.replay import Recorder, Replayer
from mmproj.runtime.lowering import Operand, lower
from mmproj.runtime.proofs import proven
from mmproj.runtime.target import Resizer, Run, Target


def _is_ampere_or_later(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device)[0] >= 8


class Cuda(Target):
    @staticmethod
    def computes(device: torch.device, dtype: torch.dtype) -> bool:
        return _is_ampere_or_later(device) if dtype == torch.bfloat16 else dtype.is_floating_point

    @property
    def capacity(self) -> int:
        return 256 << 20

    def selected(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self.device)

    def phases(self) -> dict[str, Phase]:
        first: dict[str, Phase] = {"merge": merge_projections, "align": align_hidden_widths}
        # On an earlier card, such as a T4, Triton's products use no tensor cores. torch's attention does.
        kernels = partial(choose_kernels, device=self.device, packs_attention=_is_ampere_or_later(self.device))
        return {**first, **super().phases(), "kernels": kernels}

    def lower(self, hir: Module) -> tuple[fx.GraphModule, list[Operand]]:
        return lower(hir, gathers=True)

    def arranged(self, lowered: fx.GraphModule) -> fx.GraphModule:
        return fused(lowered, self.device)

    def runner(self, hir: Module, arranged: fx.GraphModule, operands: list[Operand]) -> Run:
        """With `compile`, CUDA graphs. A replay freezes whatever the host decided, so no loop over items may steer."""
        if self.compile and not any(operand.on_host for operand in operands):
            return Replayer(arranged.forward, [operand.node for operand in operands], Buckets(hir), self.recorder())
        return arranged.forward

    def recorder(self) -> Recorder:
        return Recorder(self.device)

    @cached_property
    def resizer(self) -> Resizer | None:
        """Only with `compile`: it uploads the whole picture, which may cost more than the host's resize."""
        if not self.compile:
            return None

        def resized(pixels: Tensor, size: tuple[int, int], filter: str) -> Tensor:
            with self.selected():
                return resize.resized(self.upload, pixels, size, filter)

        with self.selected():
            is_exact = proven("resize", self.device, torch.float32, partial(resize.trial, self.upload), tolerance=0)
        return resized if is_exact else None

    def upload(self, tensor: Tensor) -> Tensor:
        if not tensor.is_cpu:
            return tensor.to(self.device)
        # From pageable memory a copy would wait for all queued work.
        return tensor.contiguous().pin_memory().to(self.device, non_blocking=True)

    def queue(self) -> Hashable:
        return torch.cuda.current_stream(self.device)
