"""GLM-ASR: Whisper's stem and rotary blocks on padded windows, with four steps stacked into a token."""

import numpy as np
import torch

from mmproj.builders.builder import Builder
from mmproj.builders.family import Encoder, Family, lm_width, token_id
from mmproj.builders.layers import (
    Block,
    Tables,
    activation,
    ceil_div,
    layer_norm,
    mlp,
    plain_mlp,
    rope_theta,
    rows_of,
    self_attention,
)
from mmproj.builders.layers.mel import HOP, RATE, centred_log_mel
from mmproj.builders.towers.speech import MaskedStock, Speech
from mmproj.hir import Node, ops
from mmproj.spec.config import Config, Settings
from mmproj.spec.dialect import Dialect, Placeholder, Speller
from mmproj.spec.geometry import Windows
from mmproj.spec.handoff import Handoff


def _tower(config: Config) -> Speech:
    settings = config.model.section("audio_config")
    tower = Speech.read(settings, width=1280, depth=32, heads=20)
    settings.require(
        num_key_value_heads=tower.heads, head_dim=tower.width // tower.heads, intermediate_size=4 * tower.width
    )
    config.audio.require(chunk_length=tower.window / RATE)
    return tower._replace(act=activation(settings, "hidden_act", "gelu"))


def _rotary(g: Builder, settings: Settings, tower: Speech, steps: Node) -> Tables:
    """Only the first half of a head turns, so the other half is a second group whose angles are zero."""
    for each in (settings, settings.section("rope_parameters")):
        each.require(partial_rotary_factor=0.5)
    g.depends_on(rope_theta=(theta := rope_theta(settings, 1e4)))
    count = tower.width // tower.heads // 4
    angles = np.multiply.outer(np.arange(tower.steps), np.outer([1, 0], theta ** -(np.arange(count) / count)))
    turns = ops.take(g.constant("rotary_angles", angles), ops.positions(steps))
    return ops.cos(turns), ops.sin(turns)


def audio(config: Config, g: Builder) -> Node:
    tower, w, samples = _tower(config).declared(g), g.weights("audio_tower"), g.samples()
    one = tower.one_window(g, samples.lengths)
    mel = centred_log_mel(g, config.audio, tower.bands, samples, one * tower.window, one * 2 * tower.steps)
    x = tower.convolved(mel, w, one * tower.steps)
    tables = _rotary(g, config.model.section("audio_config"), tower, x.lengths)
    block = Block(
        layer_norm,
        lambda x, w: self_attention(x, w["self_attn"], tower.heads, x.lengths, "qvo", "o_proj", tables),
        plain_mlp(tower.hidden, tower.act),
        ("input_layernorm", "post_attention_layernorm"),
    )
    x = x.to(torch.float32)  # as in Whisper, a few channels of the residual may grow huge
    for number in range(tower.depth):
        x = block(x, w["layers"][number])
    # The padding is attended to, but gives no tokens.
    x = g.features(layer_norm(rows_of(x, ceil_div(samples.lengths, 2 * HOP) // 4 * 4), w["norm"]))

    w, width = g.weights("multi_modal_projector"), lm_width(config, 2048)
    g.depends_on(projector_act=(act := activation(config.model, "projector_hidden_act", "gelu")).name)
    return mlp(x.reshape(-1, 4 * x.width), w["linear_1"], w["linear_2"], 2 * width, width, act)


def dialect(config: Config, spell: Speller) -> Dialect:
    clip = Placeholder(token_id(config, "audio", 59_260), delimiters=("<|begin_of_audio|>", "<|end_of_audio|>"))
    return Dialect({"audio": clip}, Handoff())


FAMILY = Family(
    ("glmasr",),
    audio=Encoder(audio, lambda config: Windows(RATE, _tower(config).window), "audio_config", stock=MaskedStock),
    dialect=dialect,
    spellings=({"^": "model."},),
)
