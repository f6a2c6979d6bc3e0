"""Saving graphs, and front ends as folders."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from mmproj import builders, runtime
from mmproj.checkpoint import Checkpoint
from mmproj.encoding.opening import open_checkpoint
from mmproj.errors import CheckpointError, ConfigError, GraphError
from mmproj.export import export_front_end
from mmproj.hir import ProjectionGraph
from mmproj.hir.serial import from_json, to_json
from mmproj.plumbing.checksums import BLANK, add_checksum
from mmproj.plumbing.files import atomically, parse_json, partial_name
from mmproj.spec.config import CONFIG_FILES, PROMPT_FILES

Place = str | os.PathLike[str]

FORMATS = ("safetensors", "onnx")


def save_graph(graph: ProjectionGraph, path: Place) -> None:
    """Write a graph as JSON with a version and a checksum. It holds its constants, and no weights.

    Args:
        graph: From a builder.
        path: The file, which is replaced whole or not at all.
    """
    with atomically(Path(path)) as out:
        out.write(json.dumps(to_json(graph.hir)).encode())


def load_graph(path: Place) -> ProjectionGraph:
    """A saved graph. It needs neither a config nor a builder.

    Args:
        path: What `save_graph` wrote.

    Raises:
        GraphError: If it cannot be read, is damaged, or is of a later version.
    """
    try:
        return ProjectionGraph.of(from_json(parse_json(Path(path).read_bytes())))
    except (GraphError, OSError, ValueError) as error:
        raise GraphError(f"{path} cannot be loaded: {error}") from error


@contextmanager
def _new_folder(out: Place) -> Iterator[Path]:
    """A folder to add files to. It takes its name only once it is whole."""
    folder = Path(out).expanduser().absolute()
    draft = partial_name(folder)
    try:
        if folder.exists() and any(folder.iterdir()):
            raise CheckpointError(f"{out} is not empty; give a new or empty folder")
        draft.mkdir(parents=True)
        yield draft
        for path in draft.iterdir():  # or a power cut could leave the name on files of zeros
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        draft.replace(folder)
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"cannot write to {out}: {getattr(error, 'strerror', error)}") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def new_bundle(out: Place, weights: Mapping[str, Tensor]) -> Iterator[Path]:
    """A folder with these weights, to add files to. It takes its name only once it is whole."""
    with _new_folder(out) as folder:
        copies = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in weights.items()}
        save_file(copies, folder / "model.safetensors", {"format": "pt", **BLANK})
        with (folder / "model.safetensors").open("r+b") as file:
            add_checksum(file)
        yield folder


def extract(
    model: Place,
    out: Place,
    revision: str | None = None,
    *,
    format: str = "safetensors",
    dtype: str | torch.dtype | None = None,
    **options: Any,
) -> None:
    """Write a model's front end alone, with its tokenizer.

    Args:
        model: A Hub id or a folder.
        out: A new or empty folder.
        revision: A branch, tag or commit on the Hub.
        format: "safetensors" gives its tensors as they are stored, and its configs, which `load` then opens offline.
            "onnx" gives a file for each modality, and front_end.json, which tells a program how to feed them.
        dtype: For ONNX: "float32", which is the default, or "float16".
        options: For ONNX: the family's preprocessing options, as for `load`.

    Raises:
        CheckpointError: If the model cannot be read, or the folder is not empty or cannot be written.
        ConfigError: If the format, the dtype or an option is not supported.
    """
    if format not in FORMATS:
        raise ConfigError(f"format {format!r} is not supported; choose from {', '.join(FORMATS)}")
    if format != "onnx" and (dtype is not None or options):
        raise ConfigError("a dtype and options are for the format onnx; otherwise the model is written as it is stored")
    checkpoint = open_checkpoint(model, revision)
    config = builders.with_options(checkpoint.config, options)
    if format == "onnx":
        with _new_folder(out) as folder:
            export_front_end(checkpoint, config, folder, "float32" if dtype is None else dtype)
            _copy(checkpoint, PROMPT_FILES, folder)
    else:
        with new_bundle(out, runtime.checked(builders.modules_of(config), checkpoint)) as folder:
            _copy(checkpoint, (*CONFIG_FILES, *PROMPT_FILES), folder)


def _copy(checkpoint: Checkpoint, files: Iterable[str], folder: Path) -> None:
    for file in filter(checkpoint.files.__contains__, files):
        shutil.copyfile(checkpoint.files.path(file), folder / file)
