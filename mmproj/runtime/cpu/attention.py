"""Attention as plain matrix products, which on a CPU without AMX are up to three times as fast as torch's kernel."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from mmproj.hir import ops
from mmproj.hir.node import kernel_for
from mmproj.hir.ops.neural import equal_runs
from mmproj.runtime.cpu.onednn import even_blocks, product
from mmproj.runtime.cpu.shapes import padded, rounded, runs_exactly

SHORT_SEGMENT = {torch.float32: 256, torch.bfloat16: 416}
"""Below this, a product per head is too small to pay for its call."""
_SCORE_BYTES = 8 << 20
"""For the scores that are held at once."""
_HEAD_BYTES = 3 << 20
"""For the keys of the heads that are laid out at once."""
_OFFSET = 68.0
"""Takes scores far below zero, while their exponentials stay well inside float32."""
_NO_WEIGHT = -1e4
"""The score of a key that is only padding."""


@kernel_for(ops.attention, host=("segments",))
def attention_by_head(q: Tensor, k: Tensor, v: Tensor, segments: Tensor, scale: float) -> Tensor:
    result = torch.empty(q.shape, dtype=q.dtype, device=q.device)
    for rows, length in equal_runs(segments):
        views = [x[rows].unflatten(0, (-1, length)).transpose(1, 2) for x in (q, k, v, result)]
        if length < SHORT_SEGMENT[q.dtype]:
            step = max(_SCORE_BYTES // (q.shape[1] * length**2 * q.itemsize), 1)
            for parts in zip(*(view.split(step) for view in views), strict=True):
                _attend_short(scale, *parts)
        else:
            step = max(_HEAD_BYTES // (q.shape[2] * length * q.itemsize), 1)
            for segment in zip(*views, strict=True):
                for parts in zip(*(view.split(step) for view in segment), strict=True):
                    _attend(scale, *parts)
    return result


def _scaled(q: Tensor, factor: float) -> Tensor:
    return torch.mul(q, factor, out=q.new_empty(q.shape))


def _centred(k: Tensor) -> Tensor:
    """Softmax ignores what all keys share. Without it, scores are smaller, and a sample of each row averages zero."""
    shared = k[..., :: math.isqrt(k.shape[-2]), :].mean(-2, keepdim=True)
    return torch.sub(k, shared, out=k.new_empty(k.shape))


def _attend_short(scale: float, q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> None:
    if q.dtype == torch.float32 or not runs_exactly(
        ("short", *q.shape[1::2]), q.shape
    ):  # float32 does not go through oneDNN
        out.copy_(F.scaled_dot_product_attention(q.float(), k.float(), v.float(), scale=scale))
    else:
        scores = _scaled(q, scale) @ _centred(k).mT
        out.copy_(torch.softmax(scores, -1, out=scores) @ v)


def _attend(scale: float, q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> None:
    """One segment, [heads, rows, width]: two matrix products a head, and a softmax that never seeks its maximum.

    Some of a row's scores average zero, so its largest exponential is at least 1 and the sum cannot underflow.
    A head whose sum grows too large is redone.
    """
    heads, length, width = q.shape
    exact = q.dtype == torch.float32
    factor = scale * math.log2(math.e) if exact else scale
    span = rounded(length, ("keys", width, q.dtype), 4 * length * width * heads)
    queries, keys, values = (padded(x, span, 1) for x in (_scaled(q, factor), _centred(k), v))
    totals, sums, values = torch.empty_like(queries), q.new_empty((heads, span)), values.contiguous().mT
    offsets = q.new_full((span,), 0 if exact else -_OFFSET)
    offsets[length:] = _NO_WEIGHT
    blocks = even_blocks(span, _SCORE_BYTES / (span * q.itemsize))
    for head in range(heads):
        for rows in blocks:
            if exact:
                weights = product(queries[head, rows], keys[head], offsets if span > length else None).exp2_()
            else:  # Far below zero a sigmoid is the exponential, and oneDNN applies it before the scores are rounded.
                weights = product(queries[head, rows], keys[head], offsets, "sigmoid")
            torch.sum(weights, -1, out=sums[head, rows])
            totals[head, rows] = product(weights, values[head])
            del weights  # so that the next scores take its place in the cache
    torch.div(totals[:, :length], sums[:, :length, None], out=out)
    for head, largest in enumerate(sums.amax(1).tolist()):
        if not largest < (2.0**100 if exact else 2.0**-9):
            one = (None, slice(head, head + 1))
            out[one] = F.scaled_dot_product_attention(q[one], k[one], v[one], scale=scale)
