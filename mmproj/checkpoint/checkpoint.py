"""A checkpoint as a config and a lazy mapping of names to tensors."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mmproj.checkpoint.folder import Folder
from mmproj.errors import CheckpointError, ConfigError
from mmproj.plumbing.files import parse_json
from mmproj.spec.config import CONFIG_FILES, Config

if TYPE_CHECKING:
    from mmproj.checkpoint.hub import HubRepo

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


class Checkpoint(Mapping[str, Tensor]):
    """A Mapping of name to tensor, which fetches and maps each only when it is asked for. `open_checkpoint` makes one.

    Nothing in a checkpoint is ever executed. All its methods raise CheckpointError for a file that cannot be read.

    Attributes:
        files: Its folder or repository, with its `name` and `revision`.
    """

    def __init__(self, files: "Folder | HubRepo") -> None:
        self.files = files
        self._opened: dict[str, safe_open] = {}
        if "adapter_config.json" in files:
            raise CheckpointError(
                f"{files.name} holds a LoRA or other adapter, which mmproj does not apply: "
                "merge it into its base model with PEFT's merge_and_unload(), and load what that saves"
            )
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
        try:
            content = parse_json(self.files.path(file).read_bytes())
        except (OSError, ValueError) as error:
            raise CheckpointError(f"{file} of {self.files.name} cannot be read as JSON: {error}") from error
        if not isinstance(content, dict):
            raise CheckpointError(f"{file} of {self.files.name} does not hold a JSON object")
        return content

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

    def __reduce__(self) -> tuple[type, tuple[object]]:
        return Checkpoint, (self.files,)

    def __contains__(self, name: object) -> bool:
        return name in self._index

    def __iter__(self) -> Iterator[str]:
        return iter(self._index)

    def __len__(self) -> int:
        return len(self._index)

    def __repr__(self) -> str:
        return f"<Checkpoint {self.files.name}>"


def open_checkpoint(model: str | os.PathLike[str], revision: str | None = None) -> Checkpoint:
    """Open a folder, or a model on the Hub at one revision. No weights are read yet.

    Args:
        model: A Hub id or a folder.
        revision: A branch, tag or commit on the Hub.

    Raises:
        CheckpointError: If it cannot be reached, or has no config.
        ConfigError: If a revision is given for a folder.

    Example:
        run = mmproj.bind(graph, mmproj.open_checkpoint("openai/whisper-tiny"))
    """
    path = Path(model).expanduser()
    if path.is_dir():
        if revision is not None:
            raise ConfigError(f"revision applies to models on the Hub, and {path} is a folder")
        return Checkpoint(Folder(path))
    if path.exists() or not isinstance(model, str):
        raise CheckpointError(f"{path} is not a folder: give the folder that holds config.json, or a Hub id")
    from mmproj.checkpoint.hub import HubRepo  # a folder needs no HTTP client

    return Checkpoint(HubRepo(model, revision))
