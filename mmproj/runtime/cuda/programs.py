"""The Triton kernels that are written by hand. Only their callers import this module, and only as they run."""

import triton
import triton.language as tl


@triton.jit
def _columns(
    x: tl.tensor, inside: tl.tensor, start: tl.constexpr, count: tl.constexpr, width: tl.constexpr
) -> tl.tensor:
    """`count` columns of the rows that begin at the pointers `x`, with zeros for whatever is not there."""
    column = start + tl.arange(0, count)[None, :]
    if start + count > width:
        inside = column < width if inside is None else inside & (column < width)
    return tl.load(x + column) if inside is None else tl.load(x + column, inside, 0.0)


@triton.jit
def _attend_to(
    state: tl.tuple,
    queries: tl.tuple,
    k: tl.tensor,
    v: tl.tensor,
    inside: tl.tensor,
    scale: tl.tensor,
    width: tl.constexpr,
    main: tl.constexpr,
    rest: tl.constexpr,
) -> tl.tuple:
    """One block of keys, in an online softmax: what was summed so far is rescaled to the new peak."""
    peak, total, sums, more_sums = state
    scores = tl.dot(queries[0], _columns(k, inside, 0, main, width).T, input_precision="tf32x3")
    if rest:
        scores = tl.dot(queries[1], _columns(k, inside, main, rest, width).T, scores, input_precision="tf32x3")
    if inside is not None:
        scores = tl.where(inside.T, scores, -float("inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights, decay = tl.exp2(scores * scale - new_peak[:, None]), tl.exp2(peak - new_peak)
    total = total * decay + tl.sum(weights, 1)
    weights = weights.to(queries[0].dtype)
    sums = tl.dot(weights, _columns(v, inside, 0, main, width), sums * decay[:, None], input_precision="tf32x3")
    if rest:
        values = _columns(v, inside, main, rest, width)
        more_sums = tl.dot(weights, values, more_sums * decay[:, None], input_precision="tf32x3")
    return new_peak, total, sums, more_sums


@triton.jit
def attention(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    blocks: tl.tensor,
    q_stride: tl.constexpr,
    k_stride: tl.constexpr,
    v_stride: tl.constexpr,
    scale: tl.tensor,
    heads: tl.constexpr,
    width: tl.constexpr,
    main: tl.constexpr,
    rest: tl.constexpr,
    query_rows: tl.constexpr,
    key_rows: tl.constexpr,
) -> None:
    """One head of one block of queries. Tiles are powers of two, so a head of 72 goes as a `main` 64 and a `rest`."""
    block, head = blocks + 3 * tl.program_id(0), tl.program_id(1) * width
    first, start, stop = tl.load(block), tl.load(block + 1), tl.load(block + 2)
    row, key = first + tl.arange(0, query_rows)[:, None], tl.arange(0, key_rows)[:, None]
    q += row * q_stride + head
    queries = _columns(q, row < stop, 0, main, width), _columns(q, row < stop, main, max(rest, 16), width)
    state = (
        tl.full([query_rows], -float("inf"), tl.float32),
        tl.zeros([query_rows], tl.float32),
        tl.zeros([query_rows, main], tl.float32),
        tl.zeros([query_rows, max(rest, 16)], tl.float32),
    )
    k += start * k_stride + head + key * k_stride
    v += start * v_stride + head + key * v_stride
    length = (stop - start).to(tl.int32)
    for _ in range(length // key_rows):
        state = _attend_to(state, queries, k, v, None, scale, width, main, rest)
        k += key_rows * k_stride
        v += key_rows * v_stride
    if length % key_rows:
        state = _attend_to(state, queries, k, v, key < length % key_rows, scale, width, main, rest)
    out += row * (heads * width) + head
    column, share = tl.arange(0, main)[None, :], 1 / state[1][:, None]
    tl.store(out + column, state[2] * share, (row < stop) & (column < width))
    if rest:
        more = main + tl.arange(0, rest)[None, :]
        tl.store(out + more, state[3] * share, (row < stop) & (more < width))


@triton.jit(do_not_specialize=["rows"])
def local_attention(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    relative: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    cap: tl.tensor,
    window: tl.constexpr,
    heads: tl.constexpr,
    width: tl.constexpr,
    columns: tl.constexpr,
    query_rows: tl.constexpr,
) -> None:
    """One head of a few rows, each of which looks back over its window."""
    row = tl.program_id(0) * query_rows + tl.arange(0, query_rows)[:, None]
    head = tl.program_id(1) * width
    place = row.to(tl.int64) * (heads * width) + head
    queries = _columns(q + place, row < rows, 0, columns, width).to(tl.float32)
    earlier = tl.minimum(tl.load(positions + row, row < rows, -1), row)
    peak, total = tl.full([query_rows, 1], -cap, tl.float32), tl.zeros([query_rows, 1], tl.float32)
    sums = tl.zeros([query_rows, columns], tl.float32)
    for distance in range(window):
        seen, step = distance <= earlier, distance * heads * width
        keys = _columns(k + place - step, seen, 0, columns, width).to(tl.float32)
        keys += _columns(relative + step + head, None, 0, columns, width).to(tl.float32)
        score = tl.sum(queries * keys, 1, keep_dims=True)
        score = tl.where(seen, cap - 2 * cap / (1 + tl.exp(2 * score / cap)), -float("inf"))  # cap * tanh(score / cap)
        new_peak = tl.maximum(peak, score)
        weight, decay, peak = tl.exp(score - new_peak), tl.exp(peak - new_peak), new_peak
        total = total * decay + weight
        sums = sums * decay + weight * _columns(v + place - step, seen, 0, columns, width).to(tl.float32)
    column = tl.arange(0, columns)[None, :]
    tl.store(out + place + column, sums / total, (row < rows) & (column < width))


@triton.jit(do_not_specialize=["count", "width", "row_stride", "pixel_stride", "taps", "bits"])
def resample(
    pixels: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    row_stride: tl.tensor,
    pixel_stride: tl.tensor,
    taps: tl.tensor,
    bits: tl.tensor,
    is_vertical: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """One pass of a resize, in whole numbers. A row of `table` is a first source pixel, and the weights from there."""
    at = tl.program_id(0) * block + tl.arange(0, block)
    inside, y, x = at < count, at // 3 // width, at // 3 % width
    table += (y if is_vertical else x) * (taps + 1)
    first = tl.load(table, inside, 0)
    pixels += at % 3 + (first * row_stride + x * pixel_stride if is_vertical else y * row_stride + first * pixel_stride)
    sums = tl.zeros([block], tl.int32) + (1 << (bits - 1))
    for tap in range(taps):
        weight = tl.load(table + 1 + tap, inside, 0)
        level = tl.load(pixels + tap * (row_stride if is_vertical else pixel_stride), weight != 0, 0)
        sums += weight * level.to(tl.int32)
    tl.store(out + at, tl.minimum(tl.maximum(sums >> bits, 0), 255), inside)
