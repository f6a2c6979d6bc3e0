"""Pixtral, Mistral 3 and LightOnOCR: a rotary ViT on a picture at its own size, whose tokens stand in lines."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from mmproj.builders.builder import Builder, Weights
from mmproj.builders.family import Encoder, Family, lm_width, token_id
from mmproj.builders.layers import (
    Block,
    activation,
    convolution,
    gated_mlp,
    linear,
    mlp,
    rms_norm,
    rope_theta,
    self_attention,
)
from mmproj.builders.layers.patches import CLIP_MEAN, CLIP_STD, Patches, resize_filter
from mmproj.builders.towers.vit import Vit, tapped_depths
from mmproj.hir import Node, ops
from mmproj.spec.config import Config
from mmproj.spec.dialect import Dialect, Phrase, Placeholder, Speller
from mmproj.spec.embedding import Embedding
from mmproj.spec.geometry import Cutter, View, rule
from mmproj.spec.handoff import Handoff
from mmproj.spec.stock import Stock


class _Names(NamedTuple):
    tower: str
    projector: str


_MISTRAL = _Names("vision_tower", "multi_modal_projector")
_LIGHTON = _Names("model.vision_encoder", "model.vision_projection")


def _tower(config: Config) -> tuple[Vit, int]:
    """With how many patches a side make a token."""
    settings = config.model.section("vision_config")
    settings.require(model_type="pixtral")
    vit = Vit.read(settings, width=1024, heads=16, patch=16, act="gelu", eps=1e-5, hidden=4096, depth=24, image=1024)
    return vit, 1 if config.model_type == "llava" else config.model.positive("spatial_merge_size", 2)


def _features(config: Config, g: Builder, w: Weights, layer: int) -> tuple[Node, Patches]:
    (vit, merge), theta = _tower(config), rope_theta(config.model.section("vision_config"), 1e4)
    patches, (depth,) = vit.patches(g, merge), tapped_depths(config.model, vit.depth, layer, most=1)
    g.depends_on(rope_theta=theta)

    norm = partial(rms_norm, eps=1e-5)
    x = convolution(patches.pixels(config.image, CLIP_MEAN, CLIP_STD), w["patch_conv"], vit.width, vit.patch, False)
    x = norm(x, w["ln_pre"])
    # Rows and columns take turns at the rates that a whole head would have.
    tables = patches.rotary((patches.y, patches.x), vit.width // vit.heads // 4, theta, stagger=0.5)
    block = Block(
        norm,
        lambda x, w: self_attention(x, w["attention"], vit.heads, x.lengths, biased="", out="o_proj", tables=tables),
        gated_mlp(vit.hidden, vit.act, partial(linear, bias=False), "feed_forward"),
        ("attention_norm", "ffn_norm"),
    )
    for number in range(depth):
        x = block(x, w["transformer.layers"][number])
    g.features(patches.in_picture_order(x), patches.grid)
    return x, patches


def _projected(config: Config, g: Builder, x: Node, w: Weights, bias: bool) -> Node:
    width, act = lm_width(config, 4096), activation(config.model, "projector_hidden_act", "gelu")
    g.depends_on(projector_act=act.name)
    return mlp(x, w["linear_1"], w["linear_2"], width, width, act, config.model.get("multimodal_projector_bias", bias))


def unmerged(config: Config, g: Builder) -> Node:
    """Pixtral 12B, behind LLaVA's projector. The default strategy would drop a patch, taking it for a class token."""
    config.model.choice("vision_feature_select_strategy", "default", {"full": None})
    x, patches = _features(config, g, g.weights(_MISTRAL.tower), layer=-2)
    return g.tokens(_projected(config, g, x, g.weights(_MISTRAL.projector), bias=True), patches.grid)


def merged(config: Config, g: Builder, names: _Names) -> Node:
    (x, patches), w = _features(config, g, g.weights(names.tower), layer=-1), g.weights(names.projector)
    text = config.model.section("text_config")
    eps = text.positive("rms_norm_eps", 1e-5 if text.get("model_type", "") == "ministral3" else 1e-6)
    g.depends_on(projector_eps=eps)

    width, area = x.width, patches.merge**2
    x = rms_norm(x, w["norm"], eps).reshape(-1, area * width)
    # The weight's columns go by channel and then by patch, and a row's go the other way.
    kernel = w["patch_merger.merging_layer.weight"](width, x.width).reshape(-1, width, area).permute(0, 2, 1)
    x = ops.linear(x, kernel.reshape(-1, x.width))
    return g.tokens(_projected(config, g, x, w, bias=False), patches.block_grid)


def cutter(config: Config) -> Cutter:
    settings, (vit, merge), filter = config.image, _tower(config), resize_filter(config.image, 3)
    settings.require(do_center_crop=False)
    settings.section("size").require(height=None, width=None, shortest_edge=None)
    config.processor.require(patch_size=vit.patch, spatial_merge_size=merge)
    edge = settings.section("size").positive("longest_edge", 1024 if settings.published else vit.image)
    token = vit.patch * merge

    def view(picture: View) -> View:
        excess = max(max(picture.size) / edge, 1)
        height, width = (max(math.ceil(math.floor(side / excess) / token), 1) * token for side in picture.size)
        return picture.resize(height, width, filter)

    return Cutter.whole(view, {"size": {"longest_edge": edge}, "filter": filter}, rule("longest_edge", unit=token))


class _Stock(Stock):
    def inputs(self, items: Sequence[Any], **settings: Any) -> Mapping[str, Any]:
        """The whole processor tells this part of it to resize to whole tokens."""
        vit, merge = _tower(self.config)
        return super().inputs(items, patch_size=vit.patch * merge, **settings)


def in_lines(config: Config, spell: Speller) -> Dialect:
    line_end = config.processor.get("image_break_token", "[IMG_BREAK]")
    end = config.processor.get("image_end_token", "[IMG_END]")

    def phrase(embedding: Embedding) -> Phrase:
        whole = embedding.pieces[-1]
        line: Phrase = [whole.columns, line_end]
        return [*(part for _ in range(whole.rows - 1) for part in line), whole.columns, end]

    image = Placeholder(token_id(config, "image", 10), phrase, rule=rule("lines", line_end=line_end, end=end))
    return Dialect({"image": image}, Handoff())


def in_one_run(config: Config, spell: Speller) -> Dialect:
    return Dialect({"image": Placeholder(token_id(config, "image", 151_655))}, Handoff())


def _is_lighton(config: Config) -> bool:
    """Its published configs give Mistral 3's model type."""
    architectures = config.model.get("architectures", ("",))
    return config.model_type == "lighton_ocr" or any(each.lower().startswith("lightonocr") for each in architectures)


_encoder = partial(Encoder, geometry=cutter, section="vision_config", options=("size",), stock=_Stock)

PIXTRAL = Family(
    ("llava",),
    image=_encoder(unmerged),
    dialect=in_lines,
    spellings=({"^": "model."},),
    when=lambda config: config.model.section("vision_config").values.get("model_type") == "pixtral",
)
MISTRAL3 = Family(
    ("mistral3",), image=_encoder(partial(merged, names=_MISTRAL)), dialect=in_lines, spellings=({"^": "model."},)
)
LIGHTON = Family(
    ("lighton_ocr", "mistral3"),
    image=_encoder(partial(merged, names=_LIGHTON)),
    dialect=in_one_run,
    when=_is_lighton,
    stock_class="LightOnOcrForConditionalGeneration",
)
