"""The vision transformer of CLIP and SigLIP."""

from functools import partial
from typing import NamedTuple

from mmproj.builders.builder import Weights
from mmproj.builders.layers import Block, activation, layer_norm, plain_mlp, self_attention
from mmproj.hir import Node, Op, ops
from mmproj.spec.config import Settings

# For families that publish it as vision_tower.vision_model.
SPELLINGS = (
    ("", "model."),
    ("vision_tower.vision_model.", "vision_tower."),
    ("vision_tower.vision_model.", "model.vision_tower."),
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

    def siglip(self, pixels: Node, position: Node, w: Weights) -> Node:
        table = w["embeddings.position_embedding.weight"](self.side**2, self.width)
        x = self.blocks(self.embed(pixels, w) + ops.take(table, position), w, self.depth)
        return layer_norm(x, w["post_layernorm"], self.eps)
