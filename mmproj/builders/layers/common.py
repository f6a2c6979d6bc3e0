"""Linear layers, norms, attention, and ways to pick and pad an item's rows."""

import numpy as np
from numpy.typing import NDArray

from mmproj.builders.builder import Weights
from mmproj.hir import Node, Op, ops
from mmproj.spec.config import Settings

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


def attend(q: Node, k: Node, v: Node, segments: Node, scale: float | None = None) -> Node:
    """Attention within segments, with the heads joined again."""
    heads = ops.attention(q, k, v, segments, scale or q.width**-0.5)
    return heads.reshape(-1, q.extent(1) * q.width)


def self_attention(x: Node, w: Weights, heads: int, segments: Node, key_bias: bool = True) -> Node:
    """Attention within segments, with the layers q_proj, k_proj, v_proj and out_proj under w."""
    q = split_heads(linear(x, w["q_proj"], x.width), heads)
    k = split_heads(linear(x, w["k_proj"], x.width, key_bias), heads)
    v = split_heads(linear(x, w["v_proj"], x.width), heads)
    return linear(attend(q, k, v, segments), w["out_proj"], x.width)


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


def zero_padded(x: Node, counts: Node) -> Node:
    """Each item lengthened to `counts` rows with zeros."""
    return ops.frames(x, x.lengths, counts, size=1, hop=1, pad=0).reshape(-1, x.width)


def blocks_of(lengths: Node, size: int) -> Node:
    """The lengths of the segments that cut each item into blocks of at most `size` rows."""
    blocks = ceil_div(lengths, size)
    return ops.clamp(ops.spread(lengths, blocks) - ops.positions(blocks) * size, high=size)
