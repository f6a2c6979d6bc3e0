"""The vision transformer of CLIP and SigLIP."""

from functools import partial
from typing import NamedTuple

import torch

from mmproj.builders.builder import Builder, Weights
from mmproj.builders.layers import Block, activation, layer_norm, plain_mlp, self_attention
from mmproj.builders.layers.patches import Patches
from mmproj.hir import Node, Op, ops
from mmproj.spec.config import Settings

# For families that publish it as vision_tower.vision_model.
SPELLINGS = (
    {"^": "model."},
    {".vision_model.": "."},
    {"^": "model.", ".vision_model.": "."},
)


class Vit(NamedTuple):
    width: int
    hidden: int
    depth: int
    heads: int
    image: int
    patch: int
    act: Op
    eps: float

    @staticmethod
    def read(settings: Settings, *, width: int, heads: int, patch: int, act: str, eps: float) -> "Vit":
        """The keywords are the defaults in which the families differ."""
        settings.require(num_channels=3)
        return Vit(
            settings.positive("hidden_size", width),
            settings.positive("intermediate_size", 3072),
            settings.positive("num_hidden_layers", 12),
            settings.positive("num_attention_heads", heads),
            settings.positive("image_size", 224),
            settings.positive("patch_size", patch),
            activation(settings, "hidden_act", act),
            settings.positive("layer_norm_eps", eps),
        )

    @property
    def side(self) -> int:
        """Patches along each side of a picture."""
        return self.image // self.patch

    def patches(self, g: Builder, merge: int = 1) -> Patches:
        g.depends_on(heads=self.heads, act=self.act.name, eps=self.eps)
        return Patches(g, self.patch, merge)

    def embed(self, pixels: Node, w: Weights, bias: bool = True) -> Node:
        conv = w["embeddings.patch_embedding"]
        kernel = conv["weight"](self.width, 3, self.patch, self.patch).permute(0, 2, 3, 1)
        return ops.linear(pixels, kernel.reshape(-1, pixels.width), conv["bias"](self.width) if bias else None)

    def blocks(self, x: Node, w: Weights, depth: int) -> Node:
        block = Block(
            partial(layer_norm, eps=self.eps),
            lambda x, w: self_attention(x, w["self_attn"], self.heads, x.lengths),
            plain_mlp(self.hidden, self.act),
            ("layer_norm1", "layer_norm2"),
        )
        for number in range(depth):
            x = block(x, w["encoder.layers"][number])
        return x

    def clip_stem(self, patches: Patches, pixels: Node, w: Weights) -> Node:
        """Each picture gains a first row of zeros, which the table then turns into the class token."""
        place = ops.positions(patches.lengths + 1)
        source = ops.spread(ops.starts(patches.lengths), patches.lengths + 1) + ops.clamp(place - 1, low=0)
        x = ops.take(self.embed(pixels, w, bias=False), source)
        x = x * ops.clamp(place, high=1).to(torch.float32).reshape(-1, 1)
        table = w["embeddings.position_embedding.weight"](self.side**2 + 1, self.width)
        first = ops.narrow(table, 0, 0, 1) + w["embeddings.class_embedding"](self.width)
        table = ops.concat(0, first, ops.narrow(table, 0, 1, self.side**2))
        x = x + ops.take(table, place).after(patches.fixed(self.side * self.patch))
        return layer_norm(x, w["pre_layrnorm"], self.eps)

    def siglip_stem(self, pixels: Node, position: Node, w: Weights) -> Node:
        table = w["embeddings.position_embedding.weight"](self.side**2, self.width)
        return self.embed(pixels, w) + ops.take(table, position)

    def raster(self, patches: Patches) -> Node:
        """Each patch's place in the table, for pictures of the tower's own size."""
        return (patches.y * self.side + patches.x).after(patches.fixed(self.side * self.patch))

    def normed_blocks(self, x: Node, w: Weights) -> Node:
        """All the blocks, and the last norm."""
        return layer_norm(self.blocks(x, w, self.depth), w["post_layernorm"], self.eps)
