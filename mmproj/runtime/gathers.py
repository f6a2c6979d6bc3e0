"""Ops that loop over clips, as one lookup for the whole batch.

A GPU does a lookup in a few calls, a CUDA graph can replay it, and torch.compile fuses it with its neighbours. A row
of zeros in their layouts reads no item and changes none, so batches may be padded.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mmproj.hir import Node, ops


def gather_call(node: Node) -> tuple[Callable[..., Tensor], tuple[Any, ...]] | None:
    """The function and its arguments, if the node has such a form."""
    if node.op is ops.item_max:
        x, lengths = node.args
        return _item_max, (x, ops.spread(ops.starts(ops.ones(lengths)) + 1, lengths), lengths)
    if node.op is not ops.frames:
        return None
    x, lengths, counts, size, hop, pad = node.args
    first = ops.positions(counts) * hop - pad
    if x.op is not ops.mirror:
        return _frames, (x, ops.spread(ops.starts(lengths), counts), ops.spread(lengths, counts), first, size)
    x, lengths, extended, margin = x.args
    origins, lengths, last = (
        ops.spread(each, counts) for each in (ops.starts(lengths), lengths, extended - 2 * margin - 1)
    )
    return _mirrored_frames, (x, origins, lengths, first - margin, size, last, margin)


def _item_max(x: Tensor, owners: Tensor, lengths: Tensor) -> Tensor:
    """`owners` numbers each row's item from 1."""
    peaks = x.new_full((lengths.shape[0] + 1,), -torch.inf)
    return peaks.scatter_reduce(0, owners, x[..., None].flatten(1).amax(1), "amax")[1:]


def _frames(x: Tensor, origins: Tensor, lengths: Tensor, first: Tensor, size: int) -> Tensor:
    return _rows(x, origins, lengths, first[:, None] + torch.arange(size, device=x.device))


def _mirrored_frames(
    x: Tensor, origins: Tensor, lengths: Tensor, first: Tensor, size: int, last: Tensor, margin: int
) -> Tensor:
    """Places up to `margin` before 0, or after `last`, are reflected."""
    places, last = first[:, None] + torch.arange(size, device=x.device), last[:, None]
    reflected = last - (last - places.abs()).abs()
    return _rows(x, origins, lengths, torch.where((places >= -margin) & (places <= last + margin), reflected, -1))


def _rows(x: Tensor, origins: Tensor, lengths: Tensor, places: Tensor) -> Tensor:
    """For each window, the rows at these places in its item, and zeros for places outside it."""
    inside = (places >= 0) & (places < lengths[:, None])
    rows = x[torch.where(inside, origins[:, None] + places, 0)]
    return torch.where(inside.reshape(*places.shape, *[1] * (x.ndim - 1)), rows, 0)
