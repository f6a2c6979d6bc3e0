"""The vision transformer of CLIP and SigLIP."""

from functools import partial
from typing import NamedTuple

from mmproj.builders.builder import Builder, Weights
from mmproj.builders.layers import (
    Block,
    Tables,
    activation,
    convolution,
    layer_norm,
    plain_mlp,
    self_attention,
    with_first_row,
)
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
    def read(
        settings: Settings,
        *,
        width: int,
        heads: int,
        patch: int,
        act: str,
        eps: float,
        hidden: int = 3072,
        depth: int = 12,
        image: int = 224,
    ) -> "Vit":
        """The keywords are the defaults in which the families differ."""
        settings.require(num_channels=3)
        return Vit(
            settings.positive("hidden_size", width),
            settings.positive("intermediate_size", hidden),
            settings.positive("num_hidden_layers", depth),
            settings.positive("num_attention_heads", heads),
            square(settings, "image_size", image),
            square(settings, "patch_size", patch),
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
        return convolution(pixels, w["embeddings.patch_embedding"], self.width, self.patch, bias)

    def block(self, segments: Node, tables: Tables | None = None) -> Block:
        return Block(
            partial(layer_norm, eps=self.eps),
            lambda x, w: self_attention(x, w["self_attn"], self.heads, segments, tables=tables),
            plain_mlp(self.hidden, self.act),
            ("layer_norm1", "layer_norm2"),
        )

    def blocks(self, x: Node, w: Weights, depth: int, tables: Tables | None = None) -> Node:
        block = self.block(x.lengths, tables)
        for number in range(depth):
            x = block(x, w["encoder.layers"][number])
        return x

    def behind_class_token(self, patches: Patches, x: Node, token: Node, table: Node) -> Node:
        """Embedded patches behind that token, and all with their positions. The table's first row is the token's."""
        return with_first_row(x + ops.take(table, self.raster(patches) + 1), token + ops.narrow(table, 0, 0, 1))

    def clip_stem(self, patches: Patches, pixels: Node, w: Weights) -> Node:
        table = w["embeddings.position_embedding.weight"](self.side**2 + 1, self.width)
        x, token = self.embed(pixels, w, bias=False), w["embeddings.class_embedding"](self.width)
        return layer_norm(self.behind_class_token(patches, x, token, table), w["pre_layrnorm"], self.eps)

    def siglip_stem(self, pixels: Node, position: Node, w: Weights) -> Node:
        table = w["embeddings.position_embedding.weight"](self.side**2, self.width)
        return self.embed(pixels, w) + ops.take(table, position)

    def raster(self, patches: Patches) -> Node:
        """Each patch's place in the table, for pictures of the tower's own size."""
        return (patches.y * self.side + patches.x).after(patches.fixed(self.side * self.patch))

    def normed_blocks(self, x: Node, w: Weights, tables: Tables | None = None) -> Node:
        """All the blocks, and the last norm."""
        return layer_norm(self.blocks(x, w, self.depth, tables), w["post_layernorm"], self.eps)


def siglip(settings: Settings) -> Vit:
    """With SigLIP's own defaults."""
    return Vit.read(settings, width=768, heads=12, patch=16, act="gelu_pytorch_tanh", eps=1e-6)


def square(settings: Settings, key: str, default: int) -> int:
    """The side of a square, which a config may give as a height and a width."""
    if not isinstance(settings.values.get(key), list):
        return settings.positive(key, default)
    if len(sides := settings.get(key, (default,))) != 2 or not 0 < min(sides) == max(sides):
        raise settings.refusal(key, "mmproj implements only squares")
    return sides[0]


def tapped_depths(model: Settings, depth: int, default: int, most: int | None = None) -> tuple[int, ...]:
    """After how many of a tower's blocks the projector takes its rows, for each of at most `most` places."""
    key = "vision_feature_layer"
    layers = model.get(key, (default,)) if isinstance(model.values.get(key), list) else (model.get(key, default),)
    if not layers or not all(-depth - 1 <= each <= depth for each in layers):
        raise model.refusal(key, f"the tower has {depth} blocks")
    if most is not None and len(layers) > most:
        raise model.refusal(key, f"this projector takes {most}")
    return tuple(each % (depth + 1) for each in layers)
