"""Where values come from: the caller, the checkpoint, and the module itself. Also the guard on sizes."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field

import torch
from torch import Tensor

from mmproj.errors import GraphError, MediaError
from mmproj.hir.facts import Dim, Fact, expect, total
from mmproj.hir.node import Node, Source, op


@op(lambda columns: Fact(torch.int64, (Dim(), columns)), source=Source.SIZES)
def sizes(columns: int) -> Tensor:
    """One row per item, on the host."""
    raise GraphError("the sizes come from the caller")


@op(lambda name, lengths, dtype, row: Fact(dtype, (total(lengths), *row)), source=Source.MEDIA)
def media(name: str, lengths: Tensor, dtype: torch.dtype, row: tuple[int, ...]) -> Tensor:
    """The items' pixels or samples, end to end."""
    raise GraphError(f"{name} comes from the caller")


@op(lambda name, sizes: Fact(torch.float32, sizes.shape[:1]), source=Source.MEDIA)
def per_item(name: str, sizes: Tensor) -> Tensor:
    """One number for each item, which the caller found in an earlier pass over the media."""
    raise GraphError(f"{name} comes from the caller")


@op(lambda name, shape, dtype: Fact(dtype, shape), source=Source.MEDIA)
def given(name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """A tensor that may differ in every run: a stream's state, or a weight that trains."""
    raise GraphError(f"{name} comes from the caller")


@op(lambda name, shape, dtype: Fact(dtype, shape), source=Source.WEIGHTS)
def weight(name: str, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Tensor:
    """A tensor of the checkpoint. Binding checks its shape, and reads it in `dtype`."""
    raise GraphError(f"{name} comes from the checkpoint")


@dataclass(frozen=True)
class Constant:
    """A tensor that a module holds. Its key is a label and a digest, so equal keys mean equal values."""

    key: str
    tensor: Tensor = field(compare=False)

    @staticmethod
    def of(label: str, tensor: Tensor) -> Constant:
        """The constant for a tensor on the CPU. The label shows in listings."""
        digest = hashlib.sha256(f"{tensor.dtype}{list(tensor.shape)}".encode() + tensor.numpy().tobytes())
        return Constant(f"{label}@{digest.hexdigest()[:16]}", tensor)

    def __repr__(self) -> str:
        return self.key


@op(lambda held: Fact(held.tensor.dtype, tuple(held.tensor.shape)))
def constant(held: Constant) -> Tensor:
    """A tensor that the graph itself holds, and is saved with."""
    return held.tensor


@op(lambda count: Fact(torch.int64, (count,)))
def arange(count: int) -> Tensor:
    """The whole numbers from 0 to count - 1."""
    return torch.arange(count, device="cpu")


@op(lambda shape, dtype: Fact(dtype, shape))
def zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Zeros of a fixed shape."""
    return torch.zeros(shape, dtype=dtype, device="cpu")


def _guard_fact(holds: Node, sizes: Node, requirement: str) -> Fact:
    expect(holds.dtype == torch.bool and holds.shape[:1] == sizes.shape[:1], "a guard takes truth values by item")
    expect(holds.sources in Source.SIZES, "a guard reads sizes alone, since it runs on the host")
    return Fact(torch.bool, ())


@op(_guard_fact)
def guard(holds: Tensor, sizes: Tensor, requirement: str) -> Tensor:
    """Refuse the first item for which `holds` is false. Nodes name a guard as a control input."""
    if not (passed := holds.all()):
        first = holds.logical_not().nonzero()[0, 0]
        raise MediaError(f"an item of size {sizes[first].tolist()} does not fit this model: {requirement}")
    return passed
