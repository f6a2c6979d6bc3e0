"""A kernel is used only once it has agreed with the plain op, on a small input, on the device that will run it."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from mmproj.hir import Node, Op
from mmproj.hir.node import Args
from mmproj.hir.rewriting import Rule


class Noise(Protocol):
    """Makes random values on the device under trial."""

    def __call__(self, *shape: int, dtype: torch.dtype = ...) -> Tensor: ...


Trial = Callable[[Node, Noise], tuple[Tensor, Tensor]]
"""For a node of a kernel's op: the kernel's result on a small input of that kind, and then the plain ops'."""

_flaws: dict[tuple[torch.device, str], str | None] = {}
"""For each kernel that has been tried, why it failed. None if it passed."""


def tolerance_of(dtype: torch.dtype) -> float:
    """The relative error that rounding alone can explain, in one op."""
    return max(1e-4, 4 * torch.finfo(dtype).eps)


def proven(
    name: str,
    device: torch.device,
    dtype: torch.dtype,
    trial: Callable[[Noise], tuple[Tensor, Tensor]],
    tolerance: float | None = None,
) -> bool:
    """Whether the kernel passes its trial. That runs once for each name and device."""
    if (device, name) not in _flaws:
        _flaws[device, name] = _flaw(trial, device, dtype, tolerance_of(dtype) if tolerance is None else tolerance)
    return _flaws[device, name] is None


def _flaw(
    trial: Callable[[Noise], tuple[Tensor, Tensor]], device: torch.device, dtype: torch.dtype, tolerance: float
) -> str | None:
    generator = torch.Generator("cpu").manual_seed(0)

    def noise(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device, dtype)

    try:
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            result, expected = (each.cpu().double() for each in trial(noise))
    except torch.OutOfMemoryError:
        raise  # that says nothing about the kernel
    except Exception as error:  # a private op that was renamed, a compiler that is missing, a card that is too old
        return f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[-1][:200]}"
    if result.shape != expected.shape:
        return f"it gives {list(result.shape)} for {list(expected.shape)}"
    distance = float((result - expected).norm() / expected.norm().clamp(min=1e-30))
    return None if distance <= tolerance else f"it is off by {distance:.1e}"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def passes(kernel: Node, trial: Trial, device: torch.device, tolerance: float | None = None) -> bool:
    """Whether this node's kind of its kernel is proven."""
    # Its dtypes, its named variant, and the shape of a head or a kernel's window, can each lead to other machine code.
    details = [dtype_name(kernel.dtype), *(arg for arg in kernel.args if isinstance(arg, str)), *kernel.shape[2:]]
    dtypes = [each.dtype for each in kernel.inputs if each.dtype != torch.int64]
    if set(dtypes) - {kernel.dtype}:
        details.append(f"from {' '.join(map(dtype_name, dtypes))}")
    name = f"{kernel.op.name}({', '.join(map(str, details))})"
    return proven(name, device, kernel.dtype, partial(trial, kernel), tolerance)


def proving(rule: Rule, trials: Mapping[Op, Trial], device: torch.device) -> Rule:
    """The rule, but it keeps the plain op wherever the kernel that it chooses fails its trial."""

    def checked(node: Node, args: Args) -> Node | None:
        new = rule(node, args)
        return new if new is None or new.op not in trials or passes(new, trials[new.op], device) else None

    return checked


def flaws(device: torch.device) -> dict[str, str]:
    """The kernels that have given way to the plain op on this device, each with the reason."""
    return {name: flaw for (place, name), flaw in list(_flaws.items()) if place == device and flaw}
