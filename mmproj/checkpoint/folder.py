"""A checkpoint's files on this machine."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from mmproj.errors import CheckpointError
from mmproj.plumbing.checksums import matches_checksum
from mmproj.plumbing.files import stamp_of


def open_tensors(path: Path) -> safe_open:
    """A safetensors file, mapped into memory."""
    try:
        return safe_open(path, framework="pt")
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"{path} cannot be read ({error}); delete it and fetch the checkpoint again") from error


def open_checked(path: Path) -> safe_open:
    """The same, once it has matched its checksum, if it has one."""
    tensors = open_tensors(path)
    if matches_checksum(path) is False:
        raise CheckpointError(f"{path} is damaged: it does not match its checksum. Copy, extract or save it again")
    return tensors


def read_rows(path: Path, name: str, numbers: Sequence[int]) -> list[Tensor]:
    table = open_tensors(path).get_slice(name)
    return [table[number : number + 1] for number in numbers]


class Folder:
    """The files as they were when it was opened. One that has changed since is refused, so two saves never mix."""

    revision: str | None = None

    def __init__(self, root: Path) -> None:
        self.name, self._root = str(root), root.absolute()
        try:
            # A dangling link, as a half-copied Hub cache has them, is a broken file and not an absent one.
            self._stamps = {path.name: stamp_of(path) for path in self._root.iterdir() if not path.is_dir()}
        except OSError as error:
            raise CheckpointError(f"{root} cannot be read: {error.strerror}") from error

    def __contains__(self, file: str) -> bool:
        return file in self._stamps

    def path(self, file: str) -> Path:
        if stamp_of(path := self._root / file) != self._stamps.get(file):
            raise CheckpointError(f"{file} of {self.name} has changed or gone since it was loaded; load it again")
        return path

    def tensor_names(self, file: str) -> list[str]:
        return list(open_tensors(self.path(file)).keys())

    def saved_by(self, file: str) -> str | None:
        """The library that a file of tensors names in its header."""
        return (open_tensors(self.path(file)).metadata() or {}).get("format")

    def rows(self, file: str, name: str, numbers: Sequence[int]) -> list[Tensor]:
        return read_rows(self.path(file), name, numbers)

    def open(self, wanted: Mapping[str, Collection[str]]) -> dict[str, safe_open]:
        """From the tensors wanted of each file, the open file that holds each tensor."""
        opened = {file: open_checked(self.path(file)) for file in wanted}
        return {name: opened[file] for file, names in wanted.items() for name in names}
