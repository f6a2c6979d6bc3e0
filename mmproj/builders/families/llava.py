"""LLaVA 1.5: a late block of CLIP on a centre crop, through a two-layer projector."""

import torch
from torch import Tensor

from mmproj.builders.builder import Builder
from mmproj.builders.family import Encoder, Family, lm_width, token_id
from mmproj.builders.layers import activation, layer_norm, mlp, rows_of
from mmproj.builders.layers.patches import CLIP_MEAN, CLIP_STD, Patches, resize_filter
from mmproj.builders.towers.vit import SPELLINGS, Vit
from mmproj.hir import Node, ops
from mmproj.spec.config import Config
from mmproj.spec.dialect import Dialect, Placeholder, Speller
from mmproj.spec.embedding import Embedding
from mmproj.spec.geometry import Cut, Cutter, View
from mmproj.spec.handoff import Handoff


def _tower(config: Config) -> Vit:
    settings = config.model.section("vision_config")
    settings.require(model_type="clip_vision_model")
    return Vit.read(settings, width=768, heads=12, patch=32, act="quick_gelu", eps=1e-5)


def vision(config: Config, g: Builder) -> Node:
    tower, w = _tower(config), g.weights("vision_tower.vision_model")
    config.model.require(vision_feature_select_strategy="default")
    depths = {layer: layer % (tower.depth + 1) for layer in range(-tower.depth - 1, tower.depth + 1)}
    patches = Patches(g, tower.patch)

    # Each picture gains a first row of zeros, which the table then turns into the class token.
    x = tower.embed(patches.pixels(config.image, CLIP_MEAN, CLIP_STD), w, bias=False)
    place = ops.positions(patches.lengths + 1)
    source = ops.spread(ops.starts(patches.lengths), patches.lengths + 1) + ops.clamp(place - 1, low=0)
    x = ops.take(x, source) * ops.clamp(place, high=1).to(torch.float32).reshape(-1, 1)
    table = w["embeddings.position_embedding.weight"](tower.side**2 + 1, tower.width)
    first = ops.narrow(table, 0, 0, 1) + w["embeddings.class_embedding"](tower.width)
    table = ops.concat(0, first, ops.narrow(table, 0, 1, tower.side**2))
    x = x + ops.take(table, place).after(patches.fixed(tower.image))

    x = layer_norm(x, w["pre_layrnorm"], tower.eps)
    x = tower.blocks(x, w, depth=config.model.choice("vision_feature_layer", -2, depths))
    x = g.output("features", rows_of(x, patches.lengths, first=1))

    w, width = g.weights("multi_modal_projector"), lm_width(config, 4096)
    act = activation(config.model, "projector_hidden_act", "gelu")
    return mlp(x, w["linear_1"], w["linear_2"], width, width, act, config.model.get("multimodal_projector_bias", True))


def cutter(config: Config) -> Cutter:
    settings, side, filter = config.image, _tower(config).image, resize_filter(config.image, 3)
    settings.require(do_center_crop=True, do_pad=False)
    settings.section("crop_size").require(height=side, width=side)
    settings.section("size").require(shortest_edge=side, longest_edge=None, height=None, width=None)

    def cut(picture: View) -> Cut:
        height, width = (int(side * edge / min(picture.size)) for edge in picture.size)
        return Cut((picture.resize(height, width, filter).crop((height - side) // 2, (width - side) // 2, side, side),))

    return cut


class _Handoff(Handoff):
    def vllm_item(self, embedding: Embedding) -> Tensor:
        return embedding.tensor.cpu()


def dialect(config: Config, spell: Speller) -> Dialect:
    return Dialect({"image": Placeholder(token_id(config, "image", 32_000))}, _Handoff())


FAMILY = Family(image=Encoder(vision, cutter, "vision_config"), dialect=dialect, spellings=SPELLINGS)
