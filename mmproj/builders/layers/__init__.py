"""Layers that families share. Each takes its place in the checkpoint and declares its own weights."""

from mmproj.builders.layers.blocks import Block, gated_mlp, plain_mlp
from mmproj.builders.layers.common import (
    Tables,
    activation,
    attend,
    attend_in_groups,
    blocks_of,
    ceil_div,
    clipped_linear,
    convolution,
    gelu,
    layer_norm,
    linear,
    mlp,
    paired_heads,
    projections,
    rms_norm,
    rope_theta,
    row_numbers,
    rows_of,
    self_attention,
    sinusoids,
    split_heads,
    with_first_row,
    zero_padded,
)

__all__ = [
    "Block", "Tables", "activation", "attend", "attend_in_groups", "blocks_of", "ceil_div", "clipped_linear",
    "convolution", "gated_mlp", "gelu", "layer_norm", "linear", "mlp", "paired_heads", "plain_mlp", "projections",
    "rms_norm", "rope_theta", "row_numbers", "rows_of", "self_attention", "sinusoids", "split_heads", "with_first_row",
    "zero_padded",
]  # fmt: skip
