"""Ops that move, join or pool elements without regard to items."""

import math

import torch
from torch import Tensor

from mmproj.hir.facts import Dim, Fact, Shape, expect, static
from mmproj.hir.node import Node, Reach, op


def _splice(shape: Shape, axis: int, *extents: int) -> Shape:
    """`shape` with `extents` in place of one static axis."""
    expect(0 <= axis < len(shape), "there is no such axis")
    static(shape[axis])
    return (*shape[:axis], *extents, *shape[axis + 1 :])


def _reach(keeps_rows: bool) -> Reach | None:
    return Reach() if keeps_rows else None


def _reshape_fact(x: Node, shape: tuple[int, ...]) -> Fact:
    expect(shape and shape[0] == -1 and all(n > 0 for n in shape[1:]), "the new shape is -1, then fixed extents")
    rows, *rest = x.shape or (1,)
    elements = (rows.factor if isinstance(rows, Dim) else rows) * math.prod(map(static, rest))
    count, left_over = divmod(elements, math.prod(shape[1:]))
    expect(not left_over, "the elements do not fill whole rows")
    return Fact(x.dtype, (Dim(rows.lengths, count) if isinstance(rows, Dim) else count, *shape[1:]))


@op(_reshape_fact, reach=lambda x, shape: _reach(x.shape[:1] == _reshape_fact(x, shape).shape[:1]))
def reshape(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The same elements in the shape (-1, ...). `node.reshape` adds it."""
    return x.reshape(shape)


def _permute_fact(x: Node, axes: tuple[int, ...]) -> Fact:
    expect(sorted(axes) == list(range(len(x.shape))), "it names each axis once")
    return Fact(x.dtype, tuple(x.shape[axis] for axis in axes))


@op(_permute_fact, reach=lambda x, axes: _reach(axes[:1] == (0,)))
def permute(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """The axes in another order. `node.permute` adds it."""
    return x.permute(axes)


def _narrow_fact(x: Node, axis: int, start: int, count: int) -> Fact:
    shape = _splice(x.shape, axis, count)
    expect(0 <= start < start + count <= static(x.shape[axis]), "the range lies outside the axis")
    return Fact(x.dtype, shape)


@op(_narrow_fact, reach=lambda x, axis, *args: _reach(axis > 0))
def narrow(x: Tensor, axis: int, start: int, count: int) -> Tensor:
    """`count` places of a fixed axis, from `start` on."""
    return x.narrow(axis, start, count)


def _concat_fact(axis: int, *parts: Node) -> Fact:
    expect(len({(part.dtype, _splice(part.shape, axis)) for part in parts}) == 1, "the parts differ off the axis")
    return Fact(parts[0].dtype, _splice(parts[0].shape, axis, sum(static(part.shape[axis]) for part in parts)))


@op(_concat_fact, reach=lambda axis, *parts: _reach(axis > 0))
def concat(axis: int, *parts: Tensor) -> Tensor:
    """The parts end to end along a fixed axis."""
    return torch.cat(parts, axis)


def _reduce_fact(x: Node, axis: int, how: str) -> Fact:
    expect(x.dtype.is_floating_point and how in ("sum", "mean"), "it takes the sum or the mean of floats")
    return Fact(x.dtype, _splice(x.shape, axis))


@op(_reduce_fact, reach=lambda x, axis, how: _reach(axis > 0))
def reduce(x: Tensor, axis: int, how: str) -> Tensor:
    """The "sum" or the "mean" along a fixed axis, which then goes."""
    return x.sum(axis) if how == "sum" else x.mean(axis)


def _take_fact(x: Node, index: Node) -> Fact:
    expect(x.shape and index.shape and index.dtype == torch.int64, "it takes rows by an int64 index")
    return Fact(x.dtype, index.shape + x.shape[1:])


@op(_take_fact)
def take(x: Tensor, index: Tensor) -> Tensor:
    """The rows of x at an index of any shape."""
    return x.index_select(0, index.flatten()).unflatten(0, index.shape)


def _argsort_fact(x: Node) -> Fact:
    expect(len(x.shape) == 1, "it takes a vector")
    return Fact(torch.int64, x.shape)


@op(_argsort_fact)
def argsort(x: Tensor) -> Tensor:
    """The index that sorts a vector. Equal values keep their order."""
    return x.argsort(stable=True)
