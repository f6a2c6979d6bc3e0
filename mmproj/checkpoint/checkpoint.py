"""A checkpoint as a config and a lazy mapping of names to tensors."""

from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mmproj.errors import CheckpointError
from mmproj.plumbing.files import parse_json
from mmproj.spec.config import CONFIG_FILES, Config

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


class Files(Protocol):
    """Where a checkpoint lies: a folder, or a repository on the Hub."""

    name: str

    @property
    def revision(self) -> str | None: ...
    def __contains__(self, file: str) -> bool: ...
    def path(self, file: str) -> Path: ...
    def tensor_names(self, file: str) -> list[str]: ...
    def saved_by(self, file: str) -> str | None: ...
    def rows(self, file: str, name: str, numbers: Sequence[int]) -> list[Tensor]: ...
    def open(self, wanted: Mapping[str, Collection[str]]) -> dict[str, safe_open]: ...


class Checkpoint(Mapping[str, Tensor]):
    """A Mapping of name to tensor, which fetches and maps each only when it is asked for. `open_checkpoint` makes one.

    Nothing in a checkpoint is ever executed. All its methods raise CheckpointError for a file that cannot be read.

    Attributes:
        files: Its folder or repository, with its `name` and `revision`.
    """

    adapted: Container[str] = ()
    """The tensors that an adapter changes."""

    def __init__(self, files: Files) -> None:
        self.files = files
        self._opened: dict[str, safe_open] = {}
        if "config.json" not in files:
            raise CheckpointError(f"{files.name} has no config.json: give the folder or Hub id of a transformers model")

    @cached_property
    def config(self) -> Config:
        """The settings that its JSON files give."""
        return Config.of({name: self.read_json(name) for name in CONFIG_FILES if name in self.files})

    def read_text(self, file: str) -> str:
        """One of its files, as UTF-8."""
        try:
            return self.files.path(file).read_text("utf-8-sig")
        except (OSError, ValueError) as error:
            raise CheckpointError(f"{file} of {self.files.name} cannot be read as UTF-8 text: {error}") from error

    def read_json(self, file: str) -> dict[str, Any]:
        """The object in one of its JSON files."""
        return json_of(self.files, file)

    @cached_property
    def _index(self) -> dict[str, str]:
        """The file of each tensor. Other safetensors files in a repository are no part of the model."""
        if _SINGLE in self.files:
            return dict.fromkeys(self.files.tensor_names(_SINGLE), _SINGLE)
        if _INDEX not in self.files:
            raise CheckpointError(
                f"{self.files.name} has neither {_SINGLE} nor {_INDEX}. "
                "Pickled weights are never read: convert them to safetensors"
            )
        index = self.read_json(_INDEX).get("weight_map")
        if not isinstance(index, dict) or not all(isinstance(f, str) and Path(f).name == f for f in index.values()):
            raise CheckpointError(f"{_INDEX} of {self.files.name} must map tensors to files that lie beside it")
        return index

    def fetch(self, names: Iterable[str]) -> None:
        """Make these tensors ready to read, in as few requests as their places allow."""
        wanted = defaultdict(list)
        for name in set(names) - self._opened.keys():
            wanted[self._index[name]].append(name)
        if wanted:
            self._opened |= self.files.open(wanted)

    def caveat(self) -> str | None:
        """What is known about this checkpoint that would explain tensors that do not fit."""
        is_mlx = "quantization" in self.config.model  # transformers' own key is quantization_config
        if is_mlx or any(self.files.saved_by(file) == "mlx" for file in sorted(set(self._index.values()))[:1]):
            return "this is a conversion for MLX, which renames and transposes tensors; use the original model"
        return None

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._opened:
            self.fetch([name])
        try:
            tensor: Tensor = self._opened[name].get_tensor(name)
        except SafetensorError as error:
            raise CheckpointError(f"{name} cannot be read from {self._index[name]}: {error}") from error
        return tensor

    def rows(self, name: str, numbers: Sequence[int]) -> Tensor:
        """Some rows of a matrix. No others are fetched or read."""
        wanted = sorted(set(numbers))
        found = dict(zip(wanted, self.files.rows(self._index[name], name, wanted), strict=True))
        return torch.cat([found[number] for number in numbers])

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """A copy holds no file open."""
        return Checkpoint, (self.files,)

    def __contains__(self, name: object) -> bool:
        return name in self._index

    def __iter__(self) -> Iterator[str]:
        return iter(self._index)

    def __len__(self) -> int:
        return len(self._index)

    def __repr__(self) -> str:
        return f"<Checkpoint {self.files.name}>"


def json_of(files: Files, file: str) -> dict[str, Any]:
    try:
        content = parse_json(files.path(file).read_bytes())
    except (OSError, ValueError) as error:
        raise CheckpointError(f"{file} of {files.name} cannot be read as JSON: {error}") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{file} of {files.name} does not hold a JSON object")
    return content
