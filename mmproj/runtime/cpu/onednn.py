"""torch's private oneDNN ops. They are called here and nowhere else."""

import math

import torch
from torch import Tensor

from mmproj.runtime.cpu.shapes import on_rounded_rows

EPILOGUES = {
    None: ("none", ""),
    "clamp": ("hardtanh", ""),
    "gelu": ("gelu", "none"),
    "gelu_tanh": ("gelu", "tanh"),
    "sigmoid": ("sigmoid", ""),
    "silu": ("swish", ""),
}


def available() -> bool:
    x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return bool(x86 and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled)


def _uses_avx512() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


def _has(instructions: str) -> bool:
    return bool(torch.cpu.get_capabilities().get(instructions))


def has_bfloat16() -> bool:
    return _uses_avx512() and _has("avx512_bf16")


def has_amx() -> bool:
    return _has("amx_tile")


def even_blocks(rows: int, most: float) -> list[slice]:
    """Blocks of about equal size. oneDNN shares rows among threads 64 at a time, so large ones hold multiples."""
    unit = 64 if most >= 64 else 1
    step = unit * math.ceil(rows / math.ceil(rows / most) / unit)
    return [slice(start, start + step) for start in range(0, rows, step)]


def packed(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous())


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None, then: str | None = None, *numbers: float) -> Tensor:
    """`then` is applied to the sums before they are rounded. The weight need not be packed."""
    name, algorithm = EPILOGUES[then]

    def run(x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, name, numbers, algorithm)

    return on_rounded_rows(run, (weight.shape, then, numbers), 2 * weight.shape[0], x)


def product_with(x: Tensor, weight: Tensor, bias: Tensor | None, how: str, other: Tensor) -> Tensor:
    """`how` is "add" or "mul"."""

    def run(x: Tensor, other: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise.binary(x, other, weight, bias, how)

    return on_rounded_rows(run, (weight.shape, how), 2 * weight.shape[0], x, other)


def strided_conv(x: Tensor, kernel: Tensor, bias: Tensor | None, pad_steps: int, then: str | None) -> Tensor:
    """Channels last, going in and coming out."""
    (name, algorithm), kernel = EPILOGUES[then], kernel.permute(0, 3, 1, 2)

    def run(x: Tensor) -> Tensor:
        result = torch.ops.mkldnn._convolution_pointwise(
            x.contiguous().permute(0, 3, 1, 2), kernel, bias, [pad_steps, 1], [2, 2], [1, 1], 1, name, [], algorithm
        )
        return result.permute(0, 2, 3, 1)

    return on_rounded_rows(run, (kernel.shape, then), 4 * kernel.shape[0], x)
