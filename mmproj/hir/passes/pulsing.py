"""Pulsing: from the graph of a whole clip to the graph of one step of a stream.

The step's sizes are one row: the samples fed before it, the samples fed with it, and 1 if the clip ends there.
Each op that looks along the stream gains an input with the rows that it last saw, and an output that renews it.
"""

from dataclasses import replace
from typing import NamedTuple

from mmproj.errors import GraphError
from mmproj.hir import ops
from mmproj.hir.facts import Dim, static
from mmproj.hir.module import Module
from mmproj.hir.node import Args, Node, Op, Reach, Source, Stage, schedule


class _Progress(NamedTuple):
    """How many rows of a value existed before the step, and how many exist after it."""

    before: Node
    after: Node

    @property
    def new(self) -> Node:
        return self.after - self.before


def pulse(module: Module) -> Module:
    """The main output gives the step's new tokens. The others are the state, named as the inputs that take it back."""
    pulser, moved = _Pulser(module), dict[Node, Node]()
    for node in schedule([module.output], stop=lambda node: node.op is ops.media or Source.MEDIA not in node.sources):
        if Source.MEDIA in node.sources:
            try:
                moved[node] = pulser.step(node, tuple(moved.get(a, a) if isinstance(a, Node) else a for a in node.args))
            except GraphError as error:
                name = f"%{module.nodes.index(node)} ({node.op.name})"
                raise GraphError(f"this graph cannot stream: node {name} {error}") from None
    return replace(module, outputs={module.main: moved[module.output], **pulser.state}, roles={})


class _Pulser:
    def __init__(self, module: Module) -> None:
        self._whole_sizes, self.state = module.sizes, dict[str, Node]()
        self._sizes = ops.sizes(3)
        self._fed_before, self._fed_after, self._ends = (ops.narrow(self._sizes, 1, at, 1) for at in range(3))
        self._progress: dict[int | Dim, _Progress] = {}

    def step(self, node: Node, args: Args) -> Node:
        if node.op is ops.media:
            if node.shape[1:] or self._whole_sizes is None:
                raise GraphError("is not a clip of free length")
            fed = _Progress(self._fed_before.reshape(-1), self._fed_after.reshape(-1))
            return self._tracked(ops.media(node.key, fed.new, node.dtype, ()), fed)
        if node.op is ops.trim:
            untrimmed, _ = args
            return untrimmed
        if node.op is ops.frames:
            return self._frames(*args)
        if ops.local_attention in (node.op, node.op.stands_for):
            return self._local_attention(node.op, *args)
        if node.op is ops.reshape and node.shape[0] != node.inputs[0].shape[0]:
            raise GraphError("regroups the stream's rows")
        if node.op.reach(*node.args) != Reach() or any(
            Source.SIZES in a.sources and a.stage is Stage.LAYOUT for a in node.inputs
        ):
            raise GraphError("needs its whole clip")
        if any(Source.MEDIA not in a.sources and a.stage is Stage.RUN for a in node.inputs):
            raise GraphError("needs to know each row's place in the whole clip")
        return Node.of(node.op, args)

    def _tracked(self, x: Node, progress: _Progress) -> Node:
        self._progress[x.shape[0]] = progress
        return x

    def _with_history(self, x: Node, rows: int) -> Node:
        """`x` behind its last rows from earlier steps. A stream starts with zeros, which is also the left padding."""
        name, new = f"state.{len(self.state)}", self._progress[x.shape[0]].new
        joined = ops.prepend(ops.given(name, (rows, *map(static, x.shape[1:])), x.dtype), x, new + rows)
        self.state[name] = ops.take(joined, ops.last_rows(joined.lengths, rows))
        return joined

    def _for_a_clip_of(self, lengths: Node, fed: Node) -> Node:
        """What a layout node of the whole graph comes to for a clip of that many samples, with no context."""
        assert self._whole_sizes is not None
        moved = {self._whole_sizes: ops.concat(1, fed, *[fed * 0] * (self._whole_sizes.width - 1))}
        for node in schedule([lengths]):
            args = tuple(moved.get(arg, arg) if isinstance(arg, Node) else arg for arg in node.args)
            moved.setdefault(node, Node.of(node.op, args))
        return moved[lengths]

    def _frames(self, x: Node, lengths: Node, counts: Node, size: int, hop: int, pad: int) -> Node:
        seen, history = self._progress[x.shape[0]], size + hop

        def complete(rows: Node, fed: Node) -> Node:
            """The windows that lie wholly in the rows so far, and that a clip ending here would have."""
            return ops.clamp(ops.clamp((rows + pad - size) // hop + 1, low=0), high=self._for_a_clip_of(counts, fed))

        made = seen
        if not (counts is lengths and hop == 1 and pad == size - 1):  # that window gives a row for each that it gets
            ends, so_far = self._ends.reshape(-1), complete(seen.after, self._fed_after)
            after = ends * self._for_a_clip_of(counts, self._fed_after) + (1 - ends) * so_far
            made = _Progress(complete(seen.before, self._fed_before), after)
        first = made.before * hop - pad - (seen.before - history)
        held = ops.guard(first >= 0, self._sizes, "its windows lag too far behind their input to stream")
        rest = _rows_from(self._with_history(x, history), first).after(held)
        return self._tracked(ops.frames(rest, rest.lengths, made.new, size, hop, 0), made)

    def _local_attention(
        self, attend: Op, q: Node, k: Node, v: Node, relative: Node, positions: Node, cap: float
    ) -> Node:
        seen, history = self._progress[q.shape[0]], relative.extent(0) - 1
        q, k, v = (self._with_history(x, history) for x in (q, k, v))
        places = ops.clamp(ops.positions(q.lengths) + ops.spread(seen.before - history, q.lengths), low=0)
        attended = attend(q, k, v, relative, places, cap)
        return ops.take(attended, ops.positions(seen.new) + history)


def _rows_from(x: Node, first: Node) -> Node:
    rest = x.lengths - first
    return ops.take(x, ops.positions(rest) + ops.spread(first, rest))
