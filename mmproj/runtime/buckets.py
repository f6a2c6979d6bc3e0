"""Rounding a batch's packed axes up to a bounded set of lengths, so that what was compiled can be used again.

The added rows come last, and no real row reads them: ops work row by row, or by a layout of the real items.
"""

import math
from collections import Counter

from mmproj.hir import Dim, Module, Node, Stage
from mmproj.hir.facts import static

FREE_FLOPS = 10**11
"""Padding that costs less than this is always worth a graph saved."""


def bucket(count: int, free: int = 0) -> int:
    """One of at most eight numbers to each doubling. It adds less than an eighth, or else less than `free`."""
    step = 1 << max(count.bit_length() - 4, min(free, count).bit_length() - 1, 0)
    return -(-count // step) * step


class Buckets:
    def __init__(self, module: Module) -> None:
        self._flops = Counter[Node | None]()
        """For each symbol, what one more of it costs."""
        for node in module.nodes:
            if node.stage is Stage.RUN and node.shape and isinstance(rows := node.shape[0], Dim):
                cost = node.op.cost(*node.args)
                if isinstance(cost, int):  # attention skips the added rows
                    self._flops[rows.lengths] += cost * rows.factor * math.prod(map(static, node.shape[1:]))

    def shape(self, node: Node, real: tuple[int, ...]) -> tuple[int, ...]:
        """A value's padded shape. Axes with one symbol grow alike."""
        if not (node.shape and isinstance(rows := node.shape[0], Dim)):
            return real
        free = FREE_FLOPS // max(self._flops[rows.lengths], 1)
        return bucket(real[0] // rows.factor, free) * rows.factor, *real[1:]
