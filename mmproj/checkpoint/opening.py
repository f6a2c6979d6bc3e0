"""From a model's name to its checkpoint."""

import os
from pathlib import Path

from mmproj.checkpoint.adapter import ADAPTER_CONFIG, Adapted
from mmproj.checkpoint.checkpoint import Checkpoint, Files, json_of
from mmproj.checkpoint.folder import Folder
from mmproj.errors import CheckpointError, ConfigError


def checkpoint_at(model: str | os.PathLike[str], revision: str | None = None) -> Checkpoint:
    """That of a folder or a Hub id. For an adapter, its base model with it."""
    if ADAPTER_CONFIG not in (files := _files_of(model, revision)):
        return Checkpoint(files)
    if "model.safetensors" in files or "model.safetensors.index.json" in files:
        if "config.json" in files and json_of(files, "config.json").get("has_lora_adapter"):  # so it is not merged
            return Adapted(files, files)
        raise CheckpointError(
            f"{files.name} holds both a whole model and an adapter, which may or may not have been merged into it; "
            "move one of them to a folder of its own"
        )
    settings = json_of(files, ADAPTER_CONFIG)
    name = str(settings.get("base_model_name_or_path") or "")
    try:
        if not name:
            raise CheckpointError("none is named")
        base = _files_of(name, None if Path(name).expanduser().is_dir() else settings.get("revision"))
        return Adapted(files, base)
    except CheckpointError as error:
        raise CheckpointError(
            f"{files.name} is an adapter whose base model cannot be opened ({error}); "
            f"see base_model_name_or_path in its {ADAPTER_CONFIG}"
        ) from error


def _files_of(model: str | os.PathLike[str], revision: str | None) -> Files:
    if not isinstance(model, str | os.PathLike):
        raise ConfigError(f"a model is named by its Hub id or its folder here, and not given as {type(model).__name__}")
    path = Path(model).expanduser()
    if path.is_dir():
        if revision is not None:
            raise ConfigError(f"revision applies to models on the Hub, and {path} is a folder")
        return Folder(path)
    if path.exists() or not isinstance(model, str):
        raise CheckpointError(f"{path} is not a folder: give the folder that holds config.json, or a Hub id")
    from mmproj.checkpoint.hub import HubRepo  # a folder needs no HTTP client

    return HubRepo(model, revision)
