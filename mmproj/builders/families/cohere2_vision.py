"""Command A Vision: SigLIP over tiles and a thumbnail, with blocks of patches joined by a gated MLP."""

import math

from mmproj.builders.builder import Builder
from mmproj.builders.family import Encoder, Family, lm_width, token_id
from mmproj.builders.layers import linear
from mmproj.builders.layers.patches import CLIP_MEAN, CLIP_STD
from mmproj.builders.sizing import Pair, Tilings, tiler
from mmproj.builders.towers.vit import siglip
from mmproj.hir import Node, ops
from mmproj.spec.config import Config
from mmproj.spec.dialect import Dialect, Phrase, Placeholder, Speller
from mmproj.spec.embedding import Embedding
from mmproj.spec.geometry import Cutter, View, rule
from mmproj.spec.handoff import PiecesHandoff


def vision(config: Config, g: Builder) -> Node:
    vit, w = siglip(config.model.section("vision_config")), g.weights("model.vision_tower.vision_model")
    patches = vit.patches(g, merge=config.model.positive("downsample_factor", 2))
    x = vit.siglip_stem(patches.pixels(config.image, CLIP_MEAN, CLIP_STD), vit.raster(patches), w)
    x = vit.normed_blocks(x, w)
    g.features(patches.in_picture_order(x), patches.grid)

    x, w = x.reshape(-1, patches.merge**2 * x.width), g.weights("model.multi_modal_projector")
    half = config.model.positive("alignment_intermediate_size", 36_864) // 2
    both = w["linear_1.weight"](2 * half, x.width), w["linear_1.bias"](2 * half)
    up, gate = (ops.linear(x, *(ops.narrow(each, 0, start, half) for each in both)) for start in (0, half))
    return g.tokens(linear(ops.silu(gate) * up, w["linear_2"], lm_width(config, 8192)), patches.block_grid)


def cutter(config: Config) -> Cutter:
    settings, tile = config.image, siglip(config.model.section("vision_config")).image

    def choose(picture: View, choices: Tilings) -> Pair:
        """The fewest tiles that need the least growth, or failing that, the least shrinking."""

        def misfit(tiling: Pair) -> tuple[float, ...]:
            scale = min(tiling[0] * tile / picture.width, tiling[1] * tile / picture.height)
            return scale < 1, abs(scale - 1), math.prod(tiling)

        columns, rows = min(choices, key=misfit)
        return rows, columns

    splits, most = settings.get("crop_to_patches", True), settings.positive("max_patches", 12)
    return tiler(settings, tile, splits, 1, most, choose, "fitting_tiles")


def _phrase(embedding: Embedding) -> Phrase:
    lines: list[Phrase] = [(piece.tokens, "<|IMG_LINE_BREAK|>") for piece in embedding.pieces]
    return ["<|START_OF_IMG|>", *(part for line in lines for part in line), "<|END_OF_IMG|>"]


def dialect(config: Config, spell: Speller) -> Dialect:
    image = Placeholder(token_id(config, "image", 255_036), _phrase, rule=rule("cohere"))
    return Dialect({"image": image}, PiecesHandoff())


FAMILY = Family(
    ("cohere2_vision",),
    image=Encoder(vision, cutter, "vision_config", ("crop_to_patches", "max_patches")),
    dialect=dialect,
    spellings=({".vision_model.": "."},),
)
