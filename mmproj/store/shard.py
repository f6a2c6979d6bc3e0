"""A shard: an immutable safetensors file of rows, with the records that say what they are and whose.

Its name holds a digest of its header and records, and the records hold a checksum of each item's rows.
"""

import hashlib
import json
import math
import os
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor

from mmproj.errors import StoreError
from mmproj.plumbing.files import atomically, parse_json, safetensors_preamble
from mmproj.spec.config import Modality
from mmproj.spec.embedding import Embedding

SHARDS = "shards"
SHARD_BYTES = 64 << 20
_NAMES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16", torch.int8: "I8", torch.uint8: "U8"}
_DTYPES = {name: dtype for dtype, name in _NAMES.items()}
_ENTRY_FIELDS = ("key", "content", "stamp", "failure")


class Damaged(StoreError):
    """A shard is lost, or its bytes are not those that were written. One that may not be read is not damaged."""


class Entry(NamedTuple):
    """What became of a key. With neither a digest nor failure, it is forgotten."""

    key: str
    digest: str | None = None
    """Of its media, which is the id of their embedding's location."""
    stamp: str | None = None
    """A file's size and times, by which a rerun knows it unchanged without reading it."""
    failure: str | None = None


class Location(NamedTuple):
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
    locations: list[Location]
    replaced: list[int]
    """The marks of the keys that had other rows before."""
    owner: Mapping[str, Any] | None
    """None in format 1."""


class Draft:
    """A shard that is being filled."""

    def __init__(self, owner: Mapping[str, Any]) -> None:
        self.records, self.nbytes, self._int8 = Records([], [], [], owner), 0, owner["storage"] == "int8"
        self._parts: dict[str, list[Tensor]] = defaultdict(list)
        self._rows: dict[str, int] = defaultdict(int)

    def add(self, id: str, embedding: Embedding) -> None:
        """The embedding must be on the host."""
        levels, layout = embedding.levels, embedding.layout
        rows = torch.cat(levels) if embedding.deepstack else embedding.tensor
        parts = _quantised(rows) if self._int8 else [rows]
        self.add_stored(Location(id, embedding.modality, 0, len(embedding), len(levels), _crc32(parts), layout), parts)

    def add_stored(self, location: Location, parts: Sequence[Tensor]) -> None:
        """Rows as a shard holds them, and then any scales."""
        self.records.locations.append(location._replace(start=self._rows[location.modality]))
        self._rows[location.modality] += len(parts[0])
        for name, part in zip((location.modality, f"{location.modality}.scale"), parts, strict=False):
            self._parts[name].append(part)
            self.nbytes += part.nbytes

    def write(self, folder: Path, run: int) -> str:
        """The parts go to the file one by one: joining them first would copy the whole shard."""
        entries, locations, replaced, owner = self.records
        records = {
            "entries": [dict(zip(_ENTRY_FIELDS, entry, strict=True)) for entry in entries],
            "contents": [location._asdict() for location in locations],
        }
        text = json.dumps(records | {"replaced": replaced, "owner": owner}, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        # The records come first, so that a file that is cut short keeps them. This order keeps every tensor aligned.
        tensors = [("records", [torch.frombuffer(bytearray(text), dtype=torch.uint8)])]
        tensors += sorted(self._parts.items(), key=lambda pair: -pair[1][0].itemsize)
        header, offset = {}, 0
        for name, parts in tensors:
            end, shape = offset + sum(part.nbytes for part in parts), [sum(map(len, parts)), *parts[0].shape[1:]]
            header[name] = {"dtype": _NAMES[parts[0].dtype], "shape": shape, "data_offsets": [offset, end]}
            offset = end
        preamble = safetensors_preamble(header)
        name = f"{run:06}-{_digest(preamble, text)}.safetensors"
        with atomically(folder / SHARDS / name) as out:
            out.writelines([preamble, *(_bytes(part) for _, parts in tensors for part in parts)])
        return name


Places = Mapping[str, Sequence[Any]]
"""For each tensor of a shard: its dtype's name, the shape of a row, and the byte at which it starts."""


class Shard:
    """Reads by offset and not through safetensors, which refuses a whole file for one wrong byte or a missing end.

    With `places` from the index, rows can be read even where the header is damaged.
    """

    def __init__(self, folder: Path, name: str, places: Places | None = None) -> None:
        self.name, self._path = name, folder / SHARDS / name
        if places is not None:
            self.places = places

    @cached_property
    def places(self) -> Places:
        return self._head[0]

    def records(self) -> Records:
        found = json.loads(self._head[1])
        entries = [Entry(*map(each.get, _ENTRY_FIELDS)) for each in found["entries"]]
        locations = [Location(**each) for each in found["contents"]]
        return Records(entries, locations, found.get("replaced", []), found.get("owner"))

    @cached_property
    def _head(self) -> tuple[Places, bytes]:
        with self._opened() as file:
            size = os.fstat(file.fileno()).st_size
            preamble = (length := file.read(8)) + file.read(min(int.from_bytes(length, "little"), size))
            try:
                header = parse_json(preamble[8:])
                start, stop = header["records"]["data_offsets"]
                file.seek(len(preamble) + min(max(start, 0), size))
                text = file.read(min(max(stop - start, 0), size))
            except (KeyError, TypeError, ValueError) as error:
                raise self._damage("its header cannot be parsed") from error
        if not self.name.endswith(f"-{_digest(preamble, text)}.safetensors"):
            raise self._damage("its records do not match its name")
        places = {n: (t["dtype"], t["shape"][1:], len(preamble) + t["data_offsets"][0]) for n, t in header.items()}
        return places, text

    def verified(self) -> Records:
        """Its records, once every byte has been checked."""
        for location in (records := self.records()).locations:
            self.stored(location)
        return records

    def embedding(self, location: Location, fingerprint: str, settings: Mapping[str, Any]) -> Embedding:
        rows, *scales = self.stored(location)
        rows = (rows * scales[0][:, None]).to(getattr(torch, settings["dtype"])) if scales else rows
        levels = rows.chunk(location.levels) if location.levels > 1 else (rows,)
        return Embedding.of(levels, location.modality, location.layout, fingerprint, settings)

    def stored(self, location: Location) -> list[Tensor]:
        """One item's rows, and then any scales, once they have matched their checksum."""
        parts, names = [], (location.modality, f"{location.modality}.scale")
        with self._opened() as file:
            for dtype, row, first in (self.places[name] for name in names if name in self.places):
                part = torch.empty((location.tokens * location.levels, *row), dtype=_DTYPES[dtype], device="cpu")
                file.seek(first + location.start * math.prod(row) * part.itemsize)
                if file.readinto(_bytes(part)) < part.nbytes:  # type: ignore[attr-defined]
                    raise self._damage("it is cut short")
                parts.append(part)
        if _crc32(parts) != location.crc32:
            raise self._damage("some rows do not match their checksum")
        return parts

    @contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        try:
            with self._path.open("rb") as file:
                yield file
        except FileNotFoundError as error:
            raise self._damage("it is missing") from error
        except OSError as error:
            raise StoreError(f"shard {self.name} cannot be read ({error.strerror})") from error

    def _damage(self, cause: str) -> Damaged:
        return Damaged(f"shard {self.name} is damaged ({cause}); run `mmproj verify`, and then the job again")


def shard_names(folder: Path) -> list[str]:
    names = (path.name for path in (folder / SHARDS).glob("*-*.safetensors"))
    return sorted(name for name in names if name.partition("-")[0].isdecimal())


def run_of(name: str) -> int:
    """The job that wrote a shard. A later job's entry for a key replaces an earlier one's."""
    return int(name.partition("-")[0])


def _quantised(rows: Tensor) -> list[Tensor]:
    scales = rows.float().abs().amax(1).div(127).clamp(min=torch.finfo(torch.float32).tiny)
    return [(rows / scales[:, None]).round().to(torch.int8), scales]


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().data


def _crc32(parts: Sequence[Tensor]) -> int:
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(_bytes(part), checksum)
    return checksum


def _digest(preamble: bytes, records: bytes) -> str:
    return hashlib.sha256(preamble + records).hexdigest()[:32]
