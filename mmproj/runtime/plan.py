"""A plan: a graph bound to weights on a device. It never changes, so threads may share it."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from mmproj.errors import GraphError
from mmproj.hir import Module, Node, Size, SizesLike, Stage, ops
from mmproj.hir.facts import Dim, static
from mmproj.hir.ops.gathers import shared_max
from mmproj.runtime.lowering import Operand
from mmproj.runtime.target import Target
from mmproj.runtime.tracing import untraced
from mmproj.runtime.weights import as_tensor

Watcher = Callable[[Node, Callable[[], Tensor]], Tensor]


class Measure(NamedTuple):
    """What one item amounts to."""

    media: int
    tokens: int
    footprint: int
    """The bytes of its largest value."""


def batches[T](items: Iterable[T], footprint: Callable[[T], float], capacity: float) -> Iterator[list[T]]:
    """Consecutive items, as many at a time as fit the capacity, and at least one."""
    batch: list[T] = []
    used = 0.0
    for item in items:
        need = footprint(item)
        if batch and used + need > capacity:
            yield batch
            batch, used = [], 0
        batch.append(item)
        used += need
    if batch:
        yield batch


class Plan:
    """A graph bound to weights on a device. `bind` makes one; call it with the media and the items' sizes.

    The media are the items' pixels or samples end to end, and the sizes are one row for each item, on the host. A
    call that does not fit raises GraphError, or MediaError if the model cannot take an item of that size.
    """

    def __init__(
        self,
        hir: Module,
        target: Target,
        initialize: Callable[[Operand], Tensor],
        trained: Mapping[str, Tensor] | None = None,
    ) -> None:
        self.hir, self.target, self._trained = hir, target, {} if trained is None else trained
        self._per_item = {node.key for node in hir.find(ops.per_item)}
        self._given = {node.key for node in hir.find(ops.given)} - self._trained.keys()
        self._sharing = [node.operand("groups") for node in hir.find(shared_max)]
        self.lowered, self._operands = target.lower(hir)
        with target.selected():
            arranged = target.arranged(self.lowered)
        self._run = target.runner(hir, arranged, self._operands)
        self._output_rows = lru_cache(maxsize=16)(partial(_output_rows, hir))
        self._parameters = {
            operand: initialize(operand) for operand in self._operands if operand.node.stage is Stage.INITIALIZING
        }
        layouts = [operand for operand in self._operands if operand.node.stage is Stage.LAYOUT]
        self._layout = lru_cache(maxsize=16)(partial(_layout, hir, target, layouts))
        widest = _row_bytes(step.meta["node"] for step in arranged.graph.nodes if step.op != "output")
        self.measure: Callable[[Size], Measure] = lru_cache(maxsize=1024)(partial(_measure, hir, widest))

    def __call__(self, media: Tensor, sizes: SizesLike | None = None, **given: Tensor) -> Tensor:
        """The first output: [tokens, width], the items end to end."""
        return next(iter(self.outputs(media, sizes, **given).values()))

    @untraced
    def outputs(self, media: Tensor, sizes: SizesLike | None = None, **given: Tensor) -> dict[str, Tensor]:
        """Every output that was bound, by name."""
        rows = self.hir.read_sizes(sizes)
        groups = self._batches(rows) if rows else [[]]
        lengths = [sum(self.measure(size).media for size in group) for group in groups] if rows else None
        media = self._checked(media, sum(lengths) if lengths else static(self.hir.media.shape[0]))
        if missing := (self._per_item | self._given) ^ given.keys():
            raise GraphError(f"the named inputs do not match the plan's: {', '.join(sorted(missing))}")
        inputs = {
            name: tensor.split([len(group) for group in groups]) if name in self._per_item else (tensor,) * len(groups)
            for name, tensor in {**self._trained, **given}.items()
        }
        inputs[self.hir.media.key] = media.split(lengths) if lengths else (media,)

        with self.target.selected(), _without_autocast(self.target.device):
            results = [
                self._run_batch(tuple(group), {name: parts[number] for name, parts in inputs.items()})
                for number, group in enumerate(groups)
            ]
        joined = results[0] if len(results) == 1 else map(torch.cat, zip(*results, strict=True))
        return dict(zip(self.hir.outputs, joined, strict=True))

    def _batches(self, rows: tuple[Size, ...]) -> list[list[Size]]:
        """Pieces that share a value stay together, however many they are."""
        owners = self.hir.layout(self._sharing, rows)[0].tolist() if self._sharing else range(len(rows))
        wholes = ([rows[at] for at in places] for _, places in groupby(range(len(rows)), key=owners.__getitem__))
        found = batches(wholes, lambda whole: sum(self.measure(size).footprint for size in whole), self.target.capacity)
        return [[size for whole in batch for size in whole] for batch in found]

    def _checked(self, media: Tensor, rows: int) -> Tensor:
        """The media as packed rows. One picture may come as [height, width, 3]."""
        media, node = as_tensor(media), self.hir.media
        row = tuple(map(static, node.shape[1:]))
        if (
            media.dtype != node.dtype
            or media.shape[media.ndim - len(row) :] != row
            or media.numel() != rows * math.prod(row)
        ):
            raise GraphError(
                f"these sizes take {node.key} of {node.dtype} {[rows, *row]}, not {media.dtype} {list(media.shape)}"
            )
        return media.reshape(rows, *row)

    def _run_batch(self, sizes: tuple[Size, ...], inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
        args = self._arguments(sizes, {name: self.target.upload(tensor) for name, tensor in inputs.items()})
        results = self._run(*args)
        if not self.target.compile:
            return results
        return tuple(padded[:rows] for padded, rows in zip(results, self._output_rows(sizes), strict=True))

    def _arguments(self, sizes: tuple[Size, ...], inputs: Mapping[str, Tensor]) -> list[Tensor]:
        ready = self._parameters | self._layout(sizes, self.target.queue())
        return [ready[operand] if operand in ready else inputs[operand.node.key] for operand in self._operands]

    def step_through(self, watch: Watcher, media: Tensor, sizes: SizesLike | None = None) -> None:
        """One uncompiled batch, in which `watch` is given each node and a function that computes it."""
        rows = self.hir.read_sizes(sizes)
        media = self.target.upload(self._checked(media, self.hir.extents(self.hir.media.shape[:1], rows)[0]))
        with self.target.selected():
            _Stepper(self.lowered, watch).run(*self._arguments(rows, {self.hir.media.key: media}))

    def __deepcopy__(self, memo: object) -> "Plan":
        return self

    def derived(self, hir: Module) -> "Plan":
        """An uncompiled plan for a rewrite of this one's graph, which shares its weights."""
        return Plan(hir, replace(self.target, compile=False), self._parameters.__getitem__)


class _Stepper(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, watch: Watcher) -> None:
        super().__init__(module)
        self._watch = watch

    def run_node(self, n: fx.Node) -> Any:
        compute = partial(super().run_node, n)
        return self._watch(n.meta["node"], compute) if n.op == "call_function" else compute()


def _without_autocast(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type if torch.amp.is_autocast_available(device.type) else "cpu", enabled=False)


def _layout(
    hir: Module, target: Target, operands: list[Operand], sizes: tuple[Size, ...], _: Hashable
) -> dict[Operand, Tensor]:
    values = hir.layout((operand.node for operand in operands), sizes)
    return {
        operand: value if operand.on_host else target.upload(value)
        for operand, value in zip(operands, values, strict=True)
    }


def _output_rows(hir: Module, sizes: tuple[Size, ...]) -> list[int]:
    return hir.extents([output.shape[0] for output in hir.outputs.values()], sizes)


def _row_bytes(nodes: Iterable[Node]) -> dict[int | Dim, int]:
    """For each leading axis of a run, the bytes of its widest row."""
    widest: dict[int | Dim, int] = {}
    for node in (node for node in nodes if node.stage is Stage.RUN and node.shape):
        widest[node.shape[0]] = max(widest.get(node.shape[0], 0), node.row_bytes)
    return widest


def _measure(hir: Module, row_bytes: dict[int | Dim, int], size: Size) -> Measure:
    media, tokens, *rows = hir.extents([hir.media.shape[0], hir.output.shape[0], *row_bytes], [size])
    return Measure(media, tokens, max(count * width for count, width in zip(rows, row_bytes.values(), strict=True)))
