"""Qwen3-ASR: three strided convolutions on each second of the mel, then attention within blocks of 8 s."""

from collections.abc import Mapping, Sequence
from typing import Any

from mmproj.builders.builder import Builder
from mmproj.builders.family import Encoder, Family, thinker, token_id
from mmproj.builders.towers.qwen_speech import QwenSpeech
from mmproj.builders.towers.speech import Speech
from mmproj.hir import Node
from mmproj.spec.config import Config
from mmproj.spec.dialect import Dialect, Placeholder, Speller
from mmproj.spec.geometry import Windows
from mmproj.spec.handoff import Handoff
from mmproj.spec.stock import Stock


def _tower(config: Config) -> QwenSpeech:
    settings = thinker(config).model.section("audio_config")
    return QwenSpeech(settings, config.audio, Speech.read(settings, width=1024, depth=24, heads=16))


def audio(config: Config, g: Builder) -> Node:
    if "thinker_config" in config.model:
        w = g.weights("thinker.audio_tower")
        projector = w["proj1"], w["proj2"]
    else:
        w = g.weights("model.audio_tower")
        projector = g.weights("model.multi_modal_projector.linear_1"), g.weights("model.multi_modal_projector.linear_2")
    return _tower(config).tokens(g, w, projector, config.audio.get("min_length", 8000))


def windows(config: Config) -> Windows:
    return _tower(config).windows()


def dialect(config: Config, spell: Speller) -> Dialect:
    clip = Placeholder(token_id(thinker(config), "audio", 151_676), delimiters=("<|audio_start|>", "<|audio_end|>"))
    tables = "model.language_model.embed_tokens", "thinker.model.embed_tokens"
    return Dialect({"audio": clip}, Handoff(tables))


class _Stock(Stock):
    def inputs(self, items: Sequence[Any], **settings: Any) -> Mapping[str, Any]:
        mel = super().inputs(items, padding=True, return_attention_mask=True, **settings)
        return {"input_features": mel["input_features"], "input_features_mask": mel["attention_mask"]}


FAMILY = Family(("qwen3_asr",), audio=Encoder(audio, windows, section=None, stock=_Stock), dialect=dialect)
