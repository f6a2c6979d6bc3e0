"""Embeddings as Parquet or numpy, for tools that know nothing of stores. Memory holds a few at a time."""

import shutil
import tempfile
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from mmproj.errors import StoreError
from mmproj.plumbing.files import atomically
from mmproj.spec.embedding import Embedding

_GROUP_BYTES = 32 << 20

Exported = tuple[str, str, list[NDArray[np.float32]]]
"""A key, its modality, and its levels."""


def export(items: Iterable[tuple[str, Embedding]], path: Path, pooled: bool) -> int:
    """Returns how many were written."""
    writers: dict[str, Callable[..., int]] = {".parquet": _parquet, ".npz": partial(_npz, scratch=path.parent)}
    if (write := writers.get(path.suffix.lower())) is None:
        raise StoreError(f"{path} must end in .parquet or .npz, which says the format")
    try:
        with atomically(path) as file:
            if not (count := write(_alike(items, pooled), file, pooled)):
                raise StoreError("there is no embedding to export")
            return count
    except OSError as error:
        raise StoreError(f"cannot write {path}: {error.strerror or error}") from error


def _alike(items: Iterable[tuple[str, Embedding]], pooled: bool) -> Iterator[Exported]:
    shapes = set()
    for key, embedding in items:
        levels = [embedding.tensor.float().mean(0, keepdim=True)] if pooled else embedding.levels
        shapes.add((len(levels), levels[0].shape[1]))
        if len(shapes) > 1:
            raise StoreError(f"{key} differs in width from the embeddings before it; export one modality at a time")
        yield key, embedding.modality, [level.float().numpy() for level in levels]


def _level_name(number: int) -> str:
    return f"deepstack_{number - 1}" if number else "embedding"


def _parquet(items: Iterator[Exported], file: BinaryIO, pooled: bool) -> int:
    try:
        import pyarrow as pa
        import pyarrow.parquet
    except ImportError as error:
        raise StoreError("Parquet needs pyarrow; install mmproj with its extra, [datasets]") from error

    def column(arrays: list[NDArray[np.float32]]) -> Any:
        rows = pa.FixedSizeListArray.from_arrays(np.concatenate(arrays).reshape(-1), arrays[0].shape[1])
        return rows if pooled else pa.ListArray.from_arrays(np.cumsum([0, *map(len, arrays)]), rows)

    count = 0
    with ExitStack() as stack:
        for group in _groups(items):
            keys, modalities, levels = zip(*group, strict=True)
            columns = {_level_name(at): column(list(level)) for at, level in enumerate(zip(*levels, strict=True))}
            table = pa.table({"key": keys, "modality": modalities, **columns})
            if not count:
                writer = stack.enter_context(pyarrow.parquet.ParquetWriter(file, table.schema, use_dictionary=False))
            writer.write_table(table)
            count += len(group)
    return count


def _groups(items: Iterator[Exported]) -> Iterator[list[Exported]]:
    group, nbytes = [], 0
    for item in items:
        group.append(item)
        if (nbytes := nbytes + sum(level.nbytes for level in item[2])) >= _GROUP_BYTES:
            yield group
            group, nbytes = [], 0
    yield from [group] if group else []


def _npz(items: Iterator[Exported], file: BinaryIO, pooled: bool, scratch: Path) -> int:
    """An array's header holds its length, which is known only at the end. So its rows wait in a file of their own."""
    keys, modalities, offsets, width = [], [], [0], 0
    with ExitStack() as stack, zipfile.ZipFile(file, "w") as archive:
        waiting: dict[int, Any] = defaultdict(lambda: stack.enter_context(tempfile.TemporaryFile(dir=scratch)))
        for key, modality, levels in items:
            keys.append(key)
            modalities.append(modality)
            offsets.append(offsets[-1] + len(levels[0]))
            width = levels[0].shape[1]
            for number, level in enumerate(levels):
                waiting[number].write(np.ascontiguousarray(level).data)
        for name, values in {"key": keys, "modality": modalities, **({} if pooled else {"offsets": offsets})}.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as out:
                np.save(out, np.array(values))
        for number, rows in waiting.items():
            with archive.open(f"{_level_name(number)}.npy", "w", force_zip64=True) as out:
                header = {"descr": np.dtype(np.float32).str, "fortran_order": False, "shape": (offsets[-1], width)}
                np.lib.format.write_array_header_1_0(out, header)
                rows.seek(0)
                shutil.copyfileobj(rows, out)
    return len(keys)
