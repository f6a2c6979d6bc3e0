"""LLaVA-OneVision: LLaVA-NeXT's tiles on SigLIP, thinned when they are many, and video as pooled thumbnails."""

import re
from functools import partial
from itertools import product
from typing import Any

from torch import Tensor

from mmproj.builders.builder import Builder
from mmproj.builders.families.llava import SIGLIP, Tapped
from mmproj.builders.families.llava_next import AnyResolution, Arrangement, in_lines, with_newlines
from mmproj.builders.family import Encoder, Family, lm_width, token_id
from mmproj.builders.layers import zero_padded
from mmproj.builders.layers.patches import CLIP_MEAN, grid_of, per_channel
from mmproj.builders.layers.resampling import blended, neighbours
from mmproj.builders.towers.vit import SPELLINGS
from mmproj.hir import Node, ops
from mmproj.spec.config import Config, Modality
from mmproj.spec.dialect import Dialect, Placeholder, Speller
from mmproj.spec.geometry import Cut, Cutter, Sampler, View, evenly, rule
from mmproj.spec.handoff import Handoff
from mmproj.spec.stock import Stock

_CANVASES = tuple((384 * rows, 384 * columns) for rows, columns in product(range(1, 7), repeat=2))
_tower = partial(Tapped.read, kinds=[SIGLIP], layer=-1, strategy="full")


def _tiling(config: Config) -> AnyResolution:
    if not (found := re.fullmatch(r"anyres_max_([1-9]\d*)", config.model.get("vision_aspect_ratio", "anyres_max_9"))):
        raise config.model.refusal("vision_aspect_ratio", "mmproj implements anyres_max_N")
    return AnyResolution.read(config, _tower(config).vit, _CANVASES, int(found[1]))


def vision(config: Config, g: Builder) -> Node:
    x, patches = _tower(config).tokens(g, config.image, lm_width(config, 4096))
    return g.tokens(x, patches.grid)


def join(config: Config, g: Builder) -> Node:
    return in_lines(g, _tower(config).vit.side, lm_width(config, 4096), resampled=True)


def cutter(config: Config) -> Cutter:
    settings, tiling = config.image, _tiling(config)
    if settings.get("do_image_splitting", True):
        return tiling.cutter()
    thumbnail, filter = tiling.stretcher(settings)
    fill = tuple(int(share * 255) for share in per_channel(settings, "image_mean", CLIP_MEAN))

    def cut(picture: View) -> Cut:
        square = picture.pad(max(picture.size), max(picture.size), fill)
        return Cut({"whole": [thumbnail(square)]}, arrangement=Arrangement())

    return Cutter(cut, {"do_image_splitting": False, "filter": filter}, tiling.rule("square", fill=fill))


def frames(config: Config, g: Builder) -> Node:
    """Each frame's tokens, at half as many a side."""
    tower = _tower(config)
    x, patches = tower.tokens(g, config.video, lm_width(config, 4096))
    side, half = tower.vit.side, (tower.vit.side + 1) // 2
    halves = ops.ones(patches.lengths) * half
    place, first = ops.positions(lengths := halves * half), ops.spread(ops.starts(patches.lengths), lengths)
    rows, columns = (neighbours(at, ops.ones(at) * half, ops.ones(at) * side) for at in (place // half, place % half))
    return g.tokens(blended(x, rows, columns, lambda y, x: first + y * side + x), grid_of(halves, halves))


def end_video(config: Config, g: Builder) -> Node:
    x, _ = g.rows(lm_width(config, 4096), 1)
    lengths = x.lengths + 1
    return with_newlines(g, zero_padded(x, lengths), ops.positions(lengths) // ops.spread(x.lengths, lengths))


def sampler(config: Config) -> Sampler:
    # The model's makers take 32 frames. transformers takes all, unless it is given a count.
    count, (thumbnail, filter) = config.video.positive("num_frames", 32), _tiling(config).stretcher(config.video)
    config.video.require(fps=None)
    return Sampler(
        lambda frames, duration: evenly(count, frames),
        lambda frame, picked: thumbnail(frame),
        {"num_frames": count, "filter": filter},
        rules=(rule("evenly"), _tiling(config).rule("stretch")),
    )


class _Stock(Stock):
    def encode(self, media: Any, **settings: Any) -> list[Tensor]:
        if self.config.image.get("do_image_splitting", True):
            return super().encode(media, **settings)
        # Its processor leaves a picture whole only when a prompt has several.
        return [level.chunk(2)[0] for level in super().encode([media, media], **settings)]


class _Handoff(Handoff):
    def channel(self, modality: Modality) -> Modality:
        """Its input for video takes only videos of one length."""
        return "image"


def dialect(config: Config, spell: Speller) -> Dialect:
    image, video = Placeholder(token_id(config, "image", 151_646)), Placeholder(token_id(config, "video", 151_647))
    return Dialect({"image": image, "video": video}, _Handoff())


FAMILY = Family(
    ("llava_onevision",),
    image=Encoder(
        vision,
        cutter,
        "vision_config",
        ("do_image_splitting",),
        _Stock,
        join,
        among_several={"do_image_splitting": False},
    ),
    video=Encoder(frames, sampler, "vision_config", ("num_frames",), join=end_video),
    dialect=dialect,
    spellings=SPELLINGS,
)
