"""A module: named outputs, and everything that they need."""

from __future__ import annotations

import enum
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from mmproj.errors import GraphError
from mmproj.hir import ops
from mmproj.hir.drawing import svg
from mmproj.hir.facts import Dim, static
from mmproj.hir.node import Node, Op, Pairs, Stage, evaluate, schedule
from mmproj.hir.printing import listing

Size = tuple[int, ...]
SizesLike = Sequence[Any] | np.ndarray | torch.Tensor


Spelling = Mapping[str, str]
"""Another way to name the weights: parts of a name, each with what stands in its place. "^" is a name's start."""


class Role(enum.StrEnum):
    """What a further output is to a front end. One without a role is the caller's own affair."""

    LEVEL = "level"
    """Rows beside the main ones, which the LM adds after one of its first layers."""
    FEATURES = "features"
    """The tower's rows, from before the projector."""
    PEAK = "peak"
    """A number for each piece, in whose place the largest of a whole item's is used."""
    GRID = "grid"
    """For each piece, the rows and columns in which the main output's tokens lie."""
    FEATURE_GRID = "feature grid"
    """The same for the features."""


@dataclass(frozen=True, repr=False)
class Module:
    """A self-contained computation. Its first output is the main one. `print` lists its nodes."""

    outputs: Mapping[str, Node]
    spellings: tuple[Spelling, ...] = ()
    roles: Mapping[str, Role] = field(default_factory=dict)
    """By the outputs' names."""

    @cached_property
    def nodes(self) -> list[Node]:
        """All that the outputs need, each after its inputs."""
        return schedule(self.outputs.values())

    @cached_property
    def uses(self) -> Counter[Node]:
        """How many nodes and outputs read each node."""
        return Counter([*(used for node in self.nodes for used in node.inputs), *self.outputs.values()])

    @property
    def main(self) -> str:
        """The name of the main output."""
        return next(iter(self.outputs))

    @property
    def output(self) -> Node:
        """The main output."""
        return self.outputs[self.main]

    @cached_property
    def media(self) -> Node:
        """The input of packed pixels, samples or rows."""
        return self.find(ops.media)[0]

    @cached_property
    def sizes(self) -> Node | None:
        """None once the sizes are pinned."""
        return next(iter(self.find(ops.sizes)), None)

    @cached_property
    def weights(self) -> dict[str, tuple[int, ...]]:
        """Each weight's name and shape."""
        return {node.key: node.operand("shape") for node in self.find(ops.weight)}

    @cached_property
    def constants(self) -> dict[str, torch.Tensor]:
        """The arrays that it holds, by name."""
        return {held.key: held.tensor for held in (node.operand("held") for node in self.find(ops.constant))}

    def find(self, op: Op) -> list[Node]:
        """The nodes of one op, in order."""
        return [node for node in self.nodes if node.op is op]

    def select(self, names: Iterable[str]) -> Module:
        """The part of the module that these outputs need."""
        names = list(names)
        if not names or set(names) - set(self.outputs):
            raise GraphError(f"cannot select the outputs {names}; the graph has {list(self.outputs)}")
        roles = {name: role for name, role in self.roles.items() if name in names}
        return replace(self, outputs={name: self.outputs[name] for name in names}, roles=roles)

    def named(self, *roles: Role) -> list[str]:
        """The names of the outputs that have one of these roles."""
        return [name for name in self.outputs if self.roles.get(name) in roles]

    def names_for(self, weight: str) -> list[str]:
        """The names that a checkpoint may have for a weight, the published one first."""
        return list(dict.fromkeys([weight, *(_respelt(weight, spelling) for spelling in self.spellings)]))

    def read_sizes(self, sizes: SizesLike | None) -> tuple[Size, ...]:
        """A caller's sizes as rows. Clips may be given by their lengths alone: they then have no context."""
        if self.sizes is None:
            if sizes is not None:
                raise GraphError("this graph's sizes are pinned, so it takes none")
            return ()
        if isinstance(sizes, torch.Tensor) and sizes.device.type != "cpu":
            raise GraphError("sizes must stay on the host, so that no run waits for the device")
        table, columns = np.asarray(sizes), self.sizes.width
        if table.ndim == 1 and len(self.media.shape) == 1:
            table = np.pad(table[:, None], ((0, 0), (0, columns - 1)))
        if table.dtype.kind not in "iu" or table.shape[1:] != (columns,) or not len(table) or table.min() < 0:
            raise GraphError(f"sizes must be one or more rows of {columns} whole numbers, not {sizes!r}")
        return tuple(map(tuple, table.tolist()))

    def layout(self, nodes: Iterable[Node], sizes: Sequence[Size]) -> list[torch.Tensor]:
        """The values of layout nodes for items of these sizes, once every guard has passed."""
        guards = [guard for output in self.outputs.values() for guard in output.guards]
        table = torch.tensor(sizes, dtype=torch.int64, device="cpu")
        return evaluate([*guards, *nodes], lambda node: table)[len(guards) :]

    def extents(self, dims: Sequence[int | Dim], sizes: Sequence[Size]) -> list[int]:
        """The real lengths of axes, for items of these sizes."""
        symbols = list({dim.lengths for dim in dims if isinstance(dim, Dim) and dim.lengths is not None})
        sums = [int(lengths.sum()) for lengths in self.layout(symbols, sizes)]
        totals: dict[Node | None, int] = dict(zip(symbols, sums, strict=True))
        return [dim.factor * totals.get(dim.lengths, len(sizes)) if isinstance(dim, Dim) else dim for dim in dims]

    def tokens(self, sizes: SizesLike | None = None) -> int:
        """The rows of the main output."""
        return self.extents(self.output.shape[:1], self.read_sizes(sizes))[0]

    def flops(self, sizes: SizesLike | None = None, nodes: Iterable[Node] | None = None) -> int:
        """The floating-point operations of one run's matrix products, in all nodes or in some."""
        sizes, count = self.read_sizes(sizes), 0
        for node in self.nodes if nodes is None else nodes:
            if node.stage is Stage.RUN and (cost := node.op.cost(*node.args)):
                if isinstance(cost, Pairs):
                    per_column = cost.flops * int(torch.dot(*self.layout([cost.queries, cost.keys], sizes)))
                else:
                    per_column = cost * self.extents(node.shape[:1], sizes)[0]
                count += per_column * math.prod(map(static, node.shape[1:]))
        return count

    def __reduce__(self) -> tuple[Any, ...]:
        return Module, (dict(self.outputs), self.spellings, dict(self.roles))

    def __repr__(self) -> str:
        return f"<Module of {len(self.nodes)} nodes: {dict(self.outputs)}>"

    def _repr_svg_(self) -> str:
        return svg(self.nodes)

    def __str__(self) -> str:
        return listing(self.nodes, self.outputs)


def _respelt(name: str, spelling: Spelling) -> str:
    name = f"^{name}"
    for part, other in spelling.items():
        name = name.replace(part, other, 1)
    return name.removeprefix("^")


class ProjectionGraph(NamedTuple):
    """A front end's computation for one modality. It needs no config, and holds no weights.

    Attributes:
        hir: The module, with every output.
        output: The node of the embeddings.
        input_keys: The names of the media, the sizes, each weight and each constant.
    """

    hir: Module
    output: Node
    """The node after the projection into the LM's space."""
    input_keys: tuple[str, ...]
    """The media; the sizes, unless they are pinned; then every weight and every constant."""

    def _repr_svg_(self) -> str:
        return self.hir._repr_svg_()

    def __repr__(self) -> str:
        return f"<ProjectionGraph from {self.hir.media.fact} to {self.output.fact}, {len(self.input_keys)} input keys>"

    @staticmethod
    def of(hir: Module) -> ProjectionGraph:
        """The graph whose output is this module's main one."""
        sizes = ["sizes"] if hir.sizes is not None else []
        return ProjectionGraph(hir, hir.output, (hir.media.key, *sizes, *hir.weights, *hir.constants))
