"""LLaVA 1.5: a late block of CLIP on a centre crop, through a two-layer projector."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from mmproj.builders.builder import Builder
from mmproj.builders.family import Encoder, Family, lm_width, token_id
from mmproj.builders.layers import activation, mlp, rows_of
from mmproj.builders.layers.patches import CLIP_MEAN, CLIP_STD, Patches, resize_filter
from mmproj.builders.towers.vit import SPELLINGS, Vit, siglip, tapped_depths
from mmproj.hir import Node, ops
from mmproj.spec.config import Config, Settings
from mmproj.spec.dialect import Dialect, Placeholder, Speller
from mmproj.spec.embedding import Embedding
from mmproj.spec.geometry import Cutter, View, rule
from mmproj.spec.handoff import Handoff

CLIP, SIGLIP = "clip_vision_model", "siglip_vision_model"


class Tapped(NamedTuple):
    """CLIP or SigLIP, of which a projector takes the output of some late blocks."""

    config: Config
    vit: Vit
    is_clip: bool
    depths: tuple[int, ...]

    @staticmethod
    def read(config: Config, kinds: Sequence[str], layer: int, strategy: str) -> "Tapped":
        """The first of the kinds of tower is the default, as are the layer and the strategy."""
        model, settings = config.model, config.model.section("vision_config")
        if is_clip := settings.choice("model_type", kinds[0], {kind: kind == CLIP for kind in kinds}):
            vit = Vit.read(settings, width=768, heads=12, patch=32, act="quick_gelu", eps=1e-5)
        else:
            vit = siglip(settings)
        # The "default" strategy drops a first row, which is right only where that is a class token.
        model.choice("vision_feature_select_strategy", strategy, {"default" if is_clip else "full": None})
        return Tapped(config, vit, is_clip, tapped_depths(model, vit.depth, layer))

    def tokens(self, g: Builder, processor: Settings, width: int) -> tuple[Node, Patches]:
        """A token of that width for each patch, in raster order."""
        vit, model, w = self.vit, self.config.model, g.weights("vision_tower.vision_model")
        patches, act = vit.patches(g), activation(model, "projector_hidden_act", "gelu")
        g.depends_on(depths=self.depths, projector_act=act.name)

        x = patches.pixels(processor, CLIP_MEAN, CLIP_STD)
        x = vit.clip_stem(patches, x, w) if self.is_clip else vit.siglip_stem(x, vit.raster(patches), w)
        taps = [vit.blocks(x, w, depth) for depth in self.depths]
        x = ops.concat(1, *taps) if len(taps) > 1 else taps[0]
        x = g.features(rows_of(x, patches.lengths, first=1) if self.is_clip else x, patches.grid)

        w, bias = g.weights("multi_modal_projector"), model.get("multimodal_projector_bias", True)
        return mlp(x, w["linear_1"], w["linear_2"], width, width, act, bias), patches


_tower = partial(Tapped.read, kinds=[CLIP], layer=-2, strategy="default")


def vision(config: Config, g: Builder) -> Node:
    x, patches = _tower(config).tokens(g, config.image, lm_width(config, 4096))
    return g.tokens(x, patches.grid)


def cutter(config: Config) -> Cutter:
    settings, side, filter = config.image, _tower(config).vit.image, resize_filter(config.image, 3)
    settings.require(do_center_crop=True, do_pad=False)
    settings.section("crop_size").require(height=side, width=side)
    settings.section("size").require(shortest_edge=side, longest_edge=None, height=None, width=None)

    def centre(picture: View) -> View:
        height, width = (int(side * edge / min(picture.size)) for edge in picture.size)
        return picture.resize(height, width, filter).crop((height - side) // 2, (width - side) // 2, side, side)

    return Cutter.whole(centre, {"filter": filter}, rule("centre", side=side))


class _Handoff(Handoff):
    def vllm_item(self, embedding: Embedding) -> Tensor:
        return embedding.tensor.cpu()


def dialect(config: Config, spell: Speller) -> Dialect:
    return Dialect({"image": Placeholder(token_id(config, "image", 32_000))}, _Handoff())


FAMILY = Family(("llava",), image=Encoder(vision, cutter, "vision_config"), dialect=dialect, spellings=SPELLINGS)
