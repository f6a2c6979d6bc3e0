"""Byte ranges of a safetensors file. With a header of its own, each range is a safetensors file again."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from mmproj.errors import CheckpointError
from mmproj.plumbing.checksums import BLANK
from mmproj.plumbing.files import parse_json, safetensors_preamble

Table = dict[str, dict[str, Any]]
"""Each tensor's dtype, shape and data_offsets. Here the offsets count from the start of the file."""

_LONGEST_HEADER = 100_000_000  # the format's own limit
_LONGEST_SPAN = 128 << 20  # the most that a broken download loses


class Header(NamedTuple):
    tensors: Table
    metadata: dict[str, str]


def read_header(file: str, read: Callable[[int, int], bytes]) -> Header:
    """`read(start, stop)` gives the file's bytes."""
    length = int.from_bytes(read(0, 8), "little")
    try:
        if not 0 < length <= _LONGEST_HEADER:
            raise ValueError(f"a header of {length} bytes")
        tensors = parse_json(read(8, 8 + length))
        metadata = dict(tensors.pop("__metadata__", None) or {})
        return Header(_shifted(tensors, 8 + length), metadata)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"{file} is not a safetensors file ({error})") from error


def _shifted(tensors: Table, by: int) -> Table:
    return {name: {**t, "data_offsets": [offset + by for offset in t["data_offsets"]]} for name, t in tensors.items()}


@dataclass
class Span:
    """Tensors that lie next to each other."""

    file: str
    start: int
    stop: int
    tensors: Table

    def preamble(self) -> bytes:
        return safetensors_preamble({"__metadata__": BLANK, **_shifted(self.tensors, -self.start)})


def spans_of(file: str, header: Table, names: Collection[str]) -> list[Span]:
    """The fewest ranges that hold these tensors and no others."""
    if absent := set(names) - header.keys():
        raise CheckpointError(f"the checkpoint's index puts {min(absent)} in {file}, which does not hold it")
    spans: list[Span] = []
    for name in sorted(names, key=lambda name: header[name]["data_offsets"]):
        start, stop = header[name]["data_offsets"]
        if not spans or spans[-1].stop != start or stop - spans[-1].start > _LONGEST_SPAN:
            spans.append(Span(file, start, stop, {}))
        spans[-1].stop = stop
        spans[-1].tensors[name] = header[name]
    return spans


def span_of_row(file: str, header: Table, name: str, number: int) -> Span:
    (first, last), (rows, *row) = header[name]["data_offsets"], header[name]["shape"]
    if not 0 <= number < rows:
        raise CheckpointError(f"{name} has no row {number}")
    start, stop = (first + (last - first) // rows * edge for edge in (number, number + 1))
    return Span(file, start, stop, {name: {**header[name], "shape": [1, *row], "data_offsets": [start, stop]}})
