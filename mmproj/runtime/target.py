"""A target: how graphs are rewritten for a device, and how tensors get there."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from mmproj.hir import Module, Phase, Rewritten, run_phases
from mmproj.hir.passes.precision import set_precision
from mmproj.runtime.lowering import Operand, lower
from mmproj.runtime.proofs import dtype_name

Run = Callable[..., tuple[Tensor, ...]]
"""From the values of a lowered graph's operands to its outputs, which may end in rows of padding."""
Resizer = Callable[[Tensor, tuple[int, int], str], Tensor]
"""From uint8 [height, width, channels], a new size and a filter's name, to the resized pixels on the device."""


@dataclass(frozen=True)
class Target:
    """The plain lowering, which runs on any torch device."""

    device: torch.device
    dtype: torch.dtype
    compile: bool = False
    int8: bool = False
    """The layers' matrix products are 8-bit, and all else is in `dtype`."""

    @staticmethod
    def computes(device: torch.device, dtype: torch.dtype) -> bool:
        """Whether the device has arithmetic of its own for this dtype."""
        return dtype == torch.float32 or (device.type in ("mps", "xpu") and dtype == torch.float16)

    @property
    def precision(self) -> str:
        return dtype_name(self.dtype)

    @property
    def capacity(self) -> int:
        """The bytes that a batch's largest value may take. A single item is never split."""
        return 64 << 20

    @property
    def resizer(self) -> Resizer | None:
        """None if pictures are resized on the host."""
        return None

    def selected(self) -> AbstractContextManager[Any]:
        """While this is open, kernels that name no device go to this one."""
        return nullcontext()

    def phases(self) -> dict[str, Phase]:
        return {"precision": partial(set_precision, dtype=self.dtype)}

    def transform(self, hir: Module, stop_after: str | None = None) -> Rewritten:
        with self.selected():  # kernels have their trials as they are chosen
            return run_phases(hir, self.phases(), stop_after)

    def rehearse(self, hir: Module) -> None:
        """Give every kernel that this graph would use its trial. That needs no weights."""
        with self.selected():
            self.arranged(self.lower(self.transform(hir).hir)[0])

    def lower(self, hir: Module) -> tuple[fx.GraphModule, list[Operand]]:
        return lower(hir, gathers=self.compile, opaque=self.compile)

    def arranged(self, lowered: fx.GraphModule) -> fx.GraphModule:
        """The graph as it runs here. Only the values that it still holds count against a batch's capacity."""
        return lowered

    def runner(self, hir: Module, arranged: fx.GraphModule, operands: list[Operand]) -> Run:
        return torch.compile(arranged) if self.compile else arranged.forward

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device)

    def queue(self) -> Hashable:
        """Names the queue that this thread's work goes to. An upload is ordered only within its own queue."""
        return None
