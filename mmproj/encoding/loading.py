"""From a model's name to its config, its front end or its prompter."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from functools import partial
from itertools import islice
from typing import Any

import torch

from mmproj import builders, runtime
from mmproj.checkpoint import Checkpoint
from mmproj.encoding.cache import Cache
from mmproj.encoding.frontend import Bound, FrontEnd
from mmproj.encoding.identity import declared_settings, fingerprint_of, sizing_settings
from mmproj.encoding.opening import open_checkpoint
from mmproj.encoding.pipeline import Pipeline
from mmproj.encoding.recipe import modules_of, recipes_of
from mmproj.encoding.version1 import Version1
from mmproj.hir import Module
from mmproj.prompt import Prompter
from mmproj.prompt.towers import TowerSample
from mmproj.spec.config import Config

Model = str | os.PathLike[str]


def load_config(model: Model, revision: str | None = None, **options: Any) -> Config:
    """A model's settings, for building graphs and counting tokens. It reads no weights.

    Args:
        model: A Hub id or a folder.
        revision: A branch, tag or commit on the Hub.
        options: The family's preprocessing options, as for `load`.

    Raises:
        ConfigError: If the model type or an option is not supported.
        CheckpointError: If the model cannot be reached.
    """
    return builders.with_options(open_checkpoint(model, revision).config, options)


def _sample(modules: Sequence[Module], weights: Mapping[str, torch.Tensor], checkpoint: Checkpoint) -> TowerSample:
    """What an adapter changes is left out: a model may hold it merged, rounded in its own way, or still apart."""
    spellings = {name: hir.names_for(name) for hir in modules for name in hir.weights}
    layers = {name: name.rpartition(".")[0] for name in weights}
    adapted = {layers[name] for name in weights if any(each in checkpoint.adapted for each in spellings[name])}
    plain = {name: tensor for name, tensor in weights.items() if layers[name] not in adapted}
    return TowerSample(plain, spellings)


def load(
    model: Model,
    *,
    device: str | torch.device = "auto",
    dtype: str | torch.dtype = "auto",
    compile: bool = False,
    revision: str | None = None,
    features: bool = False,
    cache: Cache | None = None,
    **options: Any,
) -> FrontEnd:
    """Load the front end of a model. Its LM is neither fetched nor read.

    Args:
        model: A Hub id or a folder. That of a LoRA adapter gives its base's front end, with the adapter merged in.
        device: Any of torch's. "auto" is CUDA if that can compute, and else the CPU.
        dtype: "float32", "bfloat16", "float16" or "int8", which is for CPUs and is lossy. "auto" is the checkpoint's
            own where the device computes it natively, and else float32.
        compile: On CUDA, replay captured graphs. Elsewhere, use `torch.compile`.
        revision: A branch, tag or commit on the Hub.
        features: Give the tower's own rows, from before the projector. Such a front end makes no prompts.
        cache: Keep recent embeddings, so that an item is encoded once.
        options: The family's preprocessing options, such as `max_pixels`, named as transformers names them.

    Raises:
        ConfigError: If the model type, a setting, an option, the device or the dtype is not supported.
        CheckpointError: If the model cannot be reached, or its tensors do not fit its config.

    Example:
        front = mmproj.load("HuggingFaceTB/SmolVLM-256M-Instruct", do_image_splitting=False)
        front.encode_image("photo.jpg").tensor
    """
    runtime.target_for(device, dtype)  # a typing error shows before any download
    checkpoint = open_checkpoint(model, revision)
    config = builders.with_options(checkpoint.config, options)
    bind = partial(_bound, checkpoint, config, features, compile)
    return FrontEnd(checkpoint, config, bind(device, dtype), bind, cache)


def _bound(
    checkpoint: Checkpoint,
    config: Config,
    features: bool,
    compile: bool,
    device: str | torch.device,
    dtype: str | torch.dtype,
) -> Bound:
    recipes = recipes_of(config, features)
    weights = runtime.checked(modules := modules_of(recipes), checkpoint)
    if checkpoint.adapted and dtype == "auto":  # merged tensors are float32, whatever the base model's dtype
        dtype = runtime.target_for(device, dtype, config.stored_dtype).dtype
    with ThreadPoolExecutor(1) as pool:
        hashing = pool.submit(fingerprint_of, config, recipes, weights)
        plans = runtime.bind_all(modules, weights, device, dtype, compile)
    target, unused = plans[0].target, iter(plans)
    settings = {
        "dtype": target.precision,
        "features": features,
        **declared_settings(recipes),
        **sizing_settings(recipes),
    }
    if target.int8:
        settings["products"] = "turned int8"  # 0.1.0 rounded other layers in another way, and recorded "int8"
    pipelines = {
        modality: Pipeline(recipe, islice(unused, len(recipe.modules)), hashing.result(), settings)
        for modality, recipe in recipes.items()
    }
    return Bound(pipelines, _sample(modules, weights, checkpoint))


def load_prompter(model: Model, revision: str | None = None) -> Prompter:
    """Load only what makes prompts from stored embeddings. The tower is read once, to know it, and is not kept.

    Args:
        model: A Hub id or a folder.
        revision: A branch, tag or commit on the Hub.

    Raises:
        ConfigError: If the model type or a setting is not supported.
        CheckpointError: If the model cannot be reached, or its tensors do not fit its config.

    Example:
        photo = mmproj.open_store("embeddings")["photo.jpg"]
        mmproj.load_prompter(name).prepare([{"role": "user", "content": [photo, "What is this?"]}])
    """
    checkpoint = open_checkpoint(model, revision)
    config, recipes = checkpoint.config, recipes_of(checkpoint.config)
    weights = runtime.checked(modules := modules_of(recipes), copy(checkpoint))
    fingerprint, made_earlier = fingerprint_of(config, recipes, weights), Version1(checkpoint, config, False).made
    dialect = builders.dialect_of(config)
    return Prompter(
        checkpoint, config, tuple(recipes), fingerprint, made_earlier, dialect, _sample(modules, weights, checkpoint)
    )
