"""The rows of a data set, streamed, with their media not yet decoded."""

import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from mmproj.errors import ConfigError, MediaError, PromptError
from mmproj.jobs.json_files import json_rows
from mmproj.media.cells import ONE_TRACK
from mmproj.media.digests import snapshot
from mmproj.prompt.values import repacked
from mmproj.spec.config import Modality

Row = Mapping[str, Any] | MediaError
"""An error stands in the place of a row that cannot be parsed."""

_DATA_FILE = re.compile(r"\.(parquet|(json|jsonl|ndjson)(\.gz)?)$", re.IGNORECASE)
_SAVED = ("state.json", "dataset_info.json"), ("dataset_dict.json",)
_TYPES: dict[str, Modality] = {"Image": "image", "Pdf": "image", "Audio": "audio", "Video": "video"}
_BATCH_ROWS = 16


class Table(NamedTuple):
    name: str
    rows: Iterable[Row]
    folder: Path | None = None
    """Of its file, if it has one."""
    features: Mapping[str, Any] | None = None
    """Its columns' types, if it states them."""

    @property
    def media_columns(self) -> dict[str, Modality]:
        """The columns whose type is a medium, or a list of one."""
        features = (self.features or {}).items()
        types = {name: type(getattr(feature, "feature", feature)).__name__ for name, feature in features}
        return {name: _TYPES[kind] for name, kind in types.items() if kind in _TYPES}


def library() -> Any:
    """The `datasets` module."""
    try:
        import datasets
    except ImportError as error:
        raise ConfigError("data sets need the datasets library; install mmproj with its extra, [datasets]") from error
    return datasets


def is_data_set(data: Any) -> bool:
    """Whether these inputs are rows, and not media. It imports nothing."""
    if datasets := sys.modules.get("datasets"):
        kinds = datasets.Dataset, datasets.IterableDataset, datasets.DatasetDict, datasets.IterableDatasetDict
        if isinstance(data, kinds):
            return True
    files = data if isinstance(data, list | tuple) else [data]
    return bool(files) and all(isinstance(each, str | os.PathLike) and _DATA_FILE.search(str(each)) for each in files)


def saved_in(folder: str | os.PathLike[str]) -> Any:
    """The data set, or the splits, that `save_to_disk` wrote there. None for any other path."""
    path = Path(os.path.expanduser(folder))  # noqa: PTH111
    if not any(all(os.path.isfile(path / name) for name in names) for names in _SAVED):  # noqa: PTH113
        return None
    (data,) = _naming(path, map(library().load_from_disk, [str(path)]))
    return data


def tables_of(data: Any) -> list[Table]:
    datasets = library()
    if isinstance(data, str | os.PathLike) and (saved := saved_in(data)) is not None:
        data = saved
    if isinstance(data, datasets.DatasetDict | datasets.IterableDatasetDict):
        splits = ", ".join(map(str, data))
        raise ConfigError(
            f'the data set has the splits {splits}; give one at a time, as in data["train"] or FOLDER/train'
        )
    if isinstance(data, datasets.Dataset) and data.format["type"] != "custom":
        batches = data.with_format("arrow").iter(_BATCH_ROWS)
        return [Table("data set", _rows_in(batches, data.features), None, data.features)]
    if isinstance(data, datasets.IterableDataset):
        # Not as Arrow: the pictures that a `filter` or a `map` has decoded would be compressed again, with loss.
        stream = data if data.features is None else data.cast(_undecoded(data.features))
        return [Table("data set", map(_as_it_is_now, stream.with_format(None)), None, data.features)]
    if isinstance(data, Iterator | datasets.Dataset):
        return [Table("data set", map(_as_it_is_now, data))]
    if is_data_set(data):
        return [
            _of_file(Path(each).expanduser().absolute())
            for each in (data if isinstance(data, list | tuple) else [data])
        ]
    if isinstance(data, list | tuple) and all(isinstance(row, Mapping) for row in data):
        return [Table("data set", data)]
    shown = repr(str(data)[:100]) if isinstance(data, str | os.PathLike) else f"a {type(data).__name__}"
    raise ConfigError(
        "give a datasets.Dataset or its folder from save_to_disk, a list or an iterator of rows, "
        f"or the paths of .parquet, .json or .jsonl files, not {shown}; for a name on the Hub, "
        "call datasets.load_dataset first, and for a DataFrame, its to_dict('records')"
    )


def _of_file(path: Path) -> Table:
    import pyarrow.parquet

    if not path.is_file():
        raise MediaError(f"{path}: missing: there is no such file")
    if path.suffix.lower() != ".parquet":
        return Table(str(path), _naming(path, json_rows(path)), path.parent)

    def batches() -> Iterator[Any]:
        with pyarrow.parquet.ParquetFile(path, pre_buffer=False) as file:
            yield from file.iter_batches(_BATCH_ROWS)

    (features,) = _naming(path, map(library().Features.from_arrow_schema, map(pyarrow.parquet.read_schema, [path])))
    return Table(str(path), _naming(path, _rows_in(batches(), features)), path.parent, features)


def _naming(path: Path, values: Iterable[Any]) -> Iterator[Any]:
    try:
        yield from values
    except (OSError, EOFError, ValueError) as error:
        raise MediaError(f"{path} cannot be read to its end: {str(error).splitlines()[0]}") from error


def _as_it_is_now(row: Any) -> Row:
    """A generator may fill the same row, array or picture again, while our threads are still reading it."""

    def copied(leaf: Any) -> Any:
        if isinstance(leaf, Image.Image):  # it stays one, since that marks its column as pictures
            return Image.fromarray(snapshot(leaf))
        return leaf if isinstance(leaf, os.PathLike | tuple) else snapshot(leaf)

    if not isinstance(row, Mapping):
        return MediaError(f"a row must be a dict, not a {type(row).__name__}")
    try:
        return repacked(row, copied)
    except (MediaError, PromptError) as error:
        return MediaError(str(error))


def _rows_in(batches: Iterable[Any], features: Any) -> Iterator[Row]:
    features = _undecoded(features)
    return (features.decode_example(row) for batch in batches for row in batch.to_pylist())


def _undecoded(features: Any) -> Any:
    """Media stay as their bytes or paths, so that our own decoders read them, on threads."""

    def plain(spec: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(kind := spec.get("_type"), str) or kind not in _TYPES:
            return spec
        if spec.get("stream_index") is not None:
            raise ConfigError(
                f"a column's stream_index would be ignored, since mmproj reads the main track; {ONE_TRACK}"
            )
        changes_colours = spec.get("mode") not in (None, "RGB", "RGBA")  # so the library has to decode it
        return spec if changes_colours else spec | {"decode": False}

    return type(features).from_dict(json.loads(json.dumps(features.to_dict()), object_hook=plain))
