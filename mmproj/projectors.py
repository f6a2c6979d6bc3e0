"""A projector of your own: ready heads, what they stand on, and the layers to write others with."""

from mmproj.builders import layers
from mmproj.builders.builder import Builder, Weights
from mmproj.builders.families.raw import raw_frames, raw_patches
from mmproj.builders.heads import Head, attach, cross_attention, linear, mlp, soft_pool, stacked
from mmproj.builders.layers.patches import Patches
from mmproj.hir import ops
from mmproj.tools.training import GraphModule, Projector

__all__ = [
    "Builder", "GraphModule", "Head", "Patches", "Projector", "Weights", "attach", "cross_attention", "layers",
    "linear", "mlp", "ops", "raw_frames", "raw_patches", "soft_pool", "stacked",
]  # fmt: skip
