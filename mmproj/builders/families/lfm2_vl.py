"""LFM2-VL: SigLIP 2 on a picture at its own shape, after tiles if it is large, with blocks of patches joined."""

import math
from typing import Any

from mmproj.builders.builder import Builder
from mmproj.builders.family import Encoder, Family, lm_width, token_id
from mmproj.builders.layers import activation, layer_norm, linear, mlp
from mmproj.builders.layers.patches import resize_filter
from mmproj.builders.layers.resampling import tent, weighted
from mmproj.builders.sizing import closest_tiling, tilings, within_area
from mmproj.builders.towers.vit import Vit, siglip
from mmproj.hir import Node
from mmproj.spec.config import Config
from mmproj.spec.dialect import Dialect, Phrase, Placeholder, Speller, add_nothing
from mmproj.spec.embedding import Embedding
from mmproj.spec.geometry import Cut, Cutter, View, rule
from mmproj.spec.handoff import Handoff

OPTIONS = "do_image_splitting", "use_thumbnail", "min_tiles", "max_tiles", "min_image_tokens", "max_image_tokens"
MOST_TILES = 100
"""The tokenizer has markers for ten rows of ten."""


def _tower(config: Config) -> tuple[Vit, int]:
    """With how many patches a side make a token."""
    settings = config.model.section("vision_config")
    settings.require(model_type="siglip2_vision_model")
    vit = siglip(settings)
    side = math.isqrt(settings.positive("num_patches", 256))
    return vit._replace(image=side * vit.patch), config.model.positive("downsample_factor", 2)


def vision(config: Config, g: Builder) -> Node:
    model, (vit, merge), w = config.model, _tower(config), g.weights("model.vision_tower.vision_model")
    patches, act = vit.patches(g, merge), activation(model, "projector_hidden_act", "gelu")
    g.depends_on(projector_act=act.name)

    rows = tent(patches.y, patches.each(patches.rows), vit.side)
    columns = tent(patches.x, patches.each(patches.columns), vit.side)
    positions = weighted(w["embeddings.position_embedding.weight"](vit.side**2, vit.width), rows, columns)
    x = vit.normed_blocks(
        linear(patches.pixels(config.image), w["embeddings.patch_embedding"], vit.width) + positions, w
    )
    g.features(patches.in_picture_order(x), patches.grid)

    x, w = x.reshape(-1, merge**2 * vit.width), g.weights("model.multi_modal_projector")
    if model.get("projector_use_layernorm", True):
        x = layer_norm(x, w["layer_norm"])
    hidden, bias = model.positive("projector_hidden_size", 2560), model.get("projector_bias", True)
    return g.tokens(mlp(x, w["linear_1"], w["linear_2"], hidden, lm_width(config, 2560), act, bias), patches.block_grid)


def cutter(config: Config) -> Cutter:
    settings, (vit, merge) = config.image, _tower(config)
    settings.require(encoder_patch_size=vit.patch, downsample_factor=merge)
    splitting, has_thumbnail = settings.get("do_image_splitting", True), settings.get("use_thumbnail", True)
    tiles = settings.positive("min_tiles", 2), settings.positive("max_tiles", 10)
    tokens = settings.positive("min_image_tokens", 64), settings.positive("max_image_tokens", 256)
    tile, tolerance = settings.positive("tile_size", 512), settings.positive("max_pixels_tolerance", 2.0)
    # Its processor resizes whatever do_resize says.
    token, filter = vit.patch * merge, resize_filter(settings.updated({"do_resize": True}), 2)
    if splitting and not tiles[0] <= tiles[1] <= MOST_TILES:
        raise settings.refusal("max_tiles", f"it must be from min_tiles, which is {tiles[0]}, to {MOST_TILES}")
    if tokens[0] > tokens[1]:
        raise settings.refusal("max_image_tokens", f"it is below min_image_tokens, which is {tokens[0]}")
    if tile % token:
        raise settings.refusal("tile_size", f"it must be a multiple of {token}")
    least, most = (count * token**2 for count in tokens)
    choices = list(set(tilings(*tiles))) if splitting else []  # ties break in a set's order

    def cut(picture: View) -> Cut:
        whole = picture.resize(*within_area(picture.size, token, least, most, fewest=1), filter)
        area = math.prod(max(round(side / token) * token, vit.patch) for side in picture.size)
        if not splitting or tiles == (1, 1) or area <= most * tolerance:
            return Cut({"whole": [whole]})
        rows, columns = closest_tiling(picture, tile, choices)
        views = picture.resize(rows * tile, columns * tile, filter).tiles(tile)
        if len(views) == 1:
            return Cut({"whole": views})
        return Cut({"tile": views, "whole": [whole] * has_thumbnail}, (rows, columns))

    sizing: dict[str, Any] = dict(zip(OPTIONS, (splitting, has_thumbnail, *tiles, *tokens), strict=True))
    sizing |= {"tile_size": tile, "max_pixels_tolerance": tolerance, "filter": filter}
    return Cutter(cut, sizing, rule("area_or_tiles", unit=token, patch=vit.patch, tilings=choices))


def _phrase(embedding: Embedding) -> Phrase:
    columns, parts = embedding.tiles[1], list[str | int]()
    for number, piece in enumerate(embedding.pieces):
        if piece.role == "tile":
            parts.append(f"<|img_row_{number // columns + 1}_col_{number % columns + 1}|>")
        elif columns:
            parts.append("<|img_thumbnail|>")
        parts.append(piece.tokens)
    return ["<|image_start|>", *parts, "<|image_end|>"]


def dialect(config: Config, spell: Speller) -> Dialect:
    image = Placeholder(token_id(config, "image", 396), _phrase, rule=rule("lfm2"))
    return Dialect({"image": image}, Handoff(), adjust_tokenizer=add_nothing)


FAMILY = Family(
    ("lfm2_vl",),
    image=Encoder(vision, cutter, "vision_config", OPTIONS),
    dialect=dialect,
    spellings=({".vision_model.": "."},),
)
