"""What a family's function is given to build its graph with."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from mmproj.hir import Module, Node, Role, Spelling, ops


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
    """Declares a graph's inputs, its further outputs, and the settings that it depends on.

    Example:
        g = Builder()
        x = Patches(g, 16).pixels(config.image)
        graph = ProjectionGraph.of(g.module(layers.linear(x, g.weights("embed"), 576)))
    """

    sizes: Node

    def __init__(self) -> None:
        self.outputs: dict[str, Node] = {}
        self.roles: dict[str, Role] = {}
        self.settings: dict[str, Any] = {}

    def depends_on(self, **settings: Any) -> None:
        """Declare resolved settings that change the result, and that the weights' shapes do not tell.

        They are part of the model's identity: with another name or value, what is stored belongs to another model.
        """
        self.settings |= settings

    def weights(self, prefix: str) -> Weights:
        """The place of the tensors whose names start with this."""
        return Weights(prefix)

    def constant(self, label: str, array: NDArray[Any]) -> Node:
        """An array that the graph holds, as float32 or int64."""
        kind = np.float32 if array.dtype.kind == "f" else np.int64
        return ops.constant(ops.Constant.of(label, torch.from_numpy(array.astype(kind))))

    def declare_sizes(self, columns: int) -> list[Node]:
        """Declare the sizes, and return their columns."""
        self.sizes = ops.sizes(columns)
        return [ops.narrow(self.sizes, 1, column, 1).reshape(-1) for column in range(columns)]

    def guard(self, holds: Node, requirement: str) -> Node:
        """A check on each item's sizes, for `node.after`. The requirement is what its error says."""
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

    def rows(self, width: int, numbers: int) -> tuple[Node, list[Node]]:
        """For a join: the tokens of each item's pieces, and the `numbers` of its arrangement."""
        lengths, *arrangement = self.declare_sizes(1 + numbers)
        return ops.media("rows", lengths, torch.float32, (width,)), arrangement

    def output(self, name: str, value: Node, role: Role | None = None) -> Node:
        """Declare a further output, and return it."""
        self.outputs[name] = value
        if role is not None:
            self.roles[name] = role
        return value

    def features(self, value: Node, grid: Node | None = None) -> Node:
        """Declare the tower's own rows, with the grid in which each piece's lie, and return them."""
        self.output("features", value, Role.FEATURES)
        if grid is not None:
            self.output("feature_grid", grid, Role.FEATURE_GRID)
        return value

    def tokens(self, value: Node, grid: Node) -> Node:
        """Declare the grid in which each piece's rows of the main output lie, and return that output."""
        self.output("grid", grid, Role.GRID)
        return value

    def module(self, embeddings: Node, spellings: tuple[Spelling, ...] = ()) -> Module:
        """The finished module, with this as its main output."""
        return Module({"embeddings": embeddings, **self.outputs}, spellings, dict(self.roles))
