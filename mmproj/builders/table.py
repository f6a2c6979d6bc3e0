"""The table of families, and what a config means in its terms."""

import json
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import replace
from importlib import import_module
from typing import Any, get_args

from mmproj.builders import families
from mmproj.builders.families import raw
from mmproj.builders.family import Encoder, Family
from mmproj.errors import ConfigError
from mmproj.plumbing.words import suggestion
from mmproj.spec.config import Config, Modality
from mmproj.spec.dialect import Dialect, Speller

FAMILIES: list[Family] = [
    value
    for file in pkgutil.iter_modules(families.__path__)
    for value in vars(import_module(f"{families.__name__}.{file.name}")).values()
    if isinstance(value, Family)
]
MODEL_TYPES = sorted({name for family in FAMILIES for name in family.model_types} - {raw.MODEL_TYPE})


def family_of(config: Config) -> Family:
    """A family that names its configs goes before one that takes all of a model type."""
    found = [
        each for each in FAMILIES if config.model_type in each.model_types and (not each.when or each.when(config))
    ]
    if not found:
        raise ConfigError(f"model_type {config.model_type!r} is not supported; choose from {', '.join(MODEL_TYPES)}")
    return min(found, key=lambda family: family.when is None)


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
    """Those that a checkpoint with this config takes."""
    return tuple(_encoders(config))


def encoder_for(config: Config, modality: Modality) -> Encoder[Any]:
    """How the config's family takes this modality. Raises ConfigError if it does not."""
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
        raise ConfigError(f"{config.model_type} has no option {option!r}{suggestion(option, known)}; {offer}")
    for option, value in options.items():
        modality, key = known[option]
        if isinstance(usual := getattr(config, modality).values.get(key), dict) and not isinstance(value, dict | None):
            example = json.dumps(
                {name: value if isinstance(value, int) else each for name, each in usual.items() if each}
            )
            raise ConfigError(f"{option} takes a mapping, not {value!r}: give {example}, or -o '{option}={example}'")
    for modality in modalities(config):
        if changes := {known[name][1]: value for name, value in options.items() if known[name][0] == modality}:
            config = replace(config, **{modality: getattr(config, modality).updated(changes)})
    return config


def among_several(config: Config, modality: Modality) -> Config:
    """The config for an item that shares its prompt with others of its modality. For most families, the same one."""
    settings, options = getattr(config, modality), encoder_for(config, modality).among_several
    changes = {key: value for key, value in options.items() if key not in settings.options}
    return replace(config, **{modality: settings.updated(changes)}) if changes else config
