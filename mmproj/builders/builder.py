"""What a family's function is given to build its graph with."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from mmproj.hir import Module, Node, ops


@dataclass(frozen=True)
class Weights:
    """A place in the checkpoint's names. Index it to go deeper; call it with a shape to get that tensor."""

    path: str

    def __getitem__(self, name: str | int) -> Weights:
        return Weights(f"{self.path}.{name}")

    def __call__(self, *shape: int) -> Node:
        return ops.weight(self.path, shape)


class Excerpts(NamedTuple):
    """Packed samples, with how many of them, at each item's start and end, are only context."""

    samples: Node
    lead: Node
    trail: Node

    @property
    def body(self) -> Node:
        return self.samples.lengths - self.lead - self.trail


class Builder:
    """Declares a graph's inputs, and collects its further outputs."""

    sizes: Node

    def __init__(self) -> None:
        self.outputs: dict[str, Node] = {}

    def weights(self, prefix: str) -> Weights:
        return Weights(prefix)

    def constant(self, label: str, array: NDArray[Any]) -> Node:
        kind = np.float32 if array.dtype.kind == "f" else np.int64
        return ops.constant(ops.Constant.of(label, torch.from_numpy(array.astype(kind))))

    def declare_sizes(self, columns: int) -> list[Node]:
        """Declare the sizes, and return their columns."""
        self.sizes = ops.sizes(columns)
        return [ops.narrow(self.sizes, 1, column, 1).reshape(-1) for column in range(columns)]

    def guard(self, holds: Node, requirement: str) -> Node:
        return ops.guard(holds, self.sizes, requirement)

    def samples(self) -> Node:
        """Clips, each described by its length."""
        return self._samples(*self.declare_sizes(1))

    def excerpts(self, step: int) -> Excerpts:
        """Clips, or parts of one with their context, which starts a whole number of `step` samples earlier."""
        lengths, lead, trail = self.declare_sizes(3)
        aligned = self.guard(ops.eq(lead % step, 0), f"the leading context must be a multiple of {step} samples")
        has_body = self.guard(lead + trail + 1 <= lengths, "an item must hold more than its context")
        return Excerpts(self._samples(lengths).after(aligned, has_body), lead, trail)

    def _samples(self, lengths: Node) -> Node:
        return ops.media("samples", lengths, torch.float32, ()).after(self.guard(lengths >= 1, "it has no samples"))

    def output(self, name: str, value: Node) -> Node:
        self.outputs[name] = value
        return value

    def module(self, embeddings: Node, spellings: tuple[tuple[str, str], ...] = ()) -> Module:
        return Module({"embeddings": embeddings, **self.outputs}, spellings)
