"""EXAONE 4.5: Qwen2.5-VL's tower, in which several heads share their keys, before an LM with plain positions."""

from functools import partial

from mmproj.builders.builder import Builder
from mmproj.builders.families.qwen2_vl import cutter, sampler, windowed
from mmproj.builders.family import Encoder, Family, token_id
from mmproj.builders.towers.qwen_vit import AREA_OPTIONS, VIDEO_OPTIONS, QwenVit
from mmproj.hir import Node
from mmproj.spec.config import Config
from mmproj.spec.dialect import Dialect, Placeholder, Speller
from mmproj.spec.handoff import Handoff


def vision(config: Config, g: Builder, video: bool = False) -> Node:
    tower = QwenVit(config, video, default_patch=14)
    if tower.heads % (key_heads := tower.settings.positive("num_key_value_heads", 8)):
        raise tower.settings.refusal("num_key_value_heads", f"it must divide num_heads, which is {tower.heads}")
    return windowed(tower, g, g.weights("model.visual"), partial(tower.packed, key_heads=key_heads))


def dialect(config: Config, spell: Speller) -> Dialect:
    marked = partial(Placeholder, delimiters=("<vision>", "</vision>"))
    return Dialect(
        {"image": marked(token_id(config, "image", 67)), "video": marked(token_id(config, "video", 68))}, Handoff()
    )


FAMILY = Family(
    ("exaone4_5",),
    image=Encoder(vision, cutter, "vision_config", AREA_OPTIONS),
    video=Encoder(partial(vision, video=True), sampler, "vision_config", VIDEO_OPTIONS),
    dialect=dialect,
    spellings=({"^model.": ""},),
)
