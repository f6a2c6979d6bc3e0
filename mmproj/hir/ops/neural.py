"""Matrix products, norms, attention and the spectrum."""

from collections.abc import Iterator
from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor

from mmproj.hir.facts import Dim, Fact, expect, total
from mmproj.hir.node import Node, Pairs, Reach, op, row_by_row
from mmproj.hir.ops.segments import expect_lengths


def _expect_floats(x: Node, *others: Node | None) -> None:
    expect(x.dtype.is_floating_point and x.shape, "it takes floats")
    expect(all(other is None or other.dtype == x.dtype for other in others), "the dtypes differ")


def _linear_fact(x: Node, weight: Node, bias: Node | None) -> Fact:
    _expect_floats(x, weight, bias)
    expect(len(weight.shape) == 2 and weight.width == x.width, "the weight is [out, in]")
    expect(bias is None or bias.shape == weight.shape[:1], "the bias is [out]")
    return Fact(x.dtype, (*x.shape[:-1], weight.shape[0]))


@op(_linear_fact, cost=lambda x, *args: 2 * x.width, reach=row_by_row)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A layer's matrix product: the op at which a run drops to its working dtype."""
    return F.linear(x, weight, bias)


def _conv_fact(x: Node, kernel: Node, bias: Node | None, pad_steps: int) -> Fact:
    _expect_floats(x, kernel, bias)
    expect(len(x.shape) == 4 and kernel.shape[1:] == (3, 3, x.width), "the kernel is [out, 3, 3, in]")
    expect(x.extent(1) + 2 * pad_steps >= 3, "there are too few steps")
    return Fact(x.dtype, (x.shape[0], (x.extent(1) + 2 * pad_steps - 1) // 2, (x.extent(2) + 1) // 2, kernel.shape[0]))


@op(_conv_fact, cost=lambda x, *args: 18 * x.width, reach=row_by_row)
def strided_conv(x: Tensor, kernel: Tensor, bias: Tensor | None, pad_steps: int) -> Tensor:
    """A 3x3 convolution of stride 2 on [rows, steps, bands, channels]. As a product, cuDNN's TF32 stays out of it."""
    fields = F.pad(x, (0, 0, 1, 1, pad_steps, pad_steps)).unfold(1, 3, 2).unfold(2, 3, 2).movedim(3, -1)
    return F.linear(fields.flatten(3), kernel.flatten(1), bias)


def _matmul_fact(x: Node, matrix: Node) -> Fact:
    _expect_floats(x, matrix)
    expect(len(matrix.shape) == 2 and matrix.shape[0] == x.width, "the matrix is [in, out]")
    return Fact(x.dtype, (*x.shape[:-1], matrix.width))


@op(_matmul_fact, cost=lambda x, matrix: 2 * x.width, reach=row_by_row)
def matmul(x: Tensor, matrix: Tensor) -> Tensor:
    """A matrix product that keeps the precision of its input."""
    return x @ matrix


def _batched_matmul_fact(a: Node, b: Node) -> Fact:
    _expect_floats(a, b)
    expect(len(a.shape) > 2 and b.shape[:-1] == (*a.shape[:-2], a.width), "they are [..., m, k] and [..., k, n]")
    return Fact(a.dtype, (*a.shape[:-1], b.width))


@op(_batched_matmul_fact, cost=lambda a, b: 2 * a.width, reach=row_by_row)
def batched_matmul(a: Tensor, b: Tensor) -> Tensor:
    """The product of each matrix in a with the matching one in b."""
    return a @ b


@op(lambda x: _norm_fact(x, 0), reach=row_by_row)
def softmax(x: Tensor) -> Tensor:
    """Along the last axis: the exponentials, over their sum."""
    return x.softmax(-1)


def _norm_fact(x: Node, eps: float, *affine: Node | None) -> Fact:
    _expect_floats(x, *affine)
    expect(all(part is None or part.shape == (x.width,) for part in affine), "weight and bias match the last axis")
    return Fact(x.dtype, x.shape)


@op(_norm_fact, reach=row_by_row)
def layer_norm(x: Tensor, eps: float, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
    """Along the last axis: less the mean, over the deviation, times the weight, plus the bias."""
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


@op(_norm_fact, reach=row_by_row)
def rms_norm(x: Tensor, eps: float, weight: Tensor | None = None) -> Tensor:
    """Along the last axis: over the root of the mean square, times the weight."""
    return F.rms_norm(x, x.shape[-1:], weight, eps)


def _rotate_fact(x: Node, cos: Node, sin: Node) -> Fact:
    expect(len(x.shape) == 3 and len(cos.shape) == 3 and cos.fact == sin.fact, "x and the tables have three axes")
    expect(cos.shape[0] == x.shape[0] and cos.shape[1] * cos.width * 2 == x.width, "there is one angle per pair")
    expect(cos.dtype == torch.float32, "the tables stay float32")
    return Fact(x.dtype, x.shape)


@op(_rotate_fact, reach=row_by_row)
def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary positions on [rows, heads, width], in float32, with tables of [rows, groups, angles].

    A head is cut into groups, and a group's first half is paired with its second.
    """
    first, second = x.float().unflatten(-1, (cos.shape[1], -1)).split(cos.shape[2], -1)
    cos, sin = cos[:, None], sin[:, None]
    turned = (first * cos).addcmul(second, -sin), (second * cos).addcmul(first, sin)
    return torch.cat(turned, -1).flatten(2).to(x.dtype)


def _heads_fact(q: Node, k: Node, v: Node) -> Fact:
    _expect_floats(q, k, v)
    expect(len(q.shape) == 3 and q.shape == k.shape == v.shape, "q, k and v are all [rows, heads, width]")
    return Fact(q.dtype, q.shape)


def _attention_fact(q: Node, k: Node, v: Node, segments: Node, scale: float) -> Fact:
    expect_lengths(segments)
    # Segments finer than items, such as windows, add up to the rows in a way that facts cannot see.
    finer = isinstance(segments.shape[0], Dim) and segments.shape[0] != Dim()
    expect(finer or q.shape[:1] == (total(segments),), "the segments do not cover the rows")
    return _heads_fact(q, k, v)


def equal_runs(segments: Tensor) -> Iterator[tuple[slice, int]]:
    """Neighbouring segments of one length: the rows that they cover, and that length."""
    start = 0
    for length, run in groupby(filter(None, segments.tolist())):
        stop = start + length * len(list(run))
        yield slice(start, stop), length
        start = stop


@op(_attention_fact, host=("segments",), cost=lambda q, k, v, segments, scale: Pairs(4, segments, segments))
def attention(q: Tensor, k: Tensor, v: Tensor, segments: Tensor, scale: float) -> Tensor:
    """Every row attends to all the rows of its segment."""
    results = []
    for rows, length in equal_runs(segments):
        queries, keys, values = (x[rows].unflatten(0, (-1, length)).transpose(1, 2) for x in (q, k, v))
        result = F.scaled_dot_product_attention(queries, keys, values, scale=scale)
        results.append(result.transpose(1, 2).flatten(0, 1))
    return results[0] if len(results) == 1 else torch.cat(results)


def _query_attention_fact(k: Node, v: Node, queries: Node, lengths: Node, counts: Node, scale: float) -> Fact:
    _expect_floats(k, v, queries)
    expect_lengths(lengths, counts)
    expect(k.shape == v.shape == (total(lengths), *queries.shape[1:]), "all are [rows, heads, width]")
    return Fact(k.dtype, (total(counts), *queries.shape[1:]))


@op(
    _query_attention_fact,
    host=("lengths", "counts"),
    cost=lambda k, v, queries, lengths, counts, scale: Pairs(4, counts, lengths),
)
def query_attention(k: Tensor, v: Tensor, queries: Tensor, lengths: Tensor, counts: Tensor, scale: float) -> Tensor:
    """The same few queries attend to each item's rows. `counts` is their number, for each item."""
    items = zip(*(x.transpose(0, 1).split(lengths.tolist(), 1) for x in (k, v)), strict=True)
    answers = [F.scaled_dot_product_attention(queries.transpose(0, 1), a, b, scale=scale) for a, b in items]
    return torch.cat(answers, 1).transpose(0, 1)


def _local_attention_fact(q: Node, k: Node, v: Node, relative: Node, positions: Node, cap: float) -> Fact:
    _expect_floats(q, relative)
    expect(relative.shape[1:] == q.shape[1:], "the relative keys are [window, heads, width]")
    expect(positions.fact == Fact(torch.int64, q.shape[:1]), "there is one position per row")
    return _heads_fact(q, k, v)


@op(
    _local_attention_fact,
    reach=lambda q, k, v, relative, *args: Reach(back=relative.shape[0] - 1),
    cost=lambda q, k, v, relative, *args: 6 * relative.shape[0],
)
def local_attention(q: Tensor, k: Tensor, v: Tensor, relative: Tensor, positions: Tensor, cap: float) -> Tensor:
    """Causal attention over a short window, with scores squashed into (-cap, cap).

    `relative[d]` is added to the key that lies d rows back. Its length is the window.
    """
    window = len(relative)
    k, v = (F.pad(x, (0, 0, 0, 0, window - 1, 0)) for x in (k, v))
    shifts = [slice(window - 1 - distance, -distance or None) for distance in range(window)]
    scores = torch.stack([(q * k[rows]).sum(-1) for rows in shifts]) + torch.einsum("thd,whd->wth", q, relative)
    before_item = torch.stack([positions < distance for distance in range(window)])[..., None]
    weights = (cap * torch.tanh(scores / cap)).masked_fill(before_item, -torch.inf).softmax(0)[..., None]
    result = weights[0] * v[shifts[0]]
    for weight, rows in zip(weights[1:], shifts[1:], strict=True):
        result = torch.addcmul(result, weight, v[rows])
    return result


def _power_fact(x: Node, points: int) -> Fact:
    expect(x.dtype == torch.float32 and x.width <= points, "it takes float32 frames of at most `points` samples")
    return Fact(x.dtype, (*x.shape[:-1], points // 2 + 1))


@op(_power_fact, reach=row_by_row)
def power(x: Tensor, points: int) -> Tensor:
    """The power spectrum of each frame. An FFT, since a matrix product under TF32 would drown the quiet bins."""
    if not len(x):  # a stream's last step may have no frames, which the FFT refuses
        return x.new_empty((0, points // 2 + 1))
    spectrum = torch.fft.rfft(x, points)
    return spectrum.real.square() + spectrum.imag.square()
