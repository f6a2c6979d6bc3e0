"""Voxtral: Whisper's encoder on padded windows that share one mel, with four steps stacked into a token."""

from collections.abc import Mapping, Sequence
from typing import Any

from mmproj.builders.builder import Builder
from mmproj.builders.family import Encoder, Family, lm_width, token_id
from mmproj.builders.layers import activation, layer_norm, mlp
from mmproj.builders.layers.mel import CONTEXT, HOP, RATE, centred_log_mel
from mmproj.builders.towers.speech import Speech
from mmproj.hir import Node, ops
from mmproj.spec.config import Config
from mmproj.spec.dialect import Dialect, Placeholder, Speller
from mmproj.spec.geometry import Windows
from mmproj.spec.handoff import Handoff
from mmproj.spec.stock import Stock


def _tower(config: Config) -> Speech:
    return Speech.read(config.model.section("audio_config"), width=1280, depth=32, heads=20)


def audio(config: Config, g: Builder) -> Node:
    tower, w, clips = _tower(config).declared(g), g.weights("audio_tower"), g.excerpts(step=HOP)
    one = tower.one_window(g, clips.body)
    # Only the clip's own end is reflected: after any other window comes more of the padded clip.
    span = clips.lead + one * tower.window + clips.trail + ops.clamp(clips.trail, high=1) * CONTEXT
    mel = centred_log_mel(g, config.audio, tower.bands, clips.samples, span, one * 2 * tower.steps, clips.lead)
    x = tower.stem(mel, w, one * tower.steps)
    x = g.features(layer_norm(tower.blocks(x, w, x.lengths), w["layer_norm"]))

    w, width = g.weights("multi_modal_projector"), lm_width(config, 3072)
    act = activation(config.model, "projector_hidden_act", "gelu")
    g.depends_on(projector_act=act.name)
    return mlp(x.reshape(-1, tower.hidden), w["linear_1"], w["linear_2"], width, width, act, bias=False)


# Mistral publishes no template: its own library builds prompts in code, and joins neighbouring turns of one role.
TEMPLATE = r"""
{{- raise_exception("this model's prompts take no tools") if tools else "<s>" }}
{%- set last = namespace(text=false) %}
{%- set ends = {
    "system": ["[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"], "user": ["[INST]", "[/INST]"], "assistant": ["", "</s>"]
} %}
{%- for message in messages %}
    {{- raise_exception("this model's prompts take no tools") if message.role not in ends or message.tool_calls }}
    {%- set joins = message.role != "system" %}
    {%- if not (joins and loop.previtem and loop.previtem.role == message.role) %}
        {{- ends[message.role][0] }}{% set last.text = false %}
    {%- endif %}
    {%- for part in ([{"type": "text", "text": message.content}] if message.content is string else message.content) %}
        {%- if part.type != "text" %}[AUDIO]{% set last.text = false %}
        {%- elif part.text %}
            {{- "\n\n" if last.text }}{{ part.text.rstrip(" ") if message.role == "assistant" else part.text }}
            {%- set last.text = true %}
        {%- endif %}
    {%- endfor %}
    {%- if not (joins and loop.nextitem and loop.nextitem.role == message.role) %}{{ ends[message.role][1] }}{% endif %}
{%- endfor %}""".strip()


def dialect(config: Config, spell: Speller) -> Dialect:
    clip = Placeholder(token_id(config, "audio", 24), lambda rows: ["[BEGIN_AUDIO]", len(rows)])
    return Dialect({"audio": clip}, Handoff(), template=TEMPLATE)


class _Stock(Stock):
    def inputs(self, items: Sequence[Any], **settings: Any) -> Mapping[str, Any]:
        whole = {"padding": True, "truncation": False, "pad_to_multiple_of": self.processor.n_samples}
        mel = super().inputs(items, **whole, **settings)["input_features"]
        return {"input_features": mel.unflatten(-1, (-1, self.processor.nb_max_frames)).transpose(1, 2).flatten(0, 1)}


FAMILY = Family(
    ("voxtral",),
    audio=Encoder(
        audio, lambda config: Windows(RATE, _tower(config).window, CONTEXT, CONTEXT), "audio_config", stock=_Stock
    ),
    dialect=dialect,
    spellings=({"^": "model."},),
)
