"""Linear layers, norms, attention, and ways to pick and pad an item's rows."""

import numpy as np
from numpy.typing import NDArray

from mmproj.builders.builder import Weights
from mmproj.hir import Node, Op, ops
from mmproj.spec.config import Settings

Tables = tuple[Node, Node]
"""The cosines and the sines of rotary positions."""

gelu = ops.gelu

_SPELLINGS = {"gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh", "swish": "silu"}
_ACTIVATIONS = ops.ACTIVATIONS | {spelling: ops.ACTIVATIONS[name] for spelling, name in _SPELLINGS.items()}


def activation(settings: Settings, key: str, default: str) -> Op:
    """The op that a setting names, in any of transformers' spellings."""
    return settings.choice(key, default, _ACTIVATIONS)


def rope_theta(settings: Settings, default: float) -> float:
    """The base of the rotary angles, wherever this version of the config keeps it."""
    rope = settings.section("rope_parameters" if "rope_parameters" in settings else "rope_scaling")
    rope.choice("rope_type" if "rope_type" in rope else "type", "axial", dict.fromkeys(["axial", "default"]))
    return rope.positive("rope_theta", settings.positive("rope_theta", default))


def linear(x: Node, w: Weights, width: int, bias: bool = True) -> Node:
    """A product with the `weight` under w, plus its `bias`, giving `width` channels."""
    return ops.linear(x, w["weight"](width, x.width), w["bias"](width) if bias else None)


def clipped_linear(x: Node, w: Weights, width: int, clipped: bool) -> Node:
    """A linear layer whose input and output may be held within stored bounds."""

    def clip(value: Node, side: str) -> Node:
        return ops.clamp(value, w[f"{side}_min"](), w[f"{side}_max"]()) if clipped else value

    return clip(linear(clip(x, "input"), w["linear"], width, bias=False), "output")


def layer_norm(x: Node, w: Weights, eps: float = 1e-5, bias: bool = True) -> Node:
    """Layer normalisation, with the `weight` and `bias` under w."""
    return ops.layer_norm(x, eps, w["weight"](x.width), w["bias"](x.width) if bias else None)


def rms_norm(x: Node, w: Weights, eps: float = 1e-6) -> Node:
    """Root-mean-square normalisation, with the `weight` under w."""
    return ops.rms_norm(x, eps, w["weight"](x.width))


def mlp(x: Node, up: Weights, down: Weights, hidden: int, width: int, act: Op, bias: bool = True) -> Node:
    """A linear layer up to `hidden` channels, the activation, and one down to `width`."""
    return linear(act(linear(x, up, hidden, bias)), down, width, bias)


def split_heads(x: Node, heads: int) -> Node:
    """From [rows, channels] to [rows, heads, channels / heads]."""
    return x.reshape(-1, heads, x.width // heads)


def attend(q: Node, k: Node, v: Node, segments: Node, scale: float | None = None, tables: Tables | None = None) -> Node:
    """Attention within segments, with the heads joined again. Neighbouring heads of q may share one of k and v."""
    if tables is not None:
        q, k = ops.rotate(q, *tables), ops.rotate(k, *tables)
    if (sharing := q.extent(1) // k.extent(1)) > 1:
        k, v = (ops.concat(2, *[x] * sharing).reshape(-1, q.extent(1), q.width) for x in (k, v))
    heads = ops.attention(q, k, v, segments, scale or q.width**-0.5)
    return heads.reshape(-1, q.extent(1) * q.width)


def attend_in_groups(q: Node, k: Node, v: Node, bias: Node | None = None) -> Node:
    """Attention on [groups, rows, heads, width], with the heads joined again.

    The queries may be fewer than the keys. `bias`, [groups, heads, queries, keys], is added to their products.
    """
    scores = ops.batched_matmul(q.permute(0, 2, 1, 3), k.permute(0, 2, 3, 1))
    shares = ops.softmax((scores if bias is None else scores + bias) * q.width**-0.5)
    return ops.batched_matmul(shares, v.permute(0, 2, 1, 3)).permute(0, 2, 1, 3).reshape(-1, q.extent(2) * q.width)


def projections(x: Node, w: Weights, biased: str = "qkv") -> list[Node]:
    """The layers q_proj, k_proj and v_proj under w. `biased` has the initial of each one that has a bias."""
    return [linear(x, w[f"{name}_proj"], x.width, name in biased) for name in "qkv"]


def paired_heads(x: Node, weight: Node, bias: Node, heads: int) -> Node:
    """Queries or keys, for a model that rotates neighbouring channels together.

    `ops.rotate` pairs the halves of a head, so the layer's rows are put in that order. Scores do not change by it.
    """
    half = weight.extent(0) // heads // 2
    weight = weight.reshape(-1, half, 2, x.width).permute(0, 2, 1, 3).reshape(-1, x.width)
    return split_heads(ops.linear(x, weight, bias.reshape(-1, half, 2).permute(0, 2, 1).reshape(-1)), heads)


def self_attention(
    x: Node,
    w: Weights,
    heads: int,
    segments: Node,
    biased: str = "qkvo",
    out: str = "out_proj",
    tables: Tables | None = None,
) -> Node:
    """Attention within segments, between the `projections` under w and the layer named `out`."""
    q, k, v = (split_heads(each, heads) for each in projections(x, w, biased))
    return linear(attend(q, k, v, segments, tables=tables), w[out], x.width, "o" in biased)


def convolution(x: Node, w: Weights, width: int, side: int, bias: bool = True) -> Node:
    """A square kernel on rows that each hold just one field of it, flattened as (row, column, channel)."""
    kernel = w["weight"](width, x.width // side**2, side, side).permute(0, 2, 3, 1)
    return ops.linear(x, kernel.reshape(-1, x.width), w["bias"](width) if bias else None)


def sinusoids(count: int, width: int) -> NDArray[np.float64]:
    """Positions as sines and then cosines, at rates from 1 to 1/10,000."""
    angles = np.outer(np.arange(count), np.geomspace(1, 1e-4, width // 2))
    return np.concatenate([np.sin(angles), np.cos(angles)], axis=1)


def ceil_div(count: Node, step: int) -> Node:
    """How many steps it takes to cover the count."""
    return (count + (step - 1)) // step


def row_numbers(x: Node, counts: Node, first: Node | int = 0) -> Node:
    """Where in x to find `counts` rows of each item, from its row `first` on."""
    return ops.spread(ops.starts(x.lengths) + first, counts) + ops.positions(counts)


def rows_of(x: Node, counts: Node, first: Node | int = 0) -> Node:
    """`counts` rows of each item, from its row `first` on."""
    return ops.take(x, row_numbers(x, counts, first))


def with_first_row(x: Node, row: Node | int) -> Node:
    """Each item of [rows, channels] behind one more row, such as a class token."""
    place = ops.positions(lengths := x.lengths + 1)
    is_own = ops.clamp(place, high=1).to(x.dtype).reshape(-1, 1)
    own = ops.take(x, ops.spread(ops.starts(x.lengths), lengths) + ops.clamp(place - 1, low=0))
    return own * is_own + (1 - is_own) * row


def zero_padded(x: Node, counts: Node) -> Node:
    """Each item lengthened to `counts` rows with zeros."""
    return ops.frames(x, x.lengths, counts, size=1, hop=1, pad=0).reshape(-1, x.width)


def blocks_of(lengths: Node, size: int) -> Node:
    """The lengths of the segments that cut each item into blocks of at most `size` rows."""
    blocks = ceil_div(lengths, size)
    return ops.clamp(ops.spread(lengths, blocks) - ops.positions(blocks) * size, high=size)
