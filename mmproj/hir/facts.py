"""What is known about a value before anything runs."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch

from mmproj.errors import GraphError

Lengths = Any
"""A layout node that holds one count per item. Nodes are built on facts, so this file cannot name their type."""


@dataclass(frozen=True)
class Dim:
    """A packed axis: `factor` times the sum of `lengths`. Without those, it has `factor` rows per item."""

    lengths: Lengths | None = None
    factor: int = 1

    def __mul__(self, factor: int) -> Dim:
        return Dim(self.lengths, self.factor * factor)

    def __repr__(self) -> str:
        symbol = "items" if self.lengths is None else "total"
        return symbol if self.factor == 1 else f"{self.factor}*{symbol}"


Shape = tuple[int | Dim, ...]


def total(lengths: Lengths) -> int | Dim:
    """The extent of an axis that packs items of these lengths."""
    if lengths.fact.value is not None:
        return int(lengths.fact.value.sum())
    # `n * 4` keeps the symbol of `n`, so that a later reshape can join four rows.
    match lengths.op.name, lengths.args:
        case "mul", (counts, int(factor)):
            return total(counts) * factor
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
