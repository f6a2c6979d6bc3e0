"""Llama 4: a rotary ViT with a class token, over a padded picture's tiles and a thumbnail."""

import math

import numpy as np
import torch

from mmproj.builders.builder import Builder, Weights
from mmproj.builders.family import Encoder, Family, lm_width, token_id
from mmproj.builders.layers import (
    Block,
    attend,
    gelu,
    layer_norm,
    linear,
    mlp,
    paired_heads,
    plain_mlp,
    rope_theta,
    rows_of,
    split_heads,
    with_first_row,
)
from mmproj.builders.layers.patches import HALF, Patches, per_channel, resize_filter
from mmproj.builders.sizing import MOST_TILES, Pair, tilings
from mmproj.builders.towers.vit import Vit
from mmproj.hir import Node, ops
from mmproj.spec.config import Config, Settings
from mmproj.spec.dialect import Dialect, Phrase, Placeholder, Speller
from mmproj.spec.embedding import Embedding
from mmproj.spec.geometry import Cut, Cutter, View, rule
from mmproj.spec.handoff import PiecesHandoff

OPTIONS = "max_patches", "resize_to_max_canvas"


def _tower(config: Config) -> Vit:
    settings = config.model.section("vision_config")
    settings.require(hidden_act="gelu", norm_eps=1e-5)
    return Vit.read(settings, width=768, heads=16, patch=14, act="gelu", eps=1e-5, hidden=5632, depth=34, image=448)


def _pixels(g: Builder, settings: Settings, patches: Patches) -> Node:
    """Its processor normalises in bfloat16, as in training. A table of each channel's 256 values rounds alike."""
    settings.require(do_rescale=True, do_normalize=True, rescale_factor=1 / 255)
    mean, std = (per_channel(settings, key, HALF).tolist() for key in ("image_mean", "image_std"))
    g.depends_on(pixel_mean=mean, pixel_std=std)
    levels = torch.arange(256, dtype=torch.bfloat16, device="cpu")[:, None] * (1 / 255)
    table = g.constant("pixel_values", ((levels - levels.new_tensor(mean)) / levels.new_tensor(std)).float().numpy())
    x = patches.levels().to(torch.int64)
    return ops.take(table.reshape(-1), 3 * x + ops.arange(x.width) % 3)


def vision(config: Config, g: Builder) -> Node:
    vit, settings, w = _tower(config), config.model.section("vision_config"), g.weights("vision_model")
    patches = vit.patches(g, merge=settings.choice("pixel_shuffle_ratio", 0.5, {1.0: 1, 0.5: 2, 0.25: 4}))
    g.depends_on(rope_theta=(theta := rope_theta(settings, 1e4)))

    x = _pixels(g, config.image, patches)
    kernel = w["patch_embedding.linear.weight"](vit.width, x.width).reshape(-1, 3, vit.patch**2).permute(0, 2, 1)
    table = w["positional_embedding_vlm"](vit.side**2 + 1, vit.width)
    x = ops.linear(x, kernel.reshape(-1, x.width)) + ops.take(table, vit.raster(patches))
    # The model has its class token last, and attention does not mind. That token is not turned.
    x = with_first_row(x, w["class_embedding"](vit.width) + ops.narrow(table, 0, vit.side**2, 1))
    column, row = (with_first_row(place.reshape(-1, 1) + 1, 0) for place in (patches.x, patches.y))
    tables = patches.rotary((column, row), vit.width // vit.heads // 4, theta)

    def attention(x: Node, w: Weights) -> Node:
        layers = (w[f"self_attn.{name}_proj"] for name in "qk")
        q, k = (paired_heads(x, own["weight"](x.width, x.width), own["bias"](x.width), vit.heads) for own in layers)
        v = split_heads(linear(x, w["self_attn.v_proj"], x.width), vit.heads)
        return linear(attend(q, k, v, x.lengths, tables=tables), w["self_attn.o_proj"], x.width)

    block = Block(layer_norm, attention, plain_mlp(vit.hidden, gelu), ("input_layernorm", "post_attention_layernorm"))
    x = layer_norm(x, w["layernorm_pre"])
    for number in range(vit.depth):
        x = block(x, w["model.layers"][number])
    x = layer_norm(rows_of(x, patches.lengths, first=1), w["layernorm_post"])
    g.features(patches.in_picture_order(x), patches.grid)

    hidden, width = (settings.positive(f"projector_{end}_dim", 4096) for end in ("input", "output"))
    x, w = x.reshape(-1, patches.merge**2 * x.width), w["vision_adapter.mlp"]
    x = gelu(mlp(x, w["fc1"], w["fc2"], hidden, width, gelu, bias=False))
    x = linear(x, g.weights("multi_modal_projector.linear_1"), lm_width(config, 5120), bias=False)
    return g.tokens(x, patches.block_grid)


def cutter(config: Config) -> Cutter:
    settings, tile, filter = config.image, _tower(config).image, resize_filter(config.image, 2)
    settings.section("size").require(height=tile, width=tile)
    most, fills = settings.positive(OPTIONS[0], 16), settings.get(OPTIONS[1], False)
    if most > MOST_TILES:
        raise settings.refusal(OPTIONS[0], f"the most is {MOST_TILES}")
    canvases = [(rows * tile, columns * tile) for rows, columns in tilings(1, most)]

    def cut(picture: View) -> Cut:
        def misfit(canvas: Pair) -> tuple[float, ...]:
            """In float32, as its processor finds it."""
            scale = float(min(np.divide(canvas, picture.size, dtype=np.float32)))
            return (0, -scale if fills else scale, math.prod(canvas)) if scale >= 1 else (1, -scale, math.prod(canvas))

        height, width = canvas = min(canvases, key=misfit)
        if not fills:  # a picture grows to one tile at the most
            height, width = min(max(picture.height, tile), height), min(max(picture.width, tile), width)
        if width / picture.width < height / picture.height:
            height = min(math.floor(picture.height * (width / picture.width)), height)
        else:
            width = min(math.floor(picture.width * (height / picture.height)), width)
        tiles = picture.resize(max(height, 1), max(width, 1), filter).pad(*canvas, centred=False).tiles(tile)
        if len(tiles) == 1:
            return Cut({"whole": tiles})
        return Cut(
            {"tile": tiles, "whole": [picture.resize(tile, tile, filter)]}, (canvas[0] // tile, canvas[1] // tile)
        )

    sizing = {OPTIONS[0]: most, OPTIONS[1]: fills, "filter": filter}
    return Cutter(cut, sizing, rule("canvas", side=tile, canvases=canvases))


def _phrase(embedding: Embedding) -> Phrase:
    (*tiles, whole), parts = embedding.pieces, list[str | int]()
    for number, tile in enumerate(tiles, 1):
        parts += [tile.tokens, "<|tile_x_separator|>" if number % embedding.tiles[1] else "<|tile_y_separator|>"]
    return ["<|image_start|>", *parts, "<|image|>", whole.tokens, "<|image_end|>"]


def dialect(config: Config, spell: Speller) -> Dialect:
    image = Placeholder(token_id(config, "image", 200_092), _phrase, "<|image|>", rule=rule("llama4"))
    return Dialect({"image": image}, PiecesHandoff())


FAMILY = Family(("llama4",), image=Encoder(vision, cutter, "vision_config", OPTIONS), dialect=dialect)
