"""Granite Speech: a conformer on pairs of mel frames, and a few learned queries that sum up each group of its rows."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mmproj.builders.builder import Builder, Excerpts, Weights
from mmproj.builders.family import Encoder, Family, lm_width, token_id
from mmproj.builders.layers import (
    activation,
    attend_in_groups,
    ceil_div,
    layer_norm,
    linear,
    mlp,
    rows_of,
    zero_padded,
)
from mmproj.builders.layers.mel import HOP, POINTS, RATE, centred_power, htk_edges, near_peak, triangles
from mmproj.builders.towers.block_conformer import BlockConformer
from mmproj.hir import Node, Role, ops
from mmproj.spec.config import Config
from mmproj.spec.dialect import Dialect, Placeholder, Speller
from mmproj.spec.embedding import Embedding
from mmproj.spec.geometry import Windows
from mmproj.spec.handoff import Handoff
from mmproj.spec.stock import Stock

_FFT, _BANDS = 512, 80
_ROW = 2 * HOP
"""The samples in one of the tower's rows."""


def _tower(config: Config) -> BlockConformer:
    return BlockConformer(config.model.section("encoder_config"))


def _grouping(config: Config) -> tuple[int, int]:
    """The tower's rows in a group, and the tokens that they become."""
    rows, rate = config.model.positive("window_size", 15), config.model.positive("downsample_rate", 5)
    if rows % rate:
        raise config.model.refusal("downsample_rate", "it must divide window_size")
    return rows, rows // rate


def _step(config: Config) -> int:
    """The samples after which both a block and a group start."""
    return math.lcm(_tower(config).block, _grouping(config)[0]) * _ROW


def windows(config: Config) -> Windows:
    """With all that a token can see as context, excerpts give the same result as one pass."""
    context = math.ceil(_tower(config).reach * _ROW / _step(config)) * _step(config)
    return Windows(RATE, 4 * context, context, context)


def _log_mel(config: Config, g: Builder, clips: Excerpts) -> Node:
    """Of whole excerpts. The peak leaves their context out, since its outermost frames are reflections."""
    sizes = {"n_fft": _FFT, "win_length": POINTS, "hop_length": HOP, "n_mels": _BANDS}
    config.audio.require(sampling_rate=RATE, **sizes)
    config.audio.section("melspec_kwargs").require(sample_rate=RATE, **sizes)
    filters = g.constant("mel_filters", triangles(htk_edges(_BANDS, 0, RATE / 2), _FFT, RATE))
    lengths, own = clips.samples.lengths, clips.body // HOP + 1
    power = centred_power(g, clips.samples, lengths, lengths // HOP + 1, _FFT)
    level = ops.log10(ops.clamp(ops.matmul(power, filters), low=1e-10))
    return near_peak(level, g.output("peak", ops.item_max(rows_of(level, own, clips.lead // HOP), own), Role.PEAK))


def audio(config: Config, g: Builder) -> Node:
    clips, w = g.excerpts(step=_step(config)), g.weights("projector")
    mel = _log_mel(config, g, clips)
    pairs = rows_of(mel, mel.lengths // 2 * 2).reshape(-1, 2 * _BANDS)
    x = _tower(config).encode(g, pairs, g.weights("encoder"))
    can_be_reflected = ops.clamp(clips.samples.lengths - _FFT // 2, 0, 1)
    x = g.features(rows_of(x, (clips.body + HOP) // _ROW * can_be_reflected, clips.lead // _ROW))
    return linear(_summed_up(config, g, x, w), w["linear"], lm_width(config, 4096))


def _summed_up(config: Config, g: Builder, heard: Node, w: Weights) -> Node:
    """A Q-Former: the queries attend to each other and to a group's rows, with a norm after each step."""
    settings, (group, count) = config.model.section("projector_config"), _grouping(config)
    settings.require(model_type="blip_2_qformer", position_embedding_type="absolute")
    width, heads = settings.positive("hidden_size", 768), settings.positive("num_attention_heads", 12)
    eps, act = settings.positive("layer_norm_eps", 1e-12), activation(settings, "hidden_act", "gelu")
    g.depends_on(group=group, projector_heads=heads, projector_eps=eps, projector_act=act.name)

    def attended(x: Node, source: Node, rows: int, w: Weights) -> Node:
        q, k, v = (
            linear(of, w["attention"][name], width).to(torch.float32).reshape(-1, each, heads, width // heads)
            for name, of, each in (("query", x, count), ("key", source, rows), ("value", source, rows))
        )
        return layer_norm(x + linear(attend_in_groups(q, k, v), w["output.dense"], width), w["output.LayerNorm"], eps)

    groups = ceil_div(heard.lengths, group)
    heard = zero_padded(heard, groups * group)
    queries = layer_norm(w["query"](1, count, width).reshape(-1, width), w["qformer.layernorm"], eps)
    x = ops.take(queries, ops.positions(groups * count) % count)
    for number in range(settings.positive("num_hidden_layers", 12)):
        layer = w["qformer.encoder.layer"][number]
        x = attended(x, x, count, layer["attention"])
        if number % settings.positive("cross_attention_frequency", 2) == 0:
            x = attended(x, heard, group, layer["crossattention"])
        hidden, out = settings.positive("intermediate_size", 3072), layer["output_query"]
        y = mlp(x, layer["intermediate_query.dense"], out["dense"], hidden, width, act)
        x = layer_norm(x + y, out["LayerNorm"], eps)
    return x


class _Handoff(Handoff):
    def item_inputs(self, embeddings: Sequence[Embedding]) -> dict[str, Tensor]:
        """`generate` turns the LM's adapter for speech off unless it is given features, even if they are empty."""
        return {"input_features": torch.empty(1, 0)}

    def vllm_facts(self, embedding: Embedding) -> dict[str, Tensor]:
        return {}


def dialect(config: Config, spell: Speller) -> Dialect:
    return Dialect({"audio": Placeholder(token_id(config, "audio", 49_155), as_text=True)}, _Handoff())


class _Stock(Stock):
    def inputs(self, items: Sequence[Any], **settings: Any) -> Mapping[str, Any]:
        return dict(self.processor(list(items), **settings))


FAMILY = Family(
    ("granite_speech",),
    audio=Encoder(audio, windows, "encoder_config", stock=_Stock),
    dialect=dialect,
    spellings=({"^": "model."},),
)
