"""A shard: an immutable safetensors file of rows, with the records that say what they are.

Its name holds a digest of its header and records, and the records hold a checksum of each item's rows.
"""

import hashlib
import json
import zlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mmproj.config import Modality
from mmproj.embedding import Embedding
from mmproj.errors import StoreError
from mmproj.files import atomically, safetensors_preamble

SHARDS = "shards"
_DTYPES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16", torch.int8: "I8", torch.uint8: "U8"}
_LAYOUT = ("grid", "tiles", "times", "duration")


class Entry(NamedTuple):
    """What became of a key. With neither content nor failure, it is forgotten."""

    key: str
    content: str | None = None
    stamp: str | None = None
    """A file's size and times, by which a rerun knows it unchanged without reading it."""
    failure: str | None = None


class Content(NamedTuple):
    """Where one embedding lies: `levels` times `tokens` rows of the tensor that is named after its modality."""

    id: str
    modality: Modality
    start: int
    tokens: int
    levels: int
    crc32: int
    layout: dict[str, Any]


class Records(NamedTuple):
    entries: list[Entry]
    contents: list[Content]


class Draft:
    """A shard that is being filled."""

    def __init__(self, int8: bool) -> None:
        self.records, self.nbytes, self._int8 = Records([], []), 0, int8
        self._parts: dict[str, list[Tensor]] = defaultdict(list)
        self._rows: dict[str, int] = defaultdict(int)

    def add(self, id: str, embedding: Embedding) -> None:
        """The embedding must be on the host."""
        modality, levels = embedding.modality, embedding.levels
        rows = torch.cat(levels) if embedding.deepstack else embedding.tensor
        parts = (
            {modality: rows}
            if not self._int8
            else dict(zip((modality, f"{modality}.scale"), _quantised(rows), strict=True))
        )
        layout = {name: getattr(embedding, name) for name in _LAYOUT}
        checksum = _crc32(list(parts.values()))
        self.records.contents.append(
            Content(id, modality, self._rows[modality], len(embedding), len(levels), checksum, layout)
        )
        self._rows[modality] += len(rows)
        for name, part in parts.items():
            self._parts[name].append(part)
            self.nbytes += part.nbytes

    def write(self, folder: Path, run: int) -> str:
        """The parts go to the file one by one: joining them first would copy the whole shard."""
        records = {kind: [record._asdict() for record in each] for kind, each in self.records._asdict().items()}
        text = bytearray(json.dumps(records, separators=(",", ":")).encode())
        named = {**self._parts, "records": [torch.frombuffer(text, dtype=torch.uint8)]}
        tensors = sorted(named.items(), key=lambda pair: -pair[1][0].itemsize)  # keeps every tensor aligned
        header, offset = {}, 0
        for name, parts in tensors:
            end, shape = offset + sum(part.nbytes for part in parts), [sum(map(len, parts)), *parts[0].shape[1:]]
            header[name], offset = (
                {"dtype": _DTYPES[parts[0].dtype], "shape": shape, "data_offsets": [offset, end]},
                end,
            )
        preamble = safetensors_preamble(header)
        name = f"{run:06}-{_digest(preamble, text)}.safetensors"
        with atomically(folder / SHARDS / name) as out:
            out.writelines([preamble, *(_bytes(part) for _, parts in tensors for part in parts)])
        return name


class Shard:
    """A shard, mapped into memory."""

    def __init__(self, folder: Path, name: str) -> None:
        self.name, self._path = name, folder / SHARDS / name
        try:
            self._file = safe_open(self._path, framework="pt")
        except (OSError, SafetensorError) as error:
            raise self._damage(str(error)) from error

    def records(self) -> Records:
        with self._path.open("rb") as file:
            preamble = (length := file.read(8)) + file.read(int.from_bytes(length, "little"))
        text = bytes(_bytes(self._tensor("records", slice(None))))
        if not self.name.endswith(f"-{_digest(preamble, text)}.safetensors"):
            raise self._damage("its records do not match its name")
        found = json.loads(text)
        return Records([Entry(**each) for each in found["entries"]], [Content(**each) for each in found["contents"]])

    def verified(self) -> Records:
        """Its records, once every byte has been checked."""
        for content in (records := self.records()).contents:
            self._parts(content)
        return records

    def embedding(self, content: Content, dtype: torch.dtype, fingerprint: str) -> Embedding:
        """In memory of its own, so that changing it changes no later read."""
        rows, *scales = self._parts(content)
        rows = (rows * scales[0][:, None]).to(dtype) if scales else rows.clone()
        tensor, *deepstack = rows.chunk(content.levels) if content.levels > 1 else (rows,)
        layout: Any = {key: tuple(value) if isinstance(value, list) else value for key, value in content.layout.items()}
        return Embedding(tensor, content.modality, **layout, deepstack=tuple(deepstack), fingerprint=fingerprint)

    def _parts(self, content: Content) -> list[Tensor]:
        rows = slice(content.start, content.start + content.tokens * content.levels)
        parts = [self._tensor(content.modality, rows)]
        if parts[0].dtype == torch.int8:
            parts.append(self._tensor(f"{content.modality}.scale", rows))
        if _crc32(parts) != content.crc32:
            raise self._damage("some rows do not match their checksum")
        return parts

    def _tensor(self, name: str, rows: slice) -> Tensor:
        try:
            return self._file.get_slice(name)[rows]
        except SafetensorError as error:
            raise self._damage(str(error)) from error

    def _damage(self, cause: str) -> StoreError:
        return StoreError(f"shard {self.name} is damaged ({cause}); run `mmproj verify`, and then the job again")


def shard_names(folder: Path) -> list[str]:
    return sorted(path.name for path in (folder / SHARDS).glob("[0-9]*-*.safetensors"))


def run_of(name: str) -> int:
    """The job that wrote a shard. A later job's entry for a key replaces an earlier one's."""
    return int(name.partition("-")[0])


def _quantised(rows: Tensor) -> tuple[Tensor, Tensor]:
    scales = rows.float().abs().amax(1).div(127).clamp(min=torch.finfo(torch.float32).tiny)
    return (rows / scales[:, None]).round().to(torch.int8), scales


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().data


def _crc32(parts: Sequence[Tensor]) -> int:
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(_bytes(part), checksum)
    return checksum


def _digest(preamble: bytes, records: bytes | bytearray) -> str:
    return hashlib.sha256(preamble + records).hexdigest()[:32]
