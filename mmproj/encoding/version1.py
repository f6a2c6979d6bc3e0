"""Knowing the embeddings in a store of version 1 for a model's own.

Such a store has a digest of the weights' bytes, and every key of the config that was read in making it.
"""

import hashlib
import json
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from mmproj import builders, runtime
from mmproj.checkpoint import Checkpoint
from mmproj.encoding.recipe import modules_of, recipes_of
from mmproj.media.digests import add_array
from mmproj.spec.config import Config
from mmproj.spec.embedding import Embedding


def is_of_version_1(settings: Mapping[str, Any]) -> bool:
    return "model_type" in settings


@dataclass(frozen=True)
class Version1:
    """A model, as version 1 would have described it. Nothing is computed until such a store turns up."""

    checkpoint: Checkpoint
    config: Config
    features: bool

    def made(self, embedding: Embedding) -> bool:
        """Whether this model made a stored embedding, with any sizing."""
        if not is_of_version_1(recorded := embedding.settings) or embedding.fingerprint not in self.fingerprints:
            return False
        return all(recorded.get(key, value) == value for key, value in self._read_by_graphs.items())

    def side_by_side(self, recorded: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The keys of the config that a store recorded, and what they are now. Two defaults have changed since."""
        now = settings_read(self.config, recipes_of)
        then = {key: value for key, value in recorded.items() if key not in ("dtype", "features", "products")}
        if "audio.trim_padding" in now:  # it always trimmed, as features still are
            then.setdefault("audio.trim_padding", now["audio.trim_padding"] or not recorded["features"])
        now.setdefault("video.do_sample_frames", True)
        return then, {key: now.get(key) for key in then}

    @cached_property
    def fingerprints(self) -> set[str]:
        """Of the weights as they are stored, and in each dtype that holds the same values."""
        if builders.family_of(self.config).revision > 1:
            return set()
        modules = modules_of(recipes_of(self.config, self.features))
        weights = runtime.checked(modules, copy(self.checkpoint))
        floats = torch.float32, torch.bfloat16, torch.float16
        exact = [dtype for dtype in floats if all(x.to(dtype).to(x.dtype).equal(x) for x in weights.values())]
        return {self._digest(weights, dtype) for dtype in (None, *exact)}

    def _digest(self, weights: Mapping[str, Tensor], dtype: torch.dtype | None) -> str:
        graph = "" if self.config.graph is None else f" {self.config.graph['sha256']}"
        digest = hashlib.sha256(f"{self.config.model_type}{graph}".encode())
        for name in sorted(weights):
            digest.update(name.encode())
            add_array(digest, weights[name].to(dtype))
        return digest.hexdigest()[:32]

    @cached_property
    def _read_by_graphs(self) -> dict[str, Any]:
        return settings_read(self.config, lambda fresh: [builders.build(fresh, m) for m in builders.modalities(fresh)])


def settings_read(config: Config, reader: Callable[[Config], object]) -> dict[str, Any]:
    """Every setting that a function asks of a config, defaults included, as JSON would hold it."""
    parts: dict[str, Any] = {
        name: replace(getattr(config, name), read={}) for name in ("model", "image", "video", "audio")
    }
    reader(replace(config, **parts))
    read = {f"{name}.{key}".removeprefix("model."): x for name, part in parts.items() for key, x in part.read.items()}
    return json.loads(json.dumps(read))
