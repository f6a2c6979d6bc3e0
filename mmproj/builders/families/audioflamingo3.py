"""Audio Flamingo 3: Qwen2-Audio's tower, through a two-layer projector."""

from mmproj.builders.builder import Builder
from mmproj.builders.family import Encoder, Family, lm_width, token_id
from mmproj.builders.layers import activation, mlp
from mmproj.builders.layers.mel import RATE
from mmproj.builders.towers.speech import MaskedStock, Speech
from mmproj.hir import Node
from mmproj.spec.config import Config
from mmproj.spec.dialect import Dialect, Placeholder, Speller
from mmproj.spec.geometry import Windows
from mmproj.spec.handoff import Handoff


def _tower(config: Config) -> Speech:
    return Speech.read(config.model.section("audio_config"), width=1280, depth=32, heads=20)


def audio(config: Config, g: Builder) -> Node:
    x = _tower(config).declared(g).unpadded(g, config.audio, g.weights("audio_tower"))
    w, width = g.weights("multi_modal_projector"), lm_width(config, 4096)
    g.depends_on(projector_act=(act := activation(config.model, "projector_hidden_act", "gelu")).name)
    return mlp(x, w["linear_1"], w["linear_2"], width, width, act, config.model.get("projector_bias", True))


def dialect(config: Config, spell: Speller) -> Dialect:
    return Dialect({"audio": Placeholder(token_id(config, "audio", 151_669))}, Handoff())


FAMILY = Family(
    ("audioflamingo3",),
    audio=Encoder(audio, lambda config: Windows(RATE, _tower(config).window), "audio_config", stock=MaskedStock),
    dialect=dialect,
    spellings=({"^": "model."},),
)
