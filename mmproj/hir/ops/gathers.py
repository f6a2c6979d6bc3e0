"""Ops that do with one lookup for the whole batch what `frames`, `mirror` and `item_max` do in a loop over items.

A row of zeros in their layouts reads no item and changes none, so batches may be padded.
"""

from typing import Any

import torch
from torch import Tensor

from mmproj.hir.facts import Fact
from mmproj.hir.node import Node, op


@op(lambda x, owners, lengths: Fact(x.dtype, lengths.shape))
def max_by_owner(x: Tensor, owners: Tensor, lengths: Tensor) -> Tensor:
    """Each item's largest element. `owners` numbers each row's item from 1."""
    peaks = x.new_full((lengths.shape[0] + 1,), -torch.inf)
    return peaks.scatter_reduce(0, owners, x[..., None].flatten(1).amax(1), "amax")[1:]


@op(lambda x, groups: Fact(x.dtype, x.shape))
def shared_max(x: Tensor, groups: Tensor) -> Tensor:
    """For each item's number, the largest in its group. Groups count from 0, and a plan keeps each in one batch."""
    return max_by_owner.run(x, groups + 1, groups)[groups]


def _frames_fact(x: Node, origins: Node, lengths: Node, first: Node, size: int, *mirror: Any) -> Fact:
    return Fact(x.dtype, (first.shape[0], size, *x.shape[1:]))


@op(_frames_fact)
def gathered_frames(x: Tensor, origins: Tensor, lengths: Tensor, first: Tensor, size: int) -> Tensor:
    """Windows of `size` rows. Each is given by its item's first row and length, and its own first place in that."""
    return _rows(x, origins, lengths, first[:, None] + torch.arange(size, device=x.device))


@op(_frames_fact)
def mirrored_frames(
    x: Tensor, origins: Tensor, lengths: Tensor, first: Tensor, size: int, last: Tensor, margin: int
) -> Tensor:
    """The same, but places up to `margin` before 0, or after `last`, are reflected."""
    places, last = first[:, None] + torch.arange(size, device=x.device), last[:, None]
    reflected = last - (last - places.abs()).abs()
    return _rows(x, origins, lengths, torch.where((places >= -margin) & (places <= last + margin), reflected, -1))


def _rows(x: Tensor, origins: Tensor, lengths: Tensor, places: Tensor) -> Tensor:
    """For each window, the rows at these places in its item, and zeros for places outside it."""
    inside = (places >= 0) & (places < lengths[:, None])
    rows = x[torch.where(inside, origins[:, None] + places, 0)]
    return torch.where(inside.reshape(*places.shape, *[1] * (x.ndim - 1)), rows, 0)
