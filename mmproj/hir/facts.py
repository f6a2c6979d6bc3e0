"""What is known about a value before anything runs."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch

from mmproj.errors import GraphError

if TYPE_CHECKING:
    from mmproj.hir.node import Node


@dataclass(frozen=True)
class Dim:
    """A packed axis: `factor` times the sum of `lengths`, a layout node that holds one count per item.

    Without `lengths` the axis has `factor` rows per item.
    """

    lengths: Node | None = None
    factor: int = 1

    def __mul__(self, factor: int) -> Dim:
        return Dim(self.lengths, self.factor * factor)

    def __repr__(self) -> str:
        symbol = "items" if self.lengths is None else "total"
        return symbol if self.factor == 1 else f"{self.factor}*{symbol}"


Shape = tuple[int | Dim, ...]


def total(lengths: Node) -> int | Dim:
    """The extent of an axis that packs items of these lengths."""
    if lengths.fact.value is not None:
        return int(lengths.fact.value.sum())
    # `n * 4` keeps the symbol of `n`, so that a later reshape can join four rows.
    if lengths.op.name == "mul" and isinstance(lengths.args[1], int):
        return total(lengths.args[0]) * lengths.args[1]
    return Dim(lengths)


@dataclass(frozen=True)
class Fact:
    """A value's dtype and shape, and the value itself where constants alone decide it."""

    dtype: torch.dtype
    shape: Shape
    value: torch.Tensor | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        expect(all(isinstance(n, int) for n in self.shape[1:]), "only the leading axis may be symbolic")

    def __repr__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"


def expect(condition: object, rule: str) -> None:
    """State one part of an op's rule."""
    if not condition:
        raise GraphError(rule)


def static(extent: int | Dim) -> int:
    """An extent that must not depend on the items."""
    if isinstance(extent, Dim):
        raise GraphError("this axis must not be symbolic")
    return extent
