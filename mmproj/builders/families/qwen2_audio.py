"""Qwen2-Audio: Whisper's encoder with the padding masked, so the padding is never computed. Pairs are averaged."""

from torch import Tensor

from mmproj.builders.builder import Builder
from mmproj.builders.family import Encoder, Family, lm_width, token_id
from mmproj.builders.layers import linear
from mmproj.builders.layers.mel import RATE
from mmproj.builders.towers.speech import Speech, WindowedStock
from mmproj.hir import Node
from mmproj.spec.config import Config
from mmproj.spec.dialect import Dialect, Placeholder, Speller
from mmproj.spec.embedding import Embedding
from mmproj.spec.geometry import Windows
from mmproj.spec.handoff import Handoff


def _tower(config: Config) -> Speech:
    return Speech.read(config.model.section("audio_config"), width=1280, depth=32, heads=20)


def audio(config: Config, g: Builder) -> Node:
    x = _tower(config).declared(g).unpadded(g, config.audio, g.weights("audio_tower"))
    return linear(x, g.weights("multi_modal_projector.linear"), lm_width(config, 4096))


class _Handoff(Handoff):
    def vllm_item(self, embedding: Embedding) -> dict[str, Tensor]:
        return {"audio_embeds": embedding.tensor.cpu()}


def dialect(config: Config, spell: Speller) -> Dialect:
    clip = Placeholder(token_id(config, "audio", 151_646), delimiters=("<|audio_bos|>", "<|audio_eos|>"))
    return Dialect({"audio": clip}, _Handoff())


class _Stock(WindowedStock):
    def window_rows(self, mel: Tensor, heard: Tensor) -> Tensor:
        mask = heard[:, None, None].expand(-1, 1, heard.shape[1], -1)
        features = self.model.audio_tower(mel, attention_mask=mask).last_hidden_state
        return self.model.multi_modal_projector(features)[heard[:, 1::2]]


FAMILY = Family(
    ("qwen2_audio",),
    audio=Encoder(audio, lambda config: Windows(RATE, _tower(config).window), "audio_config", stock=_Stock),
    dialect=dialect,
    spellings=({"^": "model."},),
)
