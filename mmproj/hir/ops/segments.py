"""Ops that know where each item of a packed axis begins and ends. None lets one item see another."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mmproj.hir.facts import Fact, expect, total
from mmproj.hir.node import Node, Reach, Source, op
from mmproj.hir.ops.shapes import take


def expect_lengths(*vectors: Node) -> None:
    for lengths in vectors:
        expect(lengths.dtype == torch.int64 and len(lengths.shape) == 1, "lengths are an int64 vector")
        expect(lengths.sources in Source.SIZES, "lengths follow from the sizes alone")
        expect(lengths.shape == vectors[0].shape, "the lengths are of different items")


def _expect_packed(x: Node, lengths: Node, *others: Node) -> None:
    expect_lengths(lengths, *others)
    expect(x.shape[:1] == (total(lengths),), "the lengths are not those of the packed axis")


def _starts_fact(lengths: Node) -> Fact:
    expect_lengths(lengths)
    return Fact(torch.int64, lengths.shape)


@op(_starts_fact)
def starts(lengths: Tensor) -> Tensor:
    """Each item's first row."""
    return lengths.cumsum(0) - lengths


def _spread_fact(x: Node, lengths: Node) -> Fact:
    expect_lengths(lengths)
    expect(x.shape[:1] == lengths.shape, "it takes one row per item")
    return Fact(x.dtype, (total(lengths), *x.shape[1:]))


@op(_spread_fact)
def spread(x: Tensor, lengths: Tensor) -> Tensor:
    """Each item's value, repeated for each of its rows. For layouts only: on a device it would read back."""
    return x.repeat_interleave(lengths, dim=0)


@op(lambda lengths: _spread_fact(lengths, lengths))
def positions(lengths: Tensor) -> Tensor:
    """Each row's place within its item."""
    first = spread.run(starts.run(lengths), lengths)
    return torch.arange(first.shape[0], device=first.device) - first


def _frames_fact(x: Node, lengths: Node, counts: Node, size: int, hop: int, pad: int) -> Fact:
    _expect_packed(x, lengths, counts)
    expect(size > 0 and hop > 0 and pad >= 0, "size and hop are positive, and pad is not negative")
    return Fact(x.dtype, (total(counts), size, *x.shape[1:]))


@op(_frames_fact, host=("lengths", "counts"), reach=lambda x, _, __, size, hop, pad: Reach(pad, size - 1 - pad))
def frames(x: Tensor, lengths: Tensor, counts: Tensor, size: int, hop: int, pad: int) -> Tensor:
    """`counts` windows of each item. Window t starts at row t * hop - pad, and rows outside the item are zero."""
    windows = []
    for item, count in zip(x.split(lengths.tolist()), counts.tolist(), strict=True):
        span = max(count - 1, 0) * hop + size
        padded = F.pad(item, (0, 0) * (x.ndim - 1) + (pad, max(span - pad - len(item), 0)))
        windows.append(padded.unfold(0, size, hop)[:count].movedim(-1, 1))
    return windows[0] if len(windows) == 1 else torch.cat(windows)  # joining copies each row for each window


def _mirror_fact(x: Node, lengths: Node, extended: Node, margin: int) -> Fact:
    _expect_packed(x, lengths, extended)
    expect(len(x.shape) == 1, "it takes samples")
    return Fact(x.dtype, (total(extended),))


@op(_mirror_fact, host=("lengths", "extended"))
def mirror(x: Tensor, lengths: Tensor, extended: Tensor, margin: int) -> Tensor:
    """Lengthen each item to `extended`: zeros after it, and then `margin` reflected samples at both ends."""
    parts = []
    for item, length in zip(x.split(lengths.tolist()), extended.tolist(), strict=True):
        body = F.pad(item, (0, length - 2 * margin - len(item)))
        parts += [body[1 : margin + 1].flip(0), body, body[-margin - 1 : -1].flip(0)]
    return torch.cat(parts)


def _item_max_fact(x: Node, lengths: Node) -> Fact:
    _expect_packed(x, lengths)
    return Fact(x.dtype, lengths.shape)


@op(_item_max_fact, host=("lengths",))
def item_max(x: Tensor, lengths: Tensor) -> Tensor:
    """Each item's largest element, or -inf if it has none."""
    items = x.split(lengths.tolist())
    return torch.stack([item.amax() if item.shape[0] else x.new_full((), -torch.inf) for item in items])


@op(take.fact)
def trim(x: Tensor, index: Tensor) -> Tensor:
    """Take the rows that are not an excerpt's context. For a whole clip, and so for a stream, those are all."""
    return take.run(x, index)


def _prepend_fact(history: Node, x: Node, lengths: Node) -> Fact:
    expect(history.fact == Fact(x.dtype, (history.extent(0), *x.shape[1:])), "the history is rows of the same kind")
    return Fact(x.dtype, (total(lengths), *x.shape[1:]))


@op(_prepend_fact)
def prepend(history: Tensor, x: Tensor, lengths: Tensor) -> Tensor:
    """A stream's one item behind its earlier rows. `lengths` is their sum."""
    return torch.cat([history, x])


@op(lambda lengths, count: Fact(torch.int64, (count,)))
def last_rows(lengths: Tensor, count: int) -> Tensor:
    """The places of a packed axis's last rows."""
    return lengths.sum() + torch.arange(-count, 0, device=lengths.device)
