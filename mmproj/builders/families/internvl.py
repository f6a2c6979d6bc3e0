"""InternVL: a ViT with a class token and scaled layers, over tiles and a thumbnail, with blocks of patches joined."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from mmproj.builders.builder import Builder, Weights
from mmproj.builders.family import Encoder, Family, lm_width, token_id
from mmproj.builders.layers import (
    Block,
    activation,
    attend,
    convolution,
    layer_norm,
    linear,
    mlp,
    plain_mlp,
    projections,
    rms_norm,
    rows_of,
    split_heads,
)
from mmproj.builders.layers.blocks import Layer
from mmproj.builders.layers.patches import CLIP_MEAN, CLIP_STD, resize_filter
from mmproj.builders.sizing import Pair, Tilings, closest_tiling, tiler
from mmproj.builders.towers.vit import Vit, tapped_depths
from mmproj.hir import Node
from mmproj.spec.config import Config
from mmproj.spec.dialect import Dialect, Phrase, Placeholder, Speller
from mmproj.spec.embedding import Embedding
from mmproj.spec.geometry import Cutter, Sampler, View, rule
from mmproj.spec.handoff import PiecesHandoff
from mmproj.spec.stock import Stock

OPTIONS = "crop_to_patches", "min_patches", "max_patches"


def _tower(config: Config) -> Vit:
    settings = config.model.section("vision_config")
    settings.require(use_absolute_position_embeddings=True, use_mean_pooling=True)
    return Vit.read(settings, width=1024, heads=16, patch=14, act="gelu", eps=1e-6, hidden=4096, depth=24, image=448)


def _block(config: Config, vit: Vit) -> Block:
    settings = config.model.section("vision_config")
    norm = settings.choice("norm_type", "layer_norm", dict[str, Any](layer_norm=layer_norm, rms_norm=rms_norm))

    def attention(x: Node, w: Weights) -> Node:
        q, k, v = projections(x, w["attention"], "qkv" if settings.get("attention_bias", False) else "")
        if settings.get("use_qk_norm", False):  # over all heads at once
            q, k = rms_norm(q, w["attention.q_norm"]), rms_norm(k, w["attention.k_norm"])
        q, k, v = (split_heads(each, vit.heads) for each in (q, k, v))
        return linear(attend(q, k, v, x.lengths), w["attention.projection_layer"], x.width)

    def scaled(layer: Layer, name: str) -> Layer:
        return lambda x, w: layer(x, w) * w[name](x.width)

    layers = scaled(attention, "lambda_1"), scaled(plain_mlp(vit.hidden, vit.act), "lambda_2")
    return Block(partial(norm, eps=vit.eps), *layers, ("layernorm_before", "layernorm_after"))


def vision(config: Config, g: Builder, video: bool = False) -> Node:
    model, vit, w = config.model, _tower(config), g.weights("vision_tower.embeddings")
    model.require(vision_feature_select_strategy="default")
    patches = vit.patches(g, merge=model.choice("downsample_ratio", 0.5, {1.0: 1, 0.5: 2, 0.25: 4}))
    act = activation(model, "projector_hidden_act", "gelu")
    g.depends_on(projector_act=act.name)

    pixels = patches.pixels(config.video if video else config.image, CLIP_MEAN, CLIP_STD)
    x = convolution(pixels, w["patch_embeddings.projection"], vit.width, vit.patch)
    token, table = w["cls_token"](1, 1, vit.width), w["position_embeddings"](1, vit.side**2 + 1, vit.width)
    x = vit.behind_class_token(patches, x, token.reshape(-1), table.reshape(-1, vit.width))
    block, (depth,) = _block(config, vit), tapped_depths(model, vit.depth, -1, most=1)
    for number in range(depth):
        x = block(x, g.weights("vision_tower.encoder.layer")[number])
    x = rows_of(x, patches.lengths, first=1)
    g.features(patches.in_picture_order(x), patches.grid)

    w, width = g.weights("multi_modal_projector"), lm_width(config, 4096)
    x = layer_norm(x.reshape(-1, patches.merge**2 * x.width), w["layer_norm"])
    return g.tokens(mlp(x, w["linear_1"], w["linear_2"], width, width, act), patches.block_grid)


def _splits(config: Config) -> bool:
    """Its processor tiles whatever the file says."""
    return OPTIONS[0] not in config.image.options or config.image.get(OPTIONS[0], True)


def cutter(config: Config) -> Cutter:
    settings, tile = config.image, _tower(config).image
    least, most = settings.positive("min_patches", 1), settings.positive("max_patches", 12)

    def choose(picture: View, choices: Tilings) -> Pair:
        return closest_tiling(picture, tile, choices)

    return tiler(settings, tile, _splits(config), least, most, choose, "closest_tiles")


def sampler(config: Config) -> Sampler:
    settings, tile, filter = config.video, _tower(config).image, resize_filter(config.video, 3)
    # A file may hold 384, its class's default, on which the model cannot run. Frames take the tower's size.
    for side in ("height", "width"):
        settings.section("size").choice(side, tile, {tile: None, 384: None})
    settings.require(fps=None, initial_shift=True, do_center_crop=False)
    most = settings.positive("num_frames", 32)  # transformers takes all, unless it is given a count

    def pick(frames: int, duration: float) -> list[int]:
        """The middle frame of each of equal stretches. Its processor rounds to float32 on the way."""
        step = frames / min(most, frames)
        return [int(np.float32(step / 2 + number * step)) for number in range(min(most, frames))]

    sizing, rules = {"num_frames": most, "filter": filter}, (rule("middles"), rule("stretch", side=tile, kept=tile))
    return Sampler(pick, lambda frame, count: frame.resize(tile, tile, filter), sizing, rules=rules)


class _Stock(Stock):
    def inputs(self, items: Sequence[Any], **settings: Any) -> Mapping[str, Any]:
        if self.modality == "image":
            return super().inputs(items, crop_to_patches=_splits(self.config), **settings)
        size = dict.fromkeys(["height", "width"], _tower(self.config).image)
        return {"pixel_values": super().inputs(items, size=size, **settings)["pixel_values_videos"].flatten(0, 1)}


def dialect(config: Config, spell: Speller) -> Dialect:
    def video(embedding: Embedding) -> Phrase:
        parts: list[str | int] = []
        for number, frame in enumerate(embedding.pieces, 1):
            parts += ["\n" * (number > 1) + f"Frame{number}: <img>", frame.tokens, "</img>"]
        return parts

    token = token_id(config, "image", 151_667)
    image = Placeholder(token, lambda embedding: ["<img>", len(embedding), "</img>"])
    numbered = Placeholder(token, video, marker="<video>", rule=rule("internvl_video"))
    return Dialect({"image": image, "video": numbered}, PiecesHandoff())


FAMILY = Family(
    ("internvl",),
    image=Encoder(vision, cutter, "vision_config", OPTIONS, _Stock),
    video=Encoder(partial(vision, video=True), sampler, "vision_config", ("num_frames",), _Stock),
    dialect=dialect,
    spellings=({"^": "model."},),
)
