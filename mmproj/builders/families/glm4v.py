"""GLM-4V and GLM-OCR. Video is written as pictures, each followed by its time."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from mmproj.builders.builder import Builder
from mmproj.builders.family import Encoder, Family, token_id
from mmproj.builders.grid_handoff import GridHandoff
from mmproj.builders.sizing import area_fitter, frame_rate
from mmproj.builders.towers.glm_vit import GlmVit
from mmproj.builders.towers.qwen_vit import QwenVit
from mmproj.hir import Node
from mmproj.spec.config import Config, Modality
from mmproj.spec.dialect import Dialect, Phrase, Placeholder, Speller
from mmproj.spec.embedding import Embedding
from mmproj.spec.geometry import Cutter, Sampler, Sizing, View, rule
from mmproj.spec.stock import Stock

_tower = partial(QwenVit, default_patch=14)


def glm4v(config: Config, g: Builder, video: bool = False) -> Node:
    return GlmVit(config, g, video, default_heads=12).with_table()


def glm_ocr(config: Config, g: Builder, video: bool = False) -> Node:
    return GlmVit(config, g, video, default_heads=16).with_normed_heads(lambda width: 3 * width)


def _resizer(tower: QwenVit, most: int) -> tuple[Callable[[View, int], View], Sizing]:
    settings = tower.processor.or_refuse().updated({"min_pixels": None, "max_pixels": None})  # only its size counts
    fit, area = area_fitter(settings, tower.patch * tower.merge, 112**2, most)
    return partial(tower.together, fit), area


def cutter(config: Config) -> Cutter:
    view, area = _resizer(tower := _tower(config, video=False), 15_000 * 28**2)
    return Cutter.whole(lambda picture: view(picture, 1), area, tower.together_rule)


def _is_4_6(config: Config) -> bool:
    """GLM-4.6V has a processor of its own under the same model types. GLM-OCR has that one too."""
    keys = "video_processor_type", "image_processor_type", "processor_class"
    return next((config.video.get(key, "") for key in keys if key in config.video), "").startswith("Glm46V")


def paced(frames: int, duration: float, rate: float, count: int) -> list[int]:
    """At most `count` frames. They come at that rate if the whole seconds give just as many, and else evenly."""
    picked, due, interval = [], 0.0, 1 / frame_rate(frames, duration)
    for frame in range(frames):
        if frame * interval >= due:
            picked.append(frame)
            if (due := due + 1 / rate) >= int(duration):
                break
    if frames >= count and len(picked) == count:
        return picked
    last = picked[-1] if len(picked) < count <= frames else frames - 1
    return sorted(set(np.linspace(0, last, max(count, 1), dtype=int).tolist()))


def sampler(config: Config) -> Sampler:
    settings, tower = config.video, _tower(config, video=True)
    settings.require(do_sample_frames=True)
    view, area = _resizer(tower, 60_000 * 28**2)
    if _is_4_6(config):
        if "fps" in settings.options:
            raise settings.refusal("fps", "this checkpoint's processor chooses the rate by a video's length")
        rules = rule("by_length"), tower.together_rule
        return Sampler(partial(_by_length, tower.group), view, {**area, "fps": "by length"}, tower.group, rules=rules)
    rate, longest = settings.positive("fps", 2.0), settings.positive("max_duration", 300.0)
    pace, rules = {"fps": rate, "max_duration": longest}, (rule("at_rate"), tower.together_rule)
    return Sampler(partial(_at_rate, rate, longest), view, {**area, **pace}, tower.group, rules=rules)


def _by_length(group: int, frames: int, duration: float) -> list[int]:
    rate = group * (3 if duration <= 30 else 1 if duration <= 300 else 0.5)
    return paced(frames, duration, rate, min(int(min(duration, 2400) * rate), 640))


def _at_rate(rate: float, longest: float, frames: int, duration: float) -> Sequence[int]:
    own = frame_rate(frames, duration)
    if duration <= longest:
        places = [number * own / rate for number in range(max(int(duration * rate), 1))]
    elif int(longest * rate) < frames:
        places = (np.linspace(0, duration, int(longest * rate)) * own).tolist()
    else:
        return range(frames)
    return sorted({min(math.ceil(place), frames - 1) for place in places})


class PairedStock(Stock):
    def inputs(self, items: Sequence[Any], **settings: Any) -> Mapping[str, Any]:
        """Its sampling repeats an odd last frame before the sizes are chosen."""
        if settings.get("do_sample_frames") is False:
            items = [np.concatenate([frames, frames[len(frames) // 2 * 2 :]]) for frames in items]
        return super().inputs(items, **settings)


def placeholders(
    config: Config, spell: Speller, ids: tuple[int, int], stamp: Callable[[float], str]
) -> dict[str, Placeholder]:
    """`ids` are the defaults for the picture's placeholder, and for the first of the four delimiters."""
    config.model.section("vision_config").require(temporal_patch_size=2)  # a time is written for every other frame
    names = "image_start", "image_end", "video_start", "video_end"
    start, end, opening, closing = (spell(token_id(config, name, id)) for id, name in enumerate(names, ids[1]))
    token = token_id(config, "image", ids[0])

    def video(embedding: Embedding) -> Phrase:
        pairs = zip(embedding.pieces, embedding.times[::2], strict=False)
        return [part for piece, time in pairs for part in (start, piece.tokens, end + stamp(time))]

    stated = rule("glm_video", opening=opening, start=start, end=end, closing=closing, stamp=stamp(0))
    return {
        "image": Placeholder(token, delimiters=(start, end)),
        "video": Placeholder(token, video, marker="<|video|>", delimiters=(opening, closing), rule=stated),
    }


def in_seconds(time: float) -> str:
    return f"{time:.1f} seconds"


@dataclass(frozen=True)
class _Handoff(GridHandoff):
    def channel(self, modality: Modality) -> Modality:
        """Pictures and video share a placeholder, which its two inputs would each take for their own."""
        return "image"


def dialect(config: Config, spell: Speller) -> Dialect:
    tower = _tower(config, video=False)
    ids = {"glm4v": (151_343, 151_339), "glm4v_moe": (151_363, 151_339), "glm_ocr": (59_280, 59_256)}[config.model_type]
    stamp = in_seconds if _is_4_6(config) else lambda time: str(int(time))
    return Dialect(placeholders(config, spell, ids, stamp), _Handoff(merge=tower.merge))


def _family(vision: Callable[..., Node], *model_types: str) -> Family:
    return Family(
        model_types,
        image=Encoder(vision, cutter, "vision_config", ("size",)),
        video=Encoder(partial(vision, video=True), sampler, "vision_config", ("size", "fps"), PairedStock),
        dialect=dialect,
    )


GLM4V, GLM_OCR = _family(glm4v, "glm4v", "glm4v_moe"), _family(glm_ocr, "glm_ocr")
