"""PaddleOCR-VL: SigLIP at any size, with stretched and rotary positions, and blocks of patches merged into tokens."""

from mmproj.builders.builder import Builder
from mmproj.builders.family import Encoder, Family, lm_width, token_id
from mmproj.builders.grid_handoff import GridHandoff
from mmproj.builders.layers import gelu, layer_norm, mlp, rope_theta
from mmproj.builders.layers.patches import CLIP_MEAN, CLIP_STD
from mmproj.builders.layers.resampling import neighbours, stretched
from mmproj.builders.sizing import area_fitter
from mmproj.builders.towers.qwen_vit import AREA_OPTIONS
from mmproj.builders.towers.vit import Vit
from mmproj.hir import Node
from mmproj.spec.config import Config
from mmproj.spec.dialect import Dialect, Placeholder, Speller
from mmproj.spec.geometry import Cutter, View, rule


def _tower(config: Config) -> tuple[Vit, int]:
    """With how many patches a side make a token."""
    settings = config.model.section("vision_config")
    vit = Vit.read(
        settings, width=1152, heads=16, patch=14, act="gelu_pytorch_tanh", eps=1e-6, hidden=4304, depth=27, image=384
    )
    return vit, settings.positive("spatial_merge_size", 2)


def vision(config: Config, g: Builder) -> Node:
    (vit, merge), w = _tower(config), g.weights("visual.vision_model")
    patches, theta = vit.patches(g, merge), rope_theta(config.model.section("vision_config"), 1e4)
    g.depends_on(rope_theta=theta)

    x = vit.embed(patches.pixels(config.image, CLIP_MEAN, CLIP_STD), w)
    x = x + stretched(w["embeddings.position_embedding.weight"](vit.side**2, vit.width), patches, neighbours)
    x = vit.normed_blocks(x, w, patches.rotary((patches.y, patches.x), vit.width // vit.heads // 4, theta))
    g.features(patches.in_picture_order(x), patches.grid)

    # The published configs keep the LM's settings at their top.
    w, width = g.weights("mlp_AR"), lm_width(config, config.model.positive("hidden_size", 1024))
    x = layer_norm(x, w["pre_norm"]).reshape(-1, merge**2 * x.width)
    return g.tokens(mlp(x, w["linear_1"], w["linear_2"], x.width, width, gelu), patches.block_grid)


def cutter(config: Config) -> Cutter:
    (vit, merge), settings = _tower(config), config.image.or_refuse()
    settings.require(patch_size=vit.patch, merge_size=merge, temporal_patch_size=1)
    fit, area = area_fitter(settings, token := vit.patch * merge, 384**2, 1536**2)

    def view(picture: View) -> View:
        height, width = picture.size
        if height < token:
            height, width = token, round(width * token / height)
        if width < token:
            height, width = round(height * token / width), token
        return fit(picture, (height, width), 1)

    return Cutter.whole(view, area, rule("enlarged_area", unit=token))


def dialect(config: Config, spell: Speller) -> Dialect:
    ends = spell(token_id(config, "vision_start", 101_305)), spell(token_id(config, "vision_end", 101_306))
    image = Placeholder(token_id(config, "image", 100_295), delimiters=ends)
    return Dialect({"image": image}, GridHandoff(merge=_tower(config)[1]))


FAMILY = Family(
    ("paddleocr_vl",),
    image=Encoder(vision, cutter, "vision_config", AREA_OPTIONS),
    dialect=dialect,
    spellings=({"^mlp_AR": "model.projector", "^visual": "model.visual"},),
)
