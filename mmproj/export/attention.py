"""Attention over segments whose lengths are free.

One block of queries after another meets the keys of its own segment. So there is no mask, no segment is padded to the
length of another, and the scores that are held at one time grow only with the longest segment, not with its square.
"""

from typing import Any

import torch

from mmproj.export.draft import Draft
from mmproj.export.wires import MOST_QUERIES, Wire
from mmproj.hir import ops

_starts: Any = ops.starts.run
_spread: Any = ops.spread.run
_positions: Any = ops.positions.run


def attention(q: Wire, k: Wire, v: Wire, segments: Wire, scale: float) -> Wire:
    longest = segments.amax().clamp(min=1)
    size = _ceil_div(longest, _ceil_div(longest, MOST_QUERIES))  # the longest segment falls into equal blocks
    blocks = _ceil_div(segments, size)
    start, length = _spread(_starts(segments), blocks), _spread(segments, blocks)
    # A segment's last block is filled up with copies of its last query.
    places = ((_positions(blocks) * size)[:, None] + size.arange()).minimum(length[:, None] - 1)
    answers = _in_blocks(q, start[:, None] + places, k, v, start, length, scale)
    return answers[_spread(_starts(blocks) * size, segments) + _positions(segments)]


def query_attention(k: Wire, v: Wire, queries: Wire, lengths: Wire, counts: Wire, scale: float) -> Wire:
    rows = _positions(counts).reshape(-1, len(queries))
    return _in_blocks(queries, rows, k, v, _starts(lengths), lengths, scale)


def _ceil_div(count: Wire, step: Wire | int) -> Wire:
    return (count + (step - 1)) // step


def _in_blocks(q: Wire, rows: Wire, k: Wire, v: Wire, start: Wire, length: Wire, scale: float) -> Wire:
    """The answers to each block of queries, end to end. A block is a line of `rows`, and has one range of keys."""
    body = Draft(q.draft)
    number = Wire(body, body.input(body.fresh("block"), torch.int64, []))
    body.output(body.fresh("goes_on"), body.input(body.fresh("going"), torch.bool, []))

    def inside(x: Wire) -> Wire:
        return Wire(body, x.value)

    first, stop = (inside(each[:, None])[number] for each in (start, start + length))
    keys, values = (number.apply("Slice", x, first, stop, [0]).transpose(0, 1) for x in (k, v))
    answers = inside(q)[inside(rows)[number]].transpose(0, 1).scaled_dot_product_attention(keys, values, scale)
    body.output(body.fresh("answers"), answers.transpose(0, 1).value)

    always = torch.tensor(True, device="cpu")
    return q.apply("Loop", rows.shape[0], always, body=body.graph).reshape(-1, *q.extents[1:])
