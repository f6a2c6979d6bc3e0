"""Saving graphs, and front ends as folders that `load` opens."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from mmproj import builders, runtime
from mmproj.checkpoint import open_checkpoint
from mmproj.config import CONFIG_FILES
from mmproj.errors import CheckpointError, GraphError
from mmproj.files import atomically
from mmproj.hir import ProjectionGraph
from mmproj.hir.serial import from_json, to_json

Place = str | os.PathLike[str]

_PROMPT_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "tekken.json",
    "chat_template.jinja",
    "chat_template.json",
)


def save_graph(graph: ProjectionGraph, path: Place) -> None:
    with atomically(Path(path)) as out:
        out.write(json.dumps(to_json(graph.hir)).encode())


def load_graph(path: Place) -> ProjectionGraph:
    """A saved graph. It needs neither a config nor a builder."""
    try:
        return ProjectionGraph.of(from_json(json.loads(Path(path).read_bytes())))
    except (GraphError, OSError, ValueError) as error:
        raise GraphError(f"{path} cannot be loaded: {error}") from error


@contextmanager
def new_bundle(out: Place, weights: Mapping[str, Tensor]) -> Iterator[Path]:
    """A folder with these weights, to add files to. It takes its name only once it is whole."""
    folder = Path(out).expanduser().absolute()
    draft = folder.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        if folder.exists() and any(folder.iterdir()):
            raise CheckpointError(f"{out} is not empty; give a new or empty folder")
        draft.mkdir(parents=True)
        save_file(
            {name: w.detach().cpu().contiguous().clone() for name, w in weights.items()}, draft / "model.safetensors"
        )
        yield draft
        draft.replace(folder)
    except OSError as error:
        raise CheckpointError(f"cannot write to {out}: {error.strerror}") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def extract(model: Place, out: Place, revision: str | None = None) -> None:
    """Write a model's front end alone: its tensors as they are stored, its configs and its tokenizer."""
    checkpoint = open_checkpoint(model, revision)
    graphs = [builders.build_graph(checkpoint.config, name).hir for name in builders.modalities(checkpoint.config)]
    with new_bundle(out, runtime.checked(graphs, checkpoint)) as folder:
        for file in filter(checkpoint.files.__contains__, (*CONFIG_FILES, *_PROMPT_FILES)):
            shutil.copyfile(checkpoint.files.path(file), folder / file)
