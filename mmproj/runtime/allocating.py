"""Memory for large tensors on the host."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

REUSED_BYTES = 31 << 20
"""glibc can reuse blocks up to about this size. It asks the system for each larger one anew."""
_ALIGNMENT = 64


def fresh_empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """For memory that must come from the system. numpy asks Linux for huge pages, which fill three times as fast."""
    memory = np.empty((size := math.prod(shape) * dtype.itemsize) + _ALIGNMENT, np.uint8)
    return torch.from_numpy(memory[-memory.ctypes.data % _ALIGNMENT :][:size]).view(dtype).view(shape)
