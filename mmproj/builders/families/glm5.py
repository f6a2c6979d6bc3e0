"""GLM-5: GLM-OCR's tower with bounded gates. A picture keeps its shape, and is padded to whole tokens."""

import math
from bisect import bisect_right
from collections.abc import Callable
from functools import partial

from mmproj.builders.builder import Builder
from mmproj.builders.families.glm4v import PairedStock, in_seconds, paced, placeholders
from mmproj.builders.family import Encoder, Family
from mmproj.builders.layers.patches import resize_filter
from mmproj.builders.towers.glm_vit import GlmVit
from mmproj.builders.towers.qwen_vit import QwenVit
from mmproj.errors import MediaError
from mmproj.hir import Node
from mmproj.spec.config import Config
from mmproj.spec.dialect import Dialect, Speller
from mmproj.spec.geometry import Cutter, Rule, Sampler, Sizing, View, rule
from mmproj.spec.handoff import Handoff

OPTIONS = "min_image_tokens", "max_image_tokens"


def vision(config: Config, g: Builder, video: bool = False) -> Node:
    settings = config.model.section("vision_config")
    tower = GlmVit(config, g, video, default_heads=16, limit=settings.positive("swiglu_limit", 10.0))
    return tower.with_normed_heads(lambda width: settings.positive("projection_intermediate_size", 10_240))


def _resizer(tower: QwenVit, most: int) -> tuple[Callable[[View, int], View], Sizing, Rule]:
    """The bounds are on the tokens of all pieces together."""
    settings, filter = tower.processor, resize_filter(tower.processor, 3)
    settings.require(patch_expand_factor=1)
    least, most = settings.positive(OPTIONS[0], 16), settings.positive(OPTIONS[1], most)
    token = tower.patch * tower.merge
    if least > most:
        raise settings.refusal(OPTIONS[1], f"it is below min_image_tokens, which is {least}")

    def view(picture: View, frames: int) -> View:
        (height, width), pieces = picture.size, math.ceil(frames / tower.group)
        if pieces > most:
            raise MediaError(f"its {frames} frames need more tokens than video_max_image_tokens, which is {most}")

        def tokens(sides: tuple[int, ...]) -> int:
            return pieces * math.prod(math.ceil(side / token) for side in sides)

        def as_high_as(rows: int) -> tuple[int, ...]:
            return rows, max(math.floor(width * rows / height), 1)

        sides, growth = tuple(picture.size), math.sqrt(least * token**2 / (pieces * height * width))
        if tokens(sides) < least:
            sides = tuple(math.ceil(side * growth) for side in sides)
        if tokens(sides) > most:
            fitting = bisect_right(range(1, height + 1), most, key=lambda rows: tokens(as_high_as(rows)))
            sides = as_high_as(fitting) if fitting else (token, token)
        rows, columns = (math.ceil(side / token) * token for side in sides)
        scale = min(rows / height, columns / width, math.inf if growth > 1 else 1)
        content = max(min(int(height * scale), rows), 1), max(min(int(width * scale), columns), 1)
        return picture.resize(*content, filter).pad(rows, columns, centred=False)

    return view, {OPTIONS[0]: least, OPTIONS[1]: most, "filter": filter}, rule("padded", unit=token, group=tower.group)


def cutter(config: Config) -> Cutter:
    view, bounds, view_rule = _resizer(QwenVit(config, False, 14), 8000)
    return Cutter.whole(lambda picture: view(picture, 1), bounds, view_rule)


def sampler(config: Config) -> Sampler:
    settings, tower = config.video, QwenVit(config, True, 14)
    settings.require(do_sample_frames=True, max_duration=0)
    view, bounds, view_rule = _resizer(tower, 240_000)
    rate, most = settings.positive("fps", 2.0), settings.positive("max_frames", 2048)

    def pick(frames: int, duration: float) -> list[int]:
        return paced(frames, duration, rate, min(int(duration * rate), most))

    sizing = {**bounds, "fps": rate, "max_frames": most}
    return Sampler(pick, view, sizing, tower.group, rules=(rule("paced"), view_rule))


def dialect(config: Config, spell: Speller) -> Dialect:
    return Dialect(placeholders(config, spell, (154_854, 154_830), in_seconds), Handoff())


FAMILY = Family(
    ("glm5_next",),
    image=Encoder(vision, cutter, "vision_config", OPTIONS),
    video=Encoder(partial(vision, video=True), sampler, "vision_config", (*OPTIONS, "fps", "max_frames"), PairedStock),
    dialect=dialect,
)
