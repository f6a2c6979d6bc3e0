"""What a program needs to know besides the graphs, as plain data: how items are cut, and how they read in a prompt.

A family's rules are Python functions. So each is named, with its numbers, and shown by examples worked through it.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from mmproj.encoding.recipe import Recipe
from mmproj.errors import MediaError
from mmproj.media import pieces
from mmproj.media.pieces import CutItem
from mmproj.spec.config import Modality
from mmproj.spec.dialect import Dialect
from mmproj.spec.embedding import Embedding
from mmproj.spec.geometry import Cut, View

_LANDSCAPES = (240, 320), (480, 640), (720, 1280), (1000, 1500), (500, 1500), (3024, 4032)
PICTURES = (224, 224), (512, 512), (1024, 1024), *_LANDSCAPES, *(size[::-1] for size in _LANDSCAPES)
VIDEOS = ((480, 640), 2), ((720, 1280), 10), ((1280, 720), 10)
"""A frame's height and width, and the seconds."""
FRAME_RATE = 24
CLIPS = 1, 10, 75
"""In seconds."""


def describe(recipes: Mapping[Modality, Recipe], modality: Modality, dialect: Dialect | None) -> dict[str, Any]:
    """Without a dialect, it says nothing of prompts."""
    recipe, placeholder = recipes[modality], dialect.placeholders.get(modality) if dialect else None
    geometry, described = recipe.geometry, dict[str, Any](settings=dict(recipe.geometry.sizing))
    if recipe.modality == "audio":
        described["windows"] = {key: getattr(geometry, key) for key in ("rate", "length", "context", "lookahead")}
    if recipe.modality == "video":
        described |= {"frames_per_piece": geometry.group, "stacked": geometry.stacked}
        described["frames"], described["cut"] = geometry.rules or (None, None)
    if recipe.modality == "image":
        described["cut"] = geometry.rule
    if placeholder is not None:
        described |= {"token": placeholder.token, "prompt": placeholder.rule}

    example_of, cases = _EXAMPLES[recipe.modality]
    described["examples"] = []
    for case in cases:
        with suppress(MediaError):  # not every model takes every size
            cut, example = example_of(geometry, case)
            embedding = recipe.outline(cut)
            example |= {"sizes": cut.sizes, "tokens": len(embedding), "grid": embedding.grid}
            if recipe.join is not None:
                example["join_sizes"] = [recipe.join_size(cut)]
            if dialect and placeholder:
                example["prompt"] = _prompt(embedding, dialect, recipes)
            described["examples"].append(example)
    return described


def _picture(cutter: Any, size: tuple[int, int]) -> tuple[CutItem, dict[str, Any]]:
    return pieces.picture_outline(size, cutter), {"size": size, **_steps(cutter.cut(View(*size)))}


def _video(sampler: Any, case: tuple[tuple[int, int], int]) -> tuple[CutItem, dict[str, Any]]:
    size, seconds = case
    cut = pieces.video_outline(([np.zeros((*size, 3), np.uint8)] * seconds * FRAME_RATE, FRAME_RATE), sampler)
    frames = [round(time * FRAME_RATE) for time in cut.times]
    source = {"size": size, "seconds": seconds, "fps": FRAME_RATE}
    return cut, {**source, "frames": frames, **_steps(sampler.cut(len(frames), View(*size)))}


def _clip(windows: Any, seconds: int) -> tuple[CutItem, dict[str, Any]]:
    excerpts = [(each.start, each.stop) for each in windows.cut(seconds * windows.rate)]
    return pieces.clip_outline(seconds, windows), {"seconds": seconds, "excerpts": excerpts}


_EXAMPLES: dict[str, tuple[Any, Sequence[Any]]] = {
    "image": (_picture, PICTURES),
    "video": (_video, VIDEOS),
    "audio": (_clip, CLIPS),
}


def _steps(cut: Cut) -> dict[str, Any]:
    """The picture is number 0, and each step makes the next number from an earlier one."""

    def lineage(view: View) -> Iterator[View]:
        yield from lineage(view.source) if view.source else ()
        yield view

    views = cut.pieces
    numbers = {view: number for number, view in enumerate(dict.fromkeys(each for v in views for each in lineage(v)))}
    steps = [{"from": numbers[view.source], **_change(view)} for view in numbers if view.source]
    return {"steps": steps, "pieces": [numbers[view] for view in views]}


def _change(view: View) -> dict[str, Any]:
    if view.filter:
        return {"resize": view.size, "filter": view.filter}
    if view.fill:
        return {"pad": view.size, "corner": view.corner, "fill": view.fill}
    return {"crop": view.size, "corner": view.corner}


def _prompt(item: Embedding, dialect: Dialect, recipes: Mapping[Modality, Recipe]) -> Sequence[Any]:
    """A video that is woven gets a sound of its own length."""
    if dialect.weave is not None and item.modality == "video":
        sound = recipes["audio"]
        return dialect.weave(item, sound.outline(pieces.clip_outline(item.duration, sound.geometry)))
    own = dialect.placeholders[item.modality]
    before, after = own.delimiters
    return [part for part in (before, own.label(0), *own.phrase(item), after) if part != ""]
