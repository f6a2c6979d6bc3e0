"""Keeping the shapes that reach oneDNN few.

It compiles a kernel of over half a megabyte for each new shape, and keeps a thousand of them. So the first shapes
that a layer meets run as they are, which covers any model of fixed sizes, and later ones are padded to a few.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from mmproj.runtime.buckets import bucket

MOST_EXACT = 12
_FREE_FLOPS = 10**8
"""Padding that costs less than this takes less time than compiling would."""

_exact = defaultdict[Hashable, set[Hashable]](set)


def runs_exactly(kernel: Hashable, shape: Hashable) -> bool:
    """The answer for a shape never changes, and so neither do its results."""
    if len(exact := _exact[kernel]) < MOST_EXACT:
        exact.add(shape)
    return shape in exact


def rounded(rows: int, kernel: Hashable, row_flops: int) -> int:
    """How many rows to give a kernel that has work for `rows`."""
    return rows if runs_exactly(kernel, rows) else bucket(rows, max(_FREE_FLOPS // row_flops, 16))


def padded(x: Tensor, rows: int, axis: int = 0) -> Tensor:
    if rows == x.shape[axis]:
        return x
    return torch.cat([x, x.new_zeros((*x.shape[:axis], rows - x.shape[axis], *x.shape[axis + 1 :]))], axis)


def on_rounded_rows(run: Callable[..., Tensor], kernel: Hashable, flops: int, *inputs: Tensor) -> Tensor:
    """`run` works row by row. It takes `flops` for each element of the first input."""
    count, *row = inputs[0].shape
    rows = rounded(count, (kernel, *row, inputs[0].dtype), flops * inputs[0].shape[1:].numel())
    return run(*inputs) if rows == count else run(*(padded(x, rows) for x in inputs))[:count]
