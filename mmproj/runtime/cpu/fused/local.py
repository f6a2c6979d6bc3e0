"""Causal attention over a short window of rows. Each row has so few keys that its lanes are best spent on channels."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from mmproj.hir import ops
from mmproj.hir.facts import expect
from mmproj.hir.node import kernel_for
from mmproj.runtime.cpu.fused.functions import LOG2_E, exp2, tanh
from mmproj.runtime.cpu.jit import instructions
from mmproj.runtime.cpu.jit.calls import Call, Layout, Scratch
from mmproj.runtime.cpu.jit.language import Value, Variable, across_lanes, at_least, at_most, constant, loop, vector
from mmproj.runtime.cpu.jit.launching import launch
from mmproj.runtime.cpu.jit.memory import Matrix, Pointer, Span, spans, sums_along


def _score(query: Pointer, key: Pointer, offset: Pointer, width: Value) -> Value:
    return sums_along(width, lambda span: query[span] * (key[span] + offset[span]))[0]


def _attend(
    rows: Iterator[Value],
    q: Matrix,
    k: Matrix,
    v: Matrix,
    relative: Matrix,
    positions: Matrix,
    out: Matrix,
    width: Value,
    cap: Value,
    scores: Pointer,
) -> None:
    """A task is a row. `scores` has one for each row of the window, and then in the same place their weights."""
    for row in rows:
        seen = at_most(at_most(at_least(positions[0][row], 0), row) + 1, relative.rows)
        for head in loop(out.width, width):
            for back in loop(seen):
                # Each store spills over the later scores, which are not yet written.
                scores[Span(back)] = _score(q[row] + head, k[row - back] + head, relative[back] + head, width)

            highest = Variable(constant(vector(), -math.inf))
            for span in spans(seen):
                scores[span] = x = cap * tanh(scores[span] / cap)
                highest.value = at_least(highest.value, span.masked(x, -math.inf))
            best = across_lanes(at_least, highest.value)
            for span in spans(seen):
                scores[span] = exp2((scores[span] - best) * LOG2_E)

            share = 1 / sums_along(seen, scores.__getitem__)[0]
            for span in spans(width):
                total = Variable(constant(vector(), 0))
                for back in loop(seen):
                    total.value += (v[row - back] + head)[span] * scores[back]
                (out[row] + head)[span] = total.value * share


def _plan(layouts: list[Layout], cap: float) -> Call:
    *floats, positions = layouts
    q, k, v, relative = floats
    expect({x.dtype for x in floats} <= {*instructions.current().floats}, "kernels cannot attend in these dtypes here")
    expect(len(q.shape) == 3 and q.shape == k.shape == v.shape, "q, k and v are all [rows, heads, width]")
    expect(relative.shape[1:] == q.shape[1:], "the relative keys are [window, heads, width]")
    expect(positions.dtype == torch.int64 and positions.shape == q.shape[:1], "there is one position per row")
    (rows, heads, width), scores = q.shape, Scratch(relative.shape[0] + instructions.current().lanes)
    out = Layout(q.dtype, (rows, heads * width))
    return Call(_attend, rows, *(x.joined() for x in floats), positions, out, width, float(cap), scores)


@kernel_for(ops.local_attention)
def windowed_attention(q: Tensor, k: Tensor, v: Tensor, relative: Tensor, positions: Tensor, cap: float) -> Tensor:
    return launch(_plan, (q, k, v, relative, positions), cap).view(q.shape)
