"""MiniCPM-V 4.6 and 4.7: SigLIP over an overview and slices. Patches merge within the tower, and again after it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from mmproj.builders.builder import Builder, Weights
from mmproj.builders.family import Encoder, Family, lm_width, token_id
from mmproj.builders.layers import blocks_of, gelu, layer_norm, mlp, self_attention
from mmproj.builders.layers.patches import Patches, grid_of, in_raster_order, resize_filter
from mmproj.builders.layers.resampling import slot_edges
from mmproj.builders.sizing import MOST_TILES, Pair, frame_rate, tilings
from mmproj.builders.towers.vit import Vit, siglip
from mmproj.errors import PromptError
from mmproj.hir import Node, ops
from mmproj.spec.config import Config, Settings
from mmproj.spec.dialect import Dialect, Phrase, Placeholder, Speller
from mmproj.spec.embedding import Embedding
from mmproj.spec.geometry import Cut, Cutter, PieceRole, Rule, Sampler, Sizing, View, rule
from mmproj.spec.handoff import Handoff
from mmproj.spec.stock import Stock

OPTIONS = "slice_mode", "max_slice_nums", "scale_resolution", "downsample_mode"
_MERGES = {"16x": 4, "4x": 2}
"""Patches along a token's side."""


def _tower(config: Config) -> Vit:
    config.model.require(merge_kernel_size=(2, 2), merger_times=1, drop_vision_last_layer=False)
    config.model.section("vision_config").require(window_kernel_size=(2, 2))
    return siglip(config.model.section("vision_config"))


def _merge(config: Config, settings: Settings) -> int:
    """The caller may choose. Otherwise the processor's file must agree with the model."""
    mode = config.model.choice("downsample_mode", "16x", {mode: mode for mode in _MERGES})
    if "downsample_mode" not in settings.options:
        settings.require(downsample_mode=mode)
    return settings.choice("downsample_mode", mode, _MERGES)


def vision(config: Config, g: Builder, video: bool = False) -> Node:
    settings, vit, w = config.video if video else config.image, _tower(config), g.weights("model.vision_tower")
    patches, edges = vit.patches(g, _merge(config, settings)), g.constant("slot_edges", slot_edges(vit.side))

    def slot(place: Node, count: Node) -> Node:
        share = (place.to(torch.float32) / patches.each(count).to(torch.float32)).reshape(-1, 1)
        return ops.reduce((edges <= share).to(torch.float32), 1, "sum").to(torch.int64)

    position = slot(patches.y, patches.rows) * vit.side + slot(patches.x, patches.columns)
    x, early = vit.siglip_stem(patches.pixels(settings), position, w), vit.depth
    if patches.merge == 4:
        if not 0 < (early := config.model.get("insert_layer_id", 6) + 1) <= vit.depth:
            raise config.model.refusal("insert_layer_id", f"the tower has {vit.depth} blocks")
        g.depends_on(merged_after=early)
    x = vit.blocks(x, w, early)
    x = _merged_pairs(vit, x, w["vit_merger"]) if patches.merge == 4 else x
    for number in range(early, vit.depth):
        x = vit.block(x.lengths)(x, w["encoder.layers"][number])
    x = layer_norm(x, w["post_layernorm"], vit.eps)
    _declare_features(g, x, patches)

    w = g.weights("model.merger.mlp.0")
    x = layer_norm(x.reshape(-1, 4 * x.width), w["pre_norm"], 1e-6)
    return g.tokens(mlp(x, w["linear_1"], w["linear_2"], x.width, lm_width(config, 4096), gelu), patches.block_grid)


def _by_quarter(x: Node) -> Node:
    """The rows of each block of 4x4 patches, in four squares of 2x2."""
    return x.reshape(-1, 2, 2, 2, 2 * x.width).permute(0, 1, 3, 2, 4).reshape(-1, x.width)


def _merged_pairs(vit: Vit, x: Node, w: Weights) -> Node:
    """Each square of 2x2 patches attends to itself, and becomes its mean plus an MLP of it."""
    x = _by_quarter(x)
    x = x + self_attention(layer_norm(x, w["layer_norm1"], vit.eps), w["self_attn"], vit.heads, blocks_of(x.lengths, 4))
    joined = layer_norm(x.reshape(-1, 4 * x.width), w["pre_norm"], vit.eps)
    mean = ops.reduce(x.reshape(-1, 4, x.width), 1, "mean")
    return mlp(joined, w["linear_1"], w["linear_2"], 4 * vit.hidden, x.width, ops.gelu_tanh) + mean


def _declare_features(g: Builder, x: Node, patches: Patches) -> None:
    """The tower ends with four rows for each token."""
    rows, columns = (each // patches.merge * 2 for each in (patches.rows, patches.columns))
    place, across = ops.positions(x.lengths), ops.spread(columns // 2, x.lengths)
    row, column = place // 4 // across * 2 + place % 4 // 2, place // 4 % across * 2 + place % 2
    g.features(in_raster_order(x, x.lengths, columns, row, column), grid_of(rows, columns))


def _slicer(config: Config, settings: Settings, role: PieceRole) -> tuple[Callable[[View], Cut], Sizing, Rule]:
    patch, filter = _tower(config).patch, resize_filter(settings, 3)
    settings.require(patch_size=patch)
    slices, most = settings.get(OPTIONS[0], True), settings.positive(OPTIONS[1], 9)
    scale, token = settings.positive(OPTIONS[2], 448), patch * _merge(config, settings)
    if most > MOST_TILES or (not slices and OPTIONS[1] in settings.options):
        raise settings.refusal(OPTIONS[1], f"it needs slice_mode=True, and the most is {MOST_TILES}")

    def fitted(height: float, width: float) -> Pair:
        """That shape at the area of the scale's square, in whole tokens."""
        aspect = width / height
        rows = int(scale / math.sqrt(aspect))
        return _multiple(rows, token), _multiple(int(rows * aspect), token)

    def cut(picture: View) -> Cut:
        whole = picture.resize(*fitted(*picture.size), filter)
        count, shape = (
            min(math.ceil(math.prod(picture.size) / scale**2), most),
            math.log(picture.width / picture.height),
        )
        if not slices or count <= 1:
            return Cut({role: [whole]})
        choices = tilings(max(count - 1, 2), min(count + 1, most))
        columns, rows = min(choices, key=lambda each: (abs(shape - math.log(each[0] / each[1])), -each[1], each[0]))
        height, width = fitted(_multiple(picture.height, rows) / rows, _multiple(picture.width, columns) / columns)
        tiles = picture.resize(rows * height, columns * width, filter).divided(rows, columns)
        return Cut({role: [whole], "tile": tiles}, (rows, columns))

    return cut, {OPTIONS[0]: slices, OPTIONS[1]: most, OPTIONS[2]: scale, "filter": filter}, rule("slices", unit=token)


def _multiple(length: int, step: int) -> int:
    return max(round(length / step), 1) * step


def cutter(config: Config) -> Cutter:
    return Cutter(*_slicer(config, config.image, "whole"))


def sampler(config: Config) -> Sampler:
    settings, (cut, slicing, cut_rule) = config.video, _slicer(config, config.video, "frame")
    settings.require(do_sample_frames=True, stack_frames=1)
    most = settings.positive("max_num_frames", 128)

    def pick(frames: int, duration: float) -> list[int]:
        """One a second, or of a longer video, the most from among its tenths of a second."""
        times: Sequence[float] = range(math.ceil(duration))
        if duration > most:
            times = [
                round(tenth * 0.1, 1) for tenth in np.linspace(0, int(duration / 0.1) - 1, most, dtype=int).tolist()
            ]
        return sorted({min(int(time * frame_rate(frames, duration)), frames - 1) for time in times})

    sizing = {**slicing, "max_num_frames": most}
    return Sampler(pick, lambda frame, count: cut(frame), sizing, rules=(rule("each_second"), cut_rule))


class _Stock(Stock):
    def output(self, inputs: Mapping[str, Any]) -> Any:
        pixels, sizes = (
            inputs[key + "_videos" * (self.modality == "video")] for key in ("pixel_values", "target_sizes")
        )
        features = getattr(self.model, f"get_{self.modality}_features")
        return features(self.placed(pixels), sizes, self.processor.downsample_mode, return_dict=True)


def _phrase(embedding: Embedding) -> Phrase:
    parts, tiles = list[str | int](), 0
    for piece in embedding.pieces:
        if piece.role == "tile":
            new_line = tiles and not tiles % embedding.tiles[1]
            parts += ["\n<slice>" if new_line else "<slice>", piece.tokens, "</slice>"]
        else:
            parts += ["<image>", piece.tokens, "</image>"]
        tiles = tiles + 1 if piece.role == "tile" else 0
    return parts


@dataclass(frozen=True)
class _CanvasHandoff(Handoff):
    """The LM of 4.7 lays slices out on one canvas, by their sizes and by the tokens between them."""

    merge: int = 4

    def token_inputs(self, token_types: Tensor) -> dict[str, Tensor]:
        return {"mm_token_type_ids": token_types}

    def item_inputs(self, embeddings: Sequence[Embedding]) -> dict[str, Tensor]:
        sizes = torch.tensor([(piece.rows, piece.columns) for each in embeddings for piece in each.pieces])
        return {"target_sizes" + "_videos" * (embeddings[0].modality == "video"): sizes * self.merge}

    def positions(self, length: int, runs: Sequence[tuple[range, Embedding]]) -> NoReturn:
        raise PromptError("this model works out its positions from the prompt's ids; use for_transformers()")

    @property
    def rule(self) -> None:
        return None

    def vllm_settings(self) -> dict[str, Any]:
        """transformers always lays out the canvas, and vLLM only if the config says so."""
        return {"hf_overrides": {"uses_mrope_canvas": True}}

    def vllm_facts(self, embedding: Embedding) -> dict[str, Tensor]:
        (sizes,) = self.item_inputs([embedding]).values()
        return {"video_" * (embedding.modality == "video") + "tgt_sizes": sizes}


def dialect(config: Config, spell: Speller) -> Dialect:
    numbered, is_4_7 = config.image.get("use_image_id", True), config.model_type == "minicpmv4_7"

    def placeholder(name: str, default: int, numbered: bool) -> Placeholder:
        label = ("<image_id>{}</image_id>" if numbered else "").format
        return Placeholder(
            token_id(config, name, default), _phrase, label=label, rule=rule("minicpm", numbered=numbered)
        )

    image, video = placeholder("image", 248_056, numbered), placeholder("video", 248_057, numbered and not is_4_7)
    merge = config.model.choice("downsample_mode", "16x", _MERGES)
    return Dialect({"image": image, "video": video}, _CanvasHandoff(merge=merge) if is_4_7 else Handoff())


FAMILY = Family(
    ("minicpmv4_6", "minicpmv4_7"),
    image=Encoder(vision, cutter, "vision_config", OPTIONS, _Stock),
    video=Encoder(partial(vision, video=True), sampler, "vision_config", (*OPTIONS, "max_num_frames"), _Stock),
    dialect=dialect,
)
