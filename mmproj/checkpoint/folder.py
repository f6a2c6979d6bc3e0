"""A checkpoint's files on this machine."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from mmproj.errors import CheckpointError


def open_tensors(path: Path) -> safe_open:
    try:
        return safe_open(path, framework="pt")
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"{path} cannot be read ({error}); delete it and fetch the checkpoint again") from error


def read_rows(path: Path, name: str, numbers: Sequence[int]) -> list[Tensor]:
    table = open_tensors(path).get_slice(name)
    return [table[number : number + 1] for number in numbers]


class Folder:
    revision: str | None = None

    def __init__(self, root: Path) -> None:
        self.name, self._root = str(root), root.absolute()

    def __contains__(self, file: str) -> bool:
        # A dangling link, as a half-copied Hub cache has them, is a broken file and not an absent one.
        return (self._root / file).is_file() or (self._root / file).is_symlink()

    def path(self, file: str) -> Path:
        return self._root / file

    def tensor_names(self, file: str) -> list[str]:
        return list(open_tensors(self.path(file)).keys())

    def rows(self, file: str, name: str, numbers: Sequence[int]) -> list[Tensor]:
        return read_rows(self.path(file), name, numbers)

    def locate(self, wanted: Mapping[str, Collection[str]]) -> dict[str, Path]:
        """From the tensors wanted of each file, the local file that holds each tensor."""
        return {name: self.path(file) for file, names in wanted.items() for name in names}
