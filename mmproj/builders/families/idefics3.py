"""Idefics3 and SmolVLM: SigLIP over tiles and a thumbnail, with neighbouring patches joined into one token."""

import math
from collections.abc import Mapping
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

import numpy as np
from tokenizers import Tokenizer, pre_tokenizers

from mmproj.builders.builder import Builder
from mmproj.builders.family import Encoder, Family, lm_width, token_id
from mmproj.builders.layers import linear
from mmproj.builders.layers.patches import resize_filter
from mmproj.builders.layers.resampling import slot_edges
from mmproj.builders.towers.vit import Vit
from mmproj.hir import Node, ops
from mmproj.spec.config import Config, Settings
from mmproj.spec.dialect import Dialect, Phrase, Placeholder, Speller, clock
from mmproj.spec.embedding import Embedding
from mmproj.spec.geometry import Cut, Cutter, Sampler, View, rule
from mmproj.spec.handoff import PiecesHandoff

LONGEST_EDGE = 4096


def _tower(config: Config) -> Vit:
    settings = config.model.section("vision_config")
    return Vit.read(settings, width=1152, heads=16, patch=32, act="gelu_pytorch_tanh", eps=1e-6)


def _tile(config: Config, settings: Settings) -> tuple[int, int]:
    """A tile's side, and how much of it whole patches cover."""
    tower = _tower(config)
    tile = settings.section("max_image_size").positive("longest_edge", 364 if settings.published else tower.image)
    return tile, tile - tile % tower.patch


def vision(config: Config, g: Builder, video: bool = False) -> Node:
    settings, tower = config.video if video else config.image, _tower(config)
    _, covered = _tile(config, settings)
    patches = tower.patches(g, merge=config.model.positive("scale_factor", 2))
    g.depends_on(tile=covered)
    slots = g.constant("position_slots", _slots(covered // tower.patch, tower.side))
    row, column = (ops.take(slots, place).after(patches.fixed(covered)) for place in (patches.y, patches.x))

    w = g.weights("model.vision_model")
    x = tower.normed_blocks(tower.siglip_stem(patches.pixels(settings), row * tower.side + column, w), w)
    g.features(patches.in_picture_order(x), patches.grid)
    x = x.reshape(-1, patches.merge**2 * x.width)
    x = linear(x, g.weights("model.connector.modality_projection.proj"), lm_width(config, 4096), bias=False)
    return g.tokens(x, patches.block_grid)


def _slots(patches: int, slots: int) -> np.ndarray:
    """The table's slot for each patch along a side. It is not always the identity: the model rounds in float32."""
    places = np.arange(patches, dtype=np.float32) * (np.float32(1) / np.float32(patches))
    return np.searchsorted(slot_edges(slots), places, side="right")


def _longest_edge(size: Settings) -> int:
    for key in size.values:
        if key != "longest_edge" and key in size:
            raise size.refusal(key, "the size is given by longest_edge alone")
    if (edge := size.positive("longest_edge", 1456)) > LONGEST_EDGE:
        raise size.refusal("longest_edge", f"the most is {LONGEST_EDGE}")
    return edge


def _sides(picture: View, long: int) -> tuple[int, int]:
    """The height and width, rounded down, when the longer of them is `long`."""
    aspect = picture.width / picture.height
    return (int(long / aspect), long) if aspect >= 1 else (long, int(long * aspect))


def _scaled(picture: View, long: int, filter: str) -> View:
    """The longer side becomes `long`, and the other is made even."""
    height, width = _sides(picture, long)
    height, width = (height + height % 2, width) if picture.width >= picture.height else (height, width + width % 2)
    return picture.resize(max(height, 1), max(width, 1), filter)


def cutter(config: Config) -> Cutter:
    settings = config.image.or_refuse()
    (tile, covered), filter = _tile(config, settings), resize_filter(settings, 1)
    edge, splitting = _longest_edge(settings.section("size")), settings.get("do_image_splitting", True)

    def cut(picture: View) -> Cut:
        picture, rows, columns = _scaled(picture, edge, filter), 0, 0
        if splitting:
            sides = _sides(picture, math.ceil(max(picture.size) / tile) * tile)
            rows, columns = (max(math.ceil(side / tile), 1) for side in sides)
            picture = picture.resize(rows * tile, columns * tile, filter)
        whole = picture.resize(tile, tile, filter).crop(0, 0, covered, covered)
        if rows * columns <= 1:
            return Cut({"whole": [whole]})
        return Cut({"tile": picture.tiles(tile, covered), "whole": [whole]}, (rows, columns))

    sizing = {"size": {"longest_edge": edge}, "do_image_splitting": splitting, "side": tile, "filter": filter}
    return Cutter(cut, sizing, rule("scaled", edge=edge, kept=covered))


def sampler(config: Config) -> Sampler:
    settings = config.video.or_refuse()
    sampling = settings.section("video_sampling")
    (tile, covered), filter = _tile(config, settings), resize_filter(settings, 1)
    edge = _longest_edge(settings.section("size") if "size" in settings else sampling.section("video_size"))
    # For the rate and the count, the checkpoint's video_sampling outranks its flat keys, but not the caller.
    sampling = sampling if "video_sampling" in settings else settings
    rate = (settings if "fps" in settings.options else sampling).positive("fps", 1.0)
    most = settings.positive("num_frames", 64)
    most = most if "num_frames" in settings.options else sampling.positive("max_frames", most)

    def pick(frames: int, duration: float) -> list[int]:
        first, last, second = 0, frames - 1, frames / duration
        if duration - 2 > most * rate and second < frames / 3:  # a long video loses a second at each end
            first, last = int(second), min(int(frames - second), last)
        return sorted(set(np.linspace(first, last, min(max(round(rate * duration), 1), most), dtype=int).tolist()))

    def view(frame: View, count: int) -> View:
        return _scaled(frame, edge, filter).resize(tile, tile, filter).crop(0, 0, covered, covered)

    sizing = {"fps": rate, "num_frames": most, "longest_edge": edge, "side": tile, "filter": filter}
    return Sampler(pick, view, sizing, rules=(rule("trimmed"), rule("scaled", edge=edge, kept=covered)))


def dialect(config: Config, spell: Speller) -> Dialect:
    edge, whole = "<fake_token_around_image>", "<fake_token_around_image><global-img>"

    def image(embedding: Embedding) -> Phrase:
        rows, columns = embedding.tiles
        tile, parts = len(embedding) // (rows * columns + 1), list[str | int]()
        for row in range(1, rows + 1):
            parts += [part for column in range(1, columns + 1) for part in (f"{edge}<row_{row}_col_{column}>", tile)]
            parts.append("\n\n" if row == rows else "\n")
        return [*parts, whole, tile, edge]

    def video(embedding: Embedding) -> Phrase:
        count, length = _in_words(len(embedding.times)), timedelta(seconds=int(embedding.duration))
        parts: list[str | int] = [
            f"You are provided the following series of {count} frames from a {length} [H:MM:SS] video.\n"
        ]
        for time in embedding.times:
            parts += [f"\nFrame from {clock(time)}:{whole}", len(embedding) // len(embedding.times), edge]
        return [*parts, "\n\n"]

    token = token_id(config, "image", 128_257)
    in_frames = Placeholder(token, video, marker="<video>", as_text=True, rule=rule("smolvlm_video"))
    return Dialect(
        {"image": Placeholder(token, image, rule=rule("idefics")), "video": in_frames},
        PiecesHandoff(("model.text_model.embed_tokens",), sglang_takes_rows=True),
        adjust_tokenizer=_as_gpt2 if config.model_type == "idefics3" else None,
    )


def _as_gpt2(tokenizer: Tokenizer, settings: Mapping[str, Any]) -> None:
    """transformers replaces the pre-tokenizer of this family's GPT-2 tokenizers with GPT-2's own."""
    if str(settings.get("tokenizer_class")).startswith("GPT2"):
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(bool(settings.get("add_prefix_space")))


_SMALL = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
_SMALL += " seventeen eighteen nineteen"
_TENS = "- - twenty thirty forty fifty sixty seventy eighty ninety"


def _in_words(number: int) -> str:
    if number < 20:
        return _SMALL.split()[number]
    if number < 100:
        return _TENS.split()[number // 10] + (f"-{_in_words(number % 10)}" if number % 10 else "")
    unit, name = (100, "hundred") if number < 1000 else (1000, "thousand")
    count, rest = divmod(number, unit)
    return f"{_in_words(count)} {name}" + (f"{' and' if rest < 100 else ','} {_in_words(rest)}" if rest else "")


IDEFICS3 = Family(
    ("idefics3",), image=Encoder(vision, cutter, "vision_config", ("do_image_splitting", "size")), dialect=dialect
)
SMOLVLM = replace(
    IDEFICS3,
    model_types=("smolvlm",),
    video=Encoder(partial(vision, video=True), sampler, "vision_config", ("fps", "num_frames")),
)
