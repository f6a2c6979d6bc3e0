"""Gemma 3: SigLIP on a square picture, average-pooled to a fixed count of tokens."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from mmproj.builders.builder import Builder
from mmproj.builders.family import Encoder, Family, lm_width, token_id
from mmproj.builders.layers.patches import resize_filter
from mmproj.builders.towers.vit import SPELLINGS, Vit
from mmproj.hir import Node, ops
from mmproj.spec.config import Config
from mmproj.spec.dialect import Dialect, Phrase, Placeholder, Speller
from mmproj.spec.embedding import Embedding
from mmproj.spec.geometry import Cut, Cutter, View, rule
from mmproj.spec.handoff import Handoff, LookUp

CROP_OPTIONS = ("pan_and_scan_min_crop_size", "pan_and_scan_max_num_crops", "pan_and_scan_min_ratio_to_activate")


def _tower(config: Config) -> Vit:
    settings = config.model.section("vision_config")
    return Vit.read(settings, width=768, heads=12, patch=16, act="gelu_pytorch_tanh", eps=1e-6)


def vision(config: Config, g: Builder) -> Node:
    tower, w = _tower(config), g.weights("vision_tower.vision_model")
    pool, left_over = divmod(tower.side, math.isqrt(config.model.positive("mm_tokens_per_image", 256)))
    if left_over:
        raise config.model.refusal("mm_tokens_per_image", f"{tower.side}x{tower.side} patches do not pool to it")
    patches = tower.patches(g, merge=pool)

    x = tower.normed_blocks(tower.siglip_stem(patches.pixels(config.image), tower.raster(patches), w), w)
    g.features(patches.in_picture_order(x), patches.grid)

    w = g.weights("multi_modal_projector")
    x = ops.reduce(x.reshape(-1, pool**2, x.width), 1, "mean").to(torch.float32)
    x = ops.rms_norm(x, tower.eps, w["mm_soft_emb_norm.weight"](x.width) + 1)
    x = ops.linear(x, w["mm_input_projection_weight"](x.width, lm_width(config, 2304)).permute(1, 0))
    return g.tokens(x, patches.block_grid)


def cutter(config: Config) -> Cutter:
    settings, tower, filter = config.image, _tower(config), resize_filter(config.image, 2)
    settings.section("size").require(height=tower.image, width=tower.image)
    scanning, covered = settings.get("do_pan_and_scan", False), tower.side * tower.patch
    smallest, most = settings.positive(CROP_OPTIONS[0], 256), settings.positive(CROP_OPTIONS[1], 4)
    ratio = settings.positive(CROP_OPTIONS[2], 1.2)
    if not scanning and (idle := settings.options.intersection(CROP_OPTIONS)):
        raise settings.refusal(min(idle), "it has no effect without do_pan_and_scan=True")

    def tiles(picture: View) -> tuple[int, int]:
        long, short = max(picture.size), min(picture.size)
        count = min(max(min(math.floor(long / short + 0.5), long // smallest), 2), most)
        if not scanning or long / short < ratio or min(math.ceil(long / count), short) < smallest:
            return 0, 0
        return (1, count) if picture.width == long else (count, 1)

    def square(view: View) -> View:
        return view.resize(tower.image, tower.image, filter).crop(0, 0, covered, covered)

    def cut(picture: View) -> Cut:
        rows, columns = tiles(picture)
        height, width = math.ceil(picture.height / max(rows, 1)), math.ceil(picture.width / max(columns, 1))
        crops = (picture.crop(y * height, x * width, height, width) for y in range(rows) for x in range(columns))
        return Cut({"whole": [square(picture)], "tile": list(map(square, crops))}, (rows, columns))

    cropping = dict(zip(CROP_OPTIONS, (smallest, most, ratio), strict=True)) if scanning else {}
    sizing = {"filter": filter, "side": tower.image, "do_pan_and_scan": scanning, **cropping}
    return Cutter(cut, sizing, rule("pan_and_scan" if scanning else "stretch", side=tower.image, kept=covered))


def scaled(rows: Tensor) -> Tensor:
    """Gemma multiplies what it looks up by the root of its width, which it first rounds to the same dtype."""
    return rows * rows.new_tensor(rows.shape[-1] ** 0.5)


class _Handoff(Handoff):
    def pooled(self, embeddings: Sequence[Embedding]) -> Tensor:
        return torch.cat([each.by_piece for each in embeddings])

    def token_inputs(self, token_types: Tensor) -> dict[str, Tensor]:
        return {"token_type_ids": token_types}

    def text_embeddings(self, look_up: LookUp, ids: Tensor) -> Tensor:
        return scaled(look_up(self.tables, ids))


def dialect(config: Config, spell: Speller) -> Dialect:
    start, end = spell(token_id(config, "boi", 255_999)), spell(token_id(config, "eoi", 256_000))

    def image(embedding: Embedding) -> Phrase:
        crops = math.prod(embedding.tiles)
        one: Phrase = [f"\n\n{start}", len(embedding) // (crops + 1), f"{end}\n\n"]
        if not crops:
            return one
        lead_in: list[str | int] = [
            "Here is the original image ",
            *one,
            " and here are some crops to help you see better",
        ]
        return lead_in + [" ", *one] * crops

    token, stated = token_id(config, "image", 262_144), rule("gemma3", start=start, end=end)
    return Dialect({"image": Placeholder(token, image, marker=start, rule=stated)}, _Handoff())


FAMILY = Family(
    ("gemma3",),
    image=Encoder(vision, cutter, "vision_config", ("do_pan_and_scan", *CROP_OPTIONS)),
    dialect=dialect,
    spellings=SPELLINGS,
)
