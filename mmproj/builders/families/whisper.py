"""Whisper's encoder: a tower with no projector. Its decoder takes whole windows, padding included."""

from torch import Tensor

from mmproj.builders.builder import Builder
from mmproj.builders.family import Encoder, Family
from mmproj.builders.layers import ceil_div, layer_norm, rows_of
from mmproj.builders.layers.mel import HOP, RATE, centred_log_mel
from mmproj.builders.towers.speech import Speech, WindowedStock
from mmproj.hir import Node
from mmproj.spec.config import Config
from mmproj.spec.geometry import Windows


def _tower(config: Config) -> Speech:
    return Speech.read(config.model, width=384, depth=4, heads=6, bands=80)


def audio(config: Config, g: Builder) -> Node:
    tower, w, samples = _tower(config).declared(g), g.weights("model.encoder"), g.samples()
    one = tower.one_window(g, samples.lengths)
    mel = centred_log_mel(g, config.audio, tower.bands, samples, span=one * tower.window, counts=one * 2 * tower.steps)
    x = tower.stem(mel, w, one * tower.steps)
    x, heard = tower.blocks(x, w, x.lengths), ceil_div(samples.lengths, 2 * HOP)
    trimmed = g.features(layer_norm(rows_of(x, heard), w["layer_norm"]))
    return trimmed if config.audio.get("trim_padding", False) else layer_norm(x, w["layer_norm"])


def windows(config: Config) -> Windows:
    return Windows(RATE, _tower(config).window, sizing={"trim_padding": config.audio.get("trim_padding", False)})


class _Stock(WindowedStock):
    def window_rows(self, mel: Tensor, heard: Tensor) -> Tensor:
        windows = self.model.encoder(mel).last_hidden_state
        return windows[heard] if self.config.audio.get("trim_padding", False) else windows.flatten(0, 1)


FAMILY = Family(
    ("whisper",),
    audio=Encoder(audio, windows, section=None, options=("trim_padding",), stock=_Stock),
    spellings=({"^model.": ""},),
)
