"""Qwen3-ASR: three strided convolutions on each second of the mel, then attention within blocks of 8 s."""

from collections.abc import Mapping, Sequence
from typing import Any

from mmproj.builders.builder import Builder, Weights
from mmproj.builders.family import Encoder, Family
from mmproj.builders.layers import (
    blocks_of,
    ceil_div,
    gelu,
    layer_norm,
    linear,
    mlp,
    rows_of,
    sinusoids,
    zero_padded,
)
from mmproj.builders.layers.mel import CONTEXT, HOP, RATE, centred_log_mel
from mmproj.builders.towers.speech import Speech
from mmproj.hir import Node, ops
from mmproj.spec.config import Config, Settings
from mmproj.spec.dialect import Dialect, Placeholder, Speller
from mmproj.spec.geometry import Windows
from mmproj.spec.handoff import Handoff
from mmproj.spec.stock import Stock


def _model(config: Config) -> Settings:
    """The original repositories keep everything under thinker_config."""
    return config.model.section("thinker_config") if "thinker_config" in config.model else config.model


def _settings(config: Config) -> Settings:
    return _model(config).section("audio_config")


def _chunking(config: Config) -> tuple[int, int]:
    """The frames in a chunk, and the chunks in a block of attention."""
    chunk = 2 * _settings(config).positive("n_window", 50)
    config.audio.require(n_window=chunk // 2)
    return chunk, _settings(config).positive("n_window_infer", 800) // chunk


def audio(config: Config, g: Builder) -> Node:
    settings, (chunk, block), clips = _settings(config), _chunking(config), g.excerpts(step=HOP)
    tower = Speech.read(settings, width=1024, depth=24, heads=16).declared(g)
    least = config.audio.get("min_length", 8000)
    g.depends_on(chunk=chunk, block=block, bands=tower.bands, min_length=least)
    if "thinker_config" in config.model:
        w = g.weights("thinker.audio_tower")
        projector = w["proj1"], w["proj2"]
    else:
        w = g.weights("model.audio_tower")
        projector = g.weights("model.multi_modal_projector.linear_1"), g.weights("model.multi_modal_projector.linear_2")

    # A short clip is padded with silence; the last excerpt of a long one is not.
    shortest = ops.clamp(1 - clips.lead, low=0) * least
    span = ops.clamp(clips.samples.lengths, low=shortest)
    frames = (span - clips.lead - clips.trail) // HOP
    mel = centred_log_mel(g, config.audio, tower.bands, clips.samples, span, frames, clips.lead)
    x = zero_padded(mel, ceil_div(frames, chunk) * chunk).reshape(-1, chunk, tower.bands, 1)
    x = linear(_stem(x, w, settings.positive("downsample_hidden_size", 480)), w["conv_out"], tower.width, bias=False)

    steps = x.extent(1)
    x = (x + g.constant("positions", sinusoids(steps, tower.width))).reshape(-1, tower.width)
    x = rows_of(x, frames // chunk * steps + ceil_div(frames % chunk, 8))
    x = tower.blocks(x, w, blocks_of(x.lengths, block * steps), whisper=False)
    x = g.features(layer_norm(x, w["ln_post"]))
    return mlp(x, *projector, tower.width, settings.positive("output_dim", 3584), tower.act)


def _stem(x: Node, w: Weights, channels: int) -> Node:
    """[chunks, frames, bands, 1] to [chunks, frames / 8, channels * bands / 8]."""
    for conv in (w["conv2d1"], w["conv2d2"], w["conv2d3"]):
        kernel = conv["weight"](channels, x.width, 3, 3).permute(0, 3, 2, 1)
        x = gelu(ops.strided_conv(x, kernel, conv["bias"](channels), pad_steps=1))
    return x.permute(0, 1, 3, 2).reshape(-1, x.extent(1), channels * x.extent(2))


def windows(config: Config) -> Windows:
    chunk, block = _chunking(config)
    return Windows(RATE, block * chunk * HOP, CONTEXT, CONTEXT)


def dialect(config: Config, spell: Speller) -> Dialect:
    clip = Placeholder(_model(config).get("audio_token_id", 151_676), delimiters=("<|audio_start|>", "<|audio_end|>"))
    tables = "model.language_model.embed_tokens", "thinker.model.embed_tokens"
    return Dialect({"audio": clip}, Handoff(tables))


class _Stock(Stock):
    def inputs(self, items: Sequence[Any], **settings: Any) -> Mapping[str, Any]:
        mel = super().inputs(items, padding=True, return_attention_mask=True, **settings)
        return {"input_features": mel["input_features"], "input_features_mask": mel["attention_mask"]}


FAMILY = Family(("qwen3_asr",), audio=Encoder(audio, windows, section=None, stock=_Stock), dialect=dialect)
