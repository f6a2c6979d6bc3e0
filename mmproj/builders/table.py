"""The table of families, and what a config means in its terms."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, get_args

from mmproj.builders.families import (
    gemma3,
    gemma4,
    gemma4_unified,
    idefics3,
    llava,
    qwen2_audio,
    qwen2_vl,
    qwen3_asr,
    qwen3_vl,
    raw,
    voxtral,
    whisper,
)
from mmproj.builders.family import Encoder, Family
from mmproj.errors import ConfigError
from mmproj.spec.config import Config, Modality
from mmproj.spec.dialect import Dialect, Speller

FAMILIES: dict[str, Family] = {
    "gemma3": gemma3.FAMILY,
    "gemma4": gemma4.FAMILY,
    "gemma4_unified": gemma4_unified.FAMILY,
    "idefics3": idefics3.IDEFICS3,
    "llava": llava.FAMILY,
    "qwen2_5_vl": qwen2_vl.QWEN2_5,
    "qwen2_audio": qwen2_audio.FAMILY,
    "qwen2_vl": qwen2_vl.QWEN2,
    "qwen3_5": qwen3_vl.QWEN3_5,
    "qwen3_5_moe": qwen3_vl.QWEN3_5,
    "qwen3_asr": qwen3_asr.FAMILY,
    "qwen3_vl": qwen3_vl.QWEN3,
    "qwen3_vl_moe": qwen3_vl.QWEN3,
    "smolvlm": idefics3.SMOLVLM,
    "voxtral": voxtral.FAMILY,
    "whisper": whisper.FAMILY,
}


def family_of(config: Config) -> Family:
    if config.model_type == raw.MODEL_TYPE:
        return raw.FAMILY
    if config.model_type not in FAMILIES:
        raise ConfigError(f"model_type {config.model_type!r} is not supported; choose from {', '.join(FAMILIES)}")
    return FAMILIES[config.model_type]


def _encoders(config: Config) -> dict[Modality, Encoder[Any]]:
    encoders = {modality: getattr(family_of(config), modality) for modality in get_args(Modality)}
    found = {name: e for name, e in encoders.items() if e and (e.section is None or e.section in config.model)}
    if config.graph is not None:
        found = {name: encoder for name, encoder in found.items() if name == config.graph.get("modality")}
    if not found:
        raise ConfigError(f"this {config.model_type} config describes no encoder; use the multimodal checkpoint")
    return found


def dialect_of(config: Config) -> Callable[[Config, Speller], Dialect] | None:
    """A bundle with a projector of its own feeds an LM that its config does not know."""
    return family_of(config).dialect if config.graph is None else None


def modalities(config: Config) -> tuple[Modality, ...]:
    return tuple(_encoders(config))


def encoder_for(config: Config, modality: Modality) -> Encoder[Any]:
    if modality not in (encoders := _encoders(config)):
        raise ConfigError(f"this {config.model_type} model takes no {modality}; it takes {' and '.join(encoders)}")
    return encoders[modality]


def options_of(config: Config) -> dict[str, tuple[Modality, str]]:
    """Each preprocessing option, with the modality and the setting that it is for. Video's start with `video_`."""
    return {
        f"video_{key}" if modality == "video" else key: (modality, key)
        for modality, encoder in _encoders(config).items()
        for key in encoder.options
    }


def with_options(config: Config, options: Mapping[str, Any]) -> Config:
    """The config with a caller's preprocessing options."""
    known = options_of(config)
    for option in options.keys() - known.keys():
        offer = f"its options are {', '.join(known)}" if known else "it has no preprocessing options"
        raise ConfigError(f"{config.model_type} has no option {option!r}; {offer}")
    for modality in modalities(config):
        if changes := {known[name][1]: value for name, value in options.items() if known[name][0] == modality}:
            config = replace(config, **{modality: getattr(config, modality).updated(changes)})
    return config
