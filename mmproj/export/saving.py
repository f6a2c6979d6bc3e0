"""Writing a graph and its weights as an ONNX file."""

import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from mmproj import runtime
from mmproj.errors import CheckpointError, ConfigError
from mmproj.hir import ProjectionGraph, Role
from mmproj.hir.passes.precision import set_precision
from mmproj.plumbing.files import partial_name

DTYPES = {"float32": torch.float32, "float16": torch.float16}
MOST_INLINE_BYTES = 2 * 10**9
"""An ONNX file is one protobuf message, which ends at 2 GiB. This leaves room for the nodes."""


def export_onnx(
    graph: ProjectionGraph,
    weights: Mapping[str, Tensor],
    path: str | os.PathLike[str],
    dtype: str | torch.dtype = "float32",
    *,
    outputs: Iterable[str] | None = None,
) -> None:
    """Write a graph with its weights as an ONNX file of standard operators. It needs the extra [onnx].

    The file takes what `graph_inputs` gives, in that order, with the sizes as int64. If the graph pins its sizes, the
    file takes the media alone, and every shape in it is a number. A size that the model refuses fails the run, or
    in some engines gives no rows.

    Args:
        graph: What a builder gives.
        weights: Tensors by name: an open checkpoint, or a state dict.
        path: The file, which is replaced whole. Past 2 GB the weights go beside it, under its name plus ".data".
        dtype: "float32" or "float16", for the layers and the outputs.
        outputs: Names of the graph's outputs; by default the first, and any further levels.

    Raises:
        CheckpointError: If a weight is missing, quantised or of the wrong shape, or the file cannot be written.
        ConfigError: If the dtype is not supported, or the extra is not installed.
        GraphError: If there is no such output, or an op of your own calls a function that is not translated.

    Example:
        checkpoint = mmproj.open_checkpoint("openai/whisper-tiny")
        mmproj.export_onnx(mmproj.build_audio_projection_graph(checkpoint.config), checkpoint, "audio.onnx")
    """
    try:
        import onnx_ir

        from mmproj.export.translation import to_model
    except ImportError as error:
        raise ConfigError("exporting needs onnx-ir; install mmproj with its extra, [onnx]") from error
    if (name := str(dtype).removeprefix("torch.")) not in DTYPES:
        raise ConfigError(f"dtype {dtype!r} cannot be exported; choose from {', '.join(DTYPES)}")
    hir = graph.hir.select([graph.hir.main, *graph.hir.named(Role.LEVEL)] if outputs is None else outputs)
    hir = set_precision(hir, DTYPES[name]).hir
    model = to_model(hir, runtime.checked([hir], weights))

    file = Path(path).expanduser().absolute()
    nbytes = sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value)
    data = f"{file.name}.data" if nbytes > MOST_INLINE_BYTES else None
    draft = partial_name(file)
    try:
        draft.mkdir(parents=True)
        with torch.autocast("cpu", enabled=False):
            onnx_ir.save(model, draft / file.name, "protobuf", external_data=data)
        for written in filter(None, (data, file.name)):
            (draft / written).replace(file.with_name(written))
    except OSError as error:
        raise CheckpointError(f"cannot write to {path}: {error.strerror}") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
