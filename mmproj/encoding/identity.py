"""An embedding is known by the function that made it: the weights' values, and the settings that its family declares.

No refactor may change what these give, since stores hold it. Golden tests pin it.
"""

import json
from collections.abc import Mapping
from typing import Any

import torch
import xxhash
from torch import Tensor

from mmproj import builders
from mmproj.encoding.recipe import Recipe
from mmproj.spec.config import Config, Modality

_VALUES_AT_ONCE = 1 << 20


def fingerprint_of(config: Config, recipes: Mapping[Modality, Recipe], weights: Mapping[str, Tensor]) -> str:
    """The LM has no part in it, and neither has the dtype in which the values were saved, nor any sizing."""
    described = {
        "model_type": config.model_type,
        "revision": builders.family_of(config).revision,
        "settings": declared_settings(recipes),
        "weights": {name: list(tensor.shape) for name, tensor in weights.items()},
    }
    digest = xxhash.xxh3_128(json.dumps(described, sort_keys=True).encode())
    for name in sorted(weights):
        for part in weights[name].reshape(-1).split(_VALUES_AT_ONCE):
            digest.update(part.to("cpu", torch.float32).contiguous().numpy().data)
    return digest.hexdigest()


def declared_settings(recipes: Mapping[Modality, Recipe]) -> dict[str, Any]:
    """Those that the graphs depend on. With others, it is another model."""
    rate = {"audio.sampling_rate": recipes["audio"].geometry.rate} if "audio" in recipes else {}
    return _by_modality({modality: recipe.settings for modality, recipe in recipes.items()}) | rate


def sizing_settings(recipes: Mapping[Modality, Recipe]) -> dict[str, Any]:
    """Those that say how items are cut. With others, it is the same model, and another store."""
    return _by_modality({modality: recipe.geometry.sizing for modality, recipe in recipes.items()})


def _by_modality(settings: Mapping[Modality, Mapping[str, Any]]) -> dict[str, Any]:
    """As JSON gives them back, and with 2.0 as 2, since files write it either way."""
    named = {f"{modality}.{key}": value for modality, own in settings.items() for key, value in own.items()}
    return json.loads(json.dumps(named), parse_float=lambda text: int(x) if (x := float(text)).is_integer() else x)
