"""The arguments that start vLLM with the connector, and without its towers."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, get_args

from mmproj import builders
from mmproj.checkpoint.adapter import Adapted
from mmproj.encoding.opening import open_checkpoint
from mmproj.errors import ConfigError
from mmproj.spec.config import Modality
from mmproj.store import open_store

Folder = str | os.PathLike[str]


def vllm_settings(
    model: Folder, revision: str | None = None, *, store: Folder | Iterable[Folder] = ()
) -> dict[str, Any]:
    """The keywords of `vllm.LLM` for an engine that takes its media from `generate`, and loads no tower.

    Args:
        model: A Hub id or a folder.
        revision: A branch, tag or commit on the Hub.
        store: One or more folders that the engine reads itself, so that a prompt need only hold `store.outline(key)`.

    Raises:
        ConfigError: If the model type is not supported, feeds no LM, or has an adapter that is not merged in.
        StoreError: If a folder holds no store.

    Example:
        llm = vllm.LLM(**mmproj.vllm_settings(name), max_model_len=8192)
    """
    checkpoint = open_checkpoint(model, revision)
    if (dialect_of := builders.dialect_of(checkpoint.config)) is None:
        raise ConfigError(f"{checkpoint.config.model_type} feeds no LM that takes prompts; see for_decoder")
    if isinstance(checkpoint, Adapted):
        raise ConfigError(f"vLLM would run {model} without its adapter; merge that in, and save the whole model")
    files = checkpoint.files
    name = str(Path(files.name).absolute()) if files.revision is None else files.name
    stores = [str(open_store(each).folder) for each in ([store] if isinstance(store, str | os.PathLike) else store)]
    return {
        "model": name,
        **({} if files.revision is None else {"revision": files.revision}),
        "limit_mm_per_prompt": dict.fromkeys(get_args(Modality), 0),
        "enable_mm_embeds": True,
        "worker_extension_cls": f"{__package__}.worker.WithoutTower",
        "ec_transfer_config": {
            "ec_connector": "Connector",
            "ec_connector_module_path": f"{__package__}.connector",
            "ec_role": "ec_consumer",
            "ec_connector_extra_config": {"model": name, "revision": files.revision, "stores": stores},
        },
        **dialect_of(checkpoint.config, str).handoff.vllm_settings(),  # a hand-off spells no token
    }
