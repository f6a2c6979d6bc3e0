"""Qwen2.5-Omni and Qwen3-Omni: the vision towers of their generations, and audio towers that hear short stretches."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mmproj.builders.builder import Builder, Weights
from mmproj.builders.families import qwen2_vl, qwen3_vl
from mmproj.builders.family import Encoder, Family, thinker
from mmproj.builders.layers import ceil_div, layer_norm, linear, rows_of, sinusoids, split_heads
from mmproj.builders.layers.mel import CONTEXT, HOP, POINTS, RATE, centred_log_mel
from mmproj.builders.layers.patches import CLIP_MEAN, CLIP_STD
from mmproj.builders.omni_handoff import OmniHandoff, omni_dialect
from mmproj.builders.towers.qwen_speech import QwenSpeech
from mmproj.builders.towers.qwen_vit import AREA_OPTIONS, VIDEO_OPTIONS, QwenVit
from mmproj.builders.towers.speech import Speech, mean_pairs
from mmproj.hir import Node, ops
from mmproj.spec.config import Config, Settings
from mmproj.spec.dialect import Dialect, Speller
from mmproj.spec.geometry import Sampler, Windows
from mmproj.spec.stock import Stock

_BEYOND = 4
"""The frames after an excerpt that may hold the clip's peak, and lie in no other: too few for a token, or padding."""
_SHORTEST = POINTS // 2 + 1
"""Fewer samples cannot be reflected at their ends."""


def _speech(config: Config) -> tuple[Settings, Speech]:
    settings = thinker(config).model.section("audio_config")
    return settings, Speech.read(settings, width=1280, depth=32, heads=20)


def vision2_5(config: Config, g: Builder, video: bool = False) -> Node:
    tower = QwenVit(thinker(config), video, default_patch=14)

    def project(x: Node, w: Weights) -> list[Node]:
        return [split_heads(linear(x, w[name], x.width), tower.heads) for name in "qkv"]

    return qwen2_vl.windowed(tower, g, g.weights("thinker.visual"), project)


def windows2_5(config: Config) -> Windows:
    """Each is convolved and attends alone."""
    if (steps := _speech(config)[0].positive("n_window", 100)) % 2:
        raise _speech(config)[0].refusal("n_window", "its rows are averaged in pairs, so it must be even")
    return Windows(RATE, 2 * steps * HOP, CONTEXT, CONTEXT + _BEYOND * HOP)


def audio2_5(config: Config, g: Builder) -> Node:
    (settings, tower), w, clips = _speech(config), g.weights("thinker.audio_tower"), g.excerpts(step=HOP)
    window, frames = windows2_5(config).length, ceil_div(clips.body, HOP)
    fits = g.guard(clips.body <= window, f"a window holds {window} samples; cut longer clips into windows")
    g.depends_on(window=window)

    span = clips.samples.lengths + 2 * _BEYOND * HOP
    mel = centred_log_mel(g, config.audio, tower.bands, clips.samples, span, frames + _BEYOND, clips.lead)
    x = tower.declared(g).convolved(rows_of(mel, frames), w, ceil_div(frames, 2))
    table = g.constant("positions", sinusoids(window // HOP // 2, tower.width))
    x = x + ops.take(table, ops.positions(x.lengths)).after(fits)
    x = g.features(layer_norm(mean_pairs(tower.blocks(x, w, x.lengths)), w["ln_post"]))
    return linear(x, w["proj"], settings.positive("output_dim", 3584))


def vision3(config: Config, g: Builder, video: bool = False) -> Node:
    tower = QwenVit(thinker(config), video, default_patch=16)
    names = qwen3_vl.Names("thinker.visual", "merger_list", "ln_q", "mlp.0", "mlp.2")
    return qwen3_vl.tapped(tower, g, names, (CLIP_MEAN, CLIP_STD), deepstack=True, out=3584)


def _speech3(config: Config) -> QwenSpeech:
    settings, tower = _speech(config)
    settings.require(n_window=50)  # the model counts 13 rows to a chunk, whatever its length
    return QwenSpeech(settings, config.audio, tower)


def audio3(config: Config, g: Builder) -> Node:
    w = g.weights("thinker.audio_tower")
    return _speech3(config).tokens(g, w, (w["proj1"], w["proj2"]), _SHORTEST, pads=False)


def _frame_area(config: Config, patch: int) -> dict[str, int]:
    """The processor sets the bounds on a frame's area, whatever the file says."""
    bounds = {"shortest_edge": ("min_pixels", 128), "longest_edge": ("max_pixels", 768)}
    return {
        edge: config.video.positive(key, 1) if key in config.video.options else tokens * (2 * patch) ** 2
        for edge, (key, tokens) in bounds.items()
    }


def sampler(config: Config, patch: int) -> Sampler:
    area = dict(zip(AREA_OPTIONS, _frame_area(config, patch).values(), strict=True))
    return qwen2_vl.sampler(replace(thinker(config), video=config.video.updated(area)), patch)


class _Stock(Stock):
    def inputs(self, items: Sequence[Any], **settings: Any) -> Mapping[str, Any]:
        is_3 = self.config.model_type.startswith("qwen3")
        if self.modality == "video":
            return super().inputs(items, size=_frame_area(self.config, 16 if is_3 else 14), **settings)
        # Qwen2.5-Omni pads to 300 s. It would also cut there.
        length = max(max(map(len, items)) + 2 * POINTS, self.processor.n_samples) // HOP * HOP
        padding = {"padding": True, "truncation": False} if is_3 else {"padding": "max_length", "max_length": length}
        clips = [np.pad(clip, (0, max(_SHORTEST - len(clip), 0) * is_3)) for clip in items]
        mel = super().inputs(clips, return_attention_mask=True, **padding, **settings)
        return {"input_features": mel["input_features"], "feature_attention_mask": mel["attention_mask"]}


class _Handoff2_5(OmniHandoff):
    def frames(self, rows: int) -> int:
        return 4 * rows


class _Handoff3(OmniHandoff):
    def frames(self, rows: int) -> int:
        return rows // 13 * 100 + rows % 13 * 8


def dialect2_5(config: Config, spell: Speller) -> Dialect:
    seconds = thinker(config).model.positive("seconds_per_chunk", 2.0)
    return omni_dialect(config, spell, partial(_Handoff2_5, seconds_per_turn=seconds))


def _family(
    model_type: str,
    name: str,
    patch: int,
    vision: Callable[..., Node],
    audio: Encoder[Windows],
    dialect: Callable[[Config, Speller], Dialect],
) -> Family:
    return Family(
        (model_type, f"{model_type}_thinker"),
        image=Encoder(vision, lambda config: QwenVit(thinker(config), False, patch).cutter(), None, AREA_OPTIONS),
        video=Encoder(partial(vision, video=True), partial(sampler, patch=patch), None, VIDEO_OPTIONS, _Stock),
        audio=audio,
        dialect=dialect,
        spellings=({"^thinker.": ""}, {"^thinker.": "model."}),
        stock_class=f"{name}ThinkerForConditionalGeneration",
    )


_hearing = partial(Encoder, section=None, options=("use_audio_in_video",), stock=_Stock)

QWEN2_5 = _family("qwen2_5_omni", "Qwen2_5Omni", 14, vision2_5, _hearing(audio2_5, windows2_5), dialect2_5)
QWEN3 = _family(
    "qwen3_omni_moe",
    "Qwen3OmniMoe",
    16,
    vision3,
    _hearing(audio3, lambda config: _speech3(config).windows()),
    partial(omni_dialect, kind=_Handoff3),
)
