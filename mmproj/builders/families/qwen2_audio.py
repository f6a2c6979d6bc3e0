"""Qwen2-Audio: Whisper's encoder with the padding masked, so the padding is never computed. Pairs are averaged."""

from mmproj.builders.builder import Builder
from mmproj.builders.family import Encoder, Family, lm_width, token_id
from mmproj.builders.layers import ceil_div, layer_norm, linear
from mmproj.builders.layers.mel import HOP, RATE, centred_log_mel
from mmproj.builders.towers.speech import Speech
from mmproj.hir import Node, ops
from mmproj.spec.config import Config
from mmproj.spec.dialect import LLAVA_TABLES, Dialect, Handoff, Slot, Speller
from mmproj.spec.geometry import Windows


def _tower(config: Config) -> Speech:
    return Speech.read(config.model.section("audio_config"), width=1280, depth=32, heads=20)


def audio(config: Config, g: Builder) -> Node:
    tower, w, samples = _tower(config), g.weights("audio_tower"), g.samples()
    span = tower.one_window(g, samples.lengths) * tower.window
    frames = ceil_div(samples.lengths, HOP)
    # The convolutions and the maximum see two frames of the padding, and silence is not zero in a log-mel.
    mel = centred_log_mel(g, config.audio, tower.bands, samples, span, ops.clamp(frames + 2, high=2 * tower.steps))
    x = tower.stem(mel, w, ceil_div(frames, 2))
    x = tower.blocks(x, w, x.lengths)
    x = ops.reduce(ops.frames(x, x.lengths, x.lengths // 2, size=2, hop=2, pad=0), 1, "mean")
    x = g.output("features", layer_norm(x, w["layer_norm"]))
    return linear(x, g.weights("multi_modal_projector.linear"), lm_width(config, 4096))


def dialect(config: Config, spell: Speller) -> Dialect:
    slot = Slot(token_id(config, "audio", 151_646), delimiters=("<|audio_bos|>", "<|audio_eos|>"))
    return Dialect({"audio": slot}, Handoff(LLAVA_TABLES, vllm="media"))


FAMILY = Family(
    audio=Encoder(audio, lambda config: Windows(RATE, _tower(config).window), "audio_config"),
    dialect=dialect,
    spellings=(("", "model."),),
)
