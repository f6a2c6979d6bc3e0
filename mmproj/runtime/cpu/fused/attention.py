"""Attention within segments of any lengths, with rotary positions, in one call."""

import math
from collections.abc import Iterator
from dataclasses import fields
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from mmproj.hir import ops
from mmproj.hir.facts import expect
from mmproj.hir.node import op
from mmproj.runtime.cpu.fused.functions import LOG2_E
from mmproj.runtime.cpu.fused.heads import BLOCK_KEYS, WIDEST_ROUNDED, Head, Rotary, height, key_unit
from mmproj.runtime.cpu.fused.tiles import columns
from mmproj.runtime.cpu.jit import instructions
from mmproj.runtime.cpu.jit.calls import Call, Layout, Scratch
from mmproj.runtime.cpu.jit.language import INDEX, Value, Variable, at_most, constant, when
from mmproj.runtime.cpu.jit.launching import launch
from mmproj.runtime.cpu.jit.memory import Matrix


def _attention(tasks: Iterator[Value], table: Matrix, q: Matrix, k: Matrix, v: Matrix, out: Matrix, *more: Any) -> None:
    """A task is one head, and some queries of one segment. `more` is the fields of a Head, then of any Rotary."""
    head, tables = Head(*more[: len(fields(Head))]), more[len(fields(Head)) :]
    rotary, taken = Rotary(*tables) if tables else None, Variable(constant(INDEX, -1))
    for task in tasks:
        name, start, length, number, first = (table[task][column] for column in range(5))
        queries, keys, values, results = (x.from_column(number * head.width) for x in (q, k, v, out))
        with when(name.differs_from(taken.value)):  # most tasks share their keys with the last one
            taken.value = name
            head.take_keys(keys, start, length, rotary)
            head.take_values(values, start, length)
        count = at_most(start + length - first, columns())
        head.take_queries(queries, first, count, rotary)
        head.attend(length)
        head.give(results, first, count)


@lru_cache(maxsize=16)
def _tasks(lengths: tuple[int, ...], heads: int, queries: int) -> Tensor:
    """For each: a name for its segment and head, the segment's first row and length, the head, the first query."""
    table, start = [], 0
    for segment, length in enumerate(lengths):
        firsts = range(start, start + length, queries)
        table += [(segment * heads + head, start, length, head, first) for head in range(heads) for first in firsts]
        start += length
    return torch.tensor(table, dtype=torch.int64, device="cpu").reshape(-1, 5)


def _plan(layouts: list[Layout], lengths: tuple[int, ...], scale: float, products: str) -> Call:
    (table, q, k, v, *tables), known = layouts, instructions.current()
    expect(len(q.shape) == 3 and q.shape == k.shape == v.shape, "q, k and v are all [rows, heads, width]")
    expect(q.dtype == k.dtype == v.dtype and q.dtype in known.floats, "kernels cannot attend in these dtypes here")
    (rows, _, width), rotary = q.shape, list[Any]()
    expect(min(lengths, default=0) >= 0 and sum(lengths) == rows, "the segments do not cover the rows")
    expect(scale > 0 and products in ("float", "int8"), 'the scale is positive, and products are "float" or "int8"')
    if tables:
        cos, sin = tables
        expect(cos.dtype == sin.dtype == torch.float32 and cos.shape == sin.shape, "the tables are float32, and alike")
        is_paired = len(cos.shape) == 3 and cos.shape[0] == rows and 2 * math.prod(cos.shape[1:]) == width
        expect(is_paired, "there is one angle per pair")
        rotary = [cos.joined(), sin.joined(), cos.shape[2]]

    # Bytes could saturate without VNNI, since neither side is fixed beforehand.
    dtype = q.dtype if products == "float" else torch.uint8 if known.has_vnni else torch.int16
    expect(dtype.is_floating_point or width <= WIDEST_ROUNDED, "the heads are too wide for sums of levels")
    pitch = -(-(width + -width % height()) // known.lanes) * known.lanes
    all_keys, all_queries = (max(lengths, default=0) + key_unit()) * pitch, columns() * pitch
    head: dict[str, Any] = {
        "width": width,
        "pitch": pitch,
        "scale": scale * LOG2_E,
        "staged": Scratch(max(all_keys, all_queries)),
        "scores": Scratch(BLOCK_KEYS * columns()),
        **dict.fromkeys(["keys", "values"], Scratch(all_keys, dtype)),
        **dict.fromkeys(["queries", "sums"], Scratch(all_queries)),
        **dict.fromkeys(["totals", "factors"], Scratch(columns())),
        **dict.fromkeys(["key_steps", "value_steps", "value_middles"], Scratch(pitch)),
    }
    matrices = (x.joined() for x in (q, k, v))
    out = Layout(q.dtype, (rows, math.prod(q.shape[1:])))
    return Call(_attention, table.shape[0], table, *matrices, out, *(head[each.name] for each in fields(Head)), *rotary)


@op(
    lambda q, k, v, segments, scale, *rest: ops.attention.fact(q, k, v, segments, scale),
    cost=lambda q, k, v, segments, scale, *rest: ops.attention.cost(q, k, v, segments, scale),
    host=("segments",),
    kernel=True,
)
def fused_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    segments: Tensor,
    scale: float,
    products: str = "float",
    cos: Tensor | None = None,
    sin: Tensor | None = None,
) -> Tensor:
    """`ops.attention`, on q and k as `ops.rotate` turns them by the tables, if any. `products` is "float" or "int8"."""
    lengths, tables = tuple(segments.tolist()), () if cos is None or sin is None else (cos, sin)
    table = _tasks(lengths, q.shape[1], columns())
    return launch(_plan, (table, q, k, v, *tables), lengths, scale, products).view(q.shape)
