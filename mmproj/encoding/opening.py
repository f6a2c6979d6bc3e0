"""Opening a checkpoint, with what only its family knows."""

import os
from contextlib import suppress

from mmproj import builders
from mmproj.checkpoint import Checkpoint, checkpoint_at
from mmproj.checkpoint.adapter import Adapted
from mmproj.errors import ConfigError


def open_checkpoint(model: str | os.PathLike[str], revision: str | None = None) -> Checkpoint:
    """Open a folder, or a model on the Hub at one revision. No weights are read yet.

    Args:
        model: A Hub id or a folder. That of a LoRA adapter gives its base model, with the adapter merged in.
        revision: A branch, tag or commit on the Hub.

    Raises:
        CheckpointError: If it cannot be reached, or has no config.
        ConfigError: If a revision is given for a folder.

    Example:
        run = mmproj.bind(graph, mmproj.open_checkpoint("openai/whisper-tiny"))
    """
    checkpoint = checkpoint_at(model, revision)
    if isinstance(checkpoint, Adapted):  # an adapter names tensors as transformers holds them, not as files do
        with suppress(ConfigError):
            modules = builders.modules_of(checkpoint.config)
            checkpoint.synonyms = [hir.names_for(name) for hir in modules for name in hir.weights]
    return checkpoint
