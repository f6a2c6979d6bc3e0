"""A target: how graphs are rewritten for a device, and how tensors get there."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial

import torch
from torch import fx

from mmproj.hir import Phase
from mmproj.hir.passes import set_precision
from mmproj.runtime.replay import Recorder


@dataclass(frozen=True)
class Target:
    """The plain lowering, which runs on any torch device."""

    device: torch.device
    dtype: torch.dtype
    compile: bool = False
    int8: bool = False
    """Large matrix products are 8-bit, and all else is in `dtype`, but for what the graph marks as delicate."""

    @staticmethod
    def computes(device: torch.device, dtype: torch.dtype) -> bool:
        """Whether the device has arithmetic of its own for this dtype."""
        return dtype == torch.float32 or (device.type in ("mps", "xpu") and dtype == torch.float16)

    @property
    def precision(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def capacity(self) -> int:
        """The bytes that a batch's largest value may take. A single item is never split."""
        return 64 << 20

    @property
    def resizes(self) -> bool:
        """Whether pictures are resized on the device."""
        return False

    def recorder(self) -> Recorder | None:
        """What captures a compiled run for replay, on a device that can."""
        return None

    def phases(self) -> dict[str, Phase]:
        return {"precision": partial(set_precision, dtype=self.dtype, spare_delicate=self.int8)}

    def arranged(self, lowered: fx.GraphModule) -> fx.GraphModule:
        """The graph as it runs here. Only the values that it still holds count against a batch's capacity."""
        return lowered

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device)

    def queue(self) -> Hashable:
        """Names the queue that this thread's work goes to. An upload is ordered only within its own queue."""
        return None
