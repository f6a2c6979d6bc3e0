"""Layers that families share. Each takes its place in the checkpoint and declares its own weights."""

from mmproj.builders.layers.blocks import Block, gated_mlp, plain_mlp
from mmproj.builders.layers.common import (
    activation,
    attend,
    blocks_of,
    ceil_div,
    clipped_linear,
    gelu,
    layer_norm,
    linear,
    mlp,
    rms_norm,
    rope_theta,
    row_numbers,
    rows_of,
    self_attention,
    sinusoids,
    split_heads,
    zero_padded,
)

__all__ = [
    "Block", "activation", "attend", "blocks_of", "ceil_div", "clipped_linear", "gated_mlp", "gelu", "layer_norm",
    "linear", "mlp", "plain_mlp", "rms_norm", "rope_theta", "row_numbers", "rows_of", "self_attention", "sinusoids",
    "split_heads", "zero_padded",
]  # fmt: skip
