"""A model's whole front end for programs without Python: an ONNX file for each graph, and JSON that tells the rest."""

import json
from pathlib import Path
from typing import Any

import torch

from mmproj import builders
from mmproj.checkpoint import Checkpoint
from mmproj.encoding.recipe import recipes_of
from mmproj.export.description import describe
from mmproj.export.saving import export_onnx
from mmproj.hir import ProjectionGraph
from mmproj.prompt.vocabulary import Vocabulary
from mmproj.spec.config import Config
from mmproj.spec.dialect import Dialect

DESCRIPTION = "front_end.json"
FORMAT, VERSION = "mmproj-onnx", 1


def export_front_end(checkpoint: Checkpoint, config: Config, folder: Path, dtype: str | torch.dtype) -> None:
    """`config` is the checkpoint's, with the caller's options."""
    dialect, recipes, described = _dialect(checkpoint, config), recipes_of(config), dict[str, Any]()
    for modality, recipe in recipes.items():
        files = {"file": f"{modality}.onnx"}
        export_onnx(builders.build_graph(config, modality), checkpoint, folder / files["file"], dtype)
        if recipe.join is not None:
            files["join"] = f"{modality}_join.onnx"
            export_onnx(ProjectionGraph.of(recipe.join), checkpoint, folder / files["join"], dtype)
        described[modality] = files | describe(recipes, modality, dialect)
    whole = {"format": FORMAT, "version": VERSION, "model_type": config.model_type, "modalities": described}
    prompts = {"positions": dialect.handoff.rule, "chat_template": dialect.template} if dialect else {}
    (folder / DESCRIPTION).write_text(json.dumps(whole | {key: value for key, value in prompts.items() if value}))


def _dialect(checkpoint: Checkpoint, config: Config) -> Dialect | None:
    """None for a front end that makes no prompts."""
    dialect_of = builders.dialect_of(config)
    if dialect_of is None or not any(file in checkpoint.files for file in ("tokenizer.json", "tekken.json")):
        return None
    return dialect_of(config, Vocabulary(checkpoint).spell)
