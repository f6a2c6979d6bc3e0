"""Media as the `datasets` library gives them in a row."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from mmproj.errors import MediaError
from mmproj.media.parts import TimeRange
from mmproj.media.source import opened

ONE_TRACK = "save the track that you want as a file of its own"


def decoder_of(cell: object) -> Literal["audio", "video"] | None:
    """Which medium, if it is one of torchcodec's decoders. `datasets` makes those, and notes their file on them."""
    if not hasattr(cell, "_hf_encoded"):
        return None
    return "audio" if "Audio" in type(cell).__name__ else "video"


def source_in(cell: Any, check_track: bool = True) -> Any:
    """The file behind a decoder, or behind an undecoded {"bytes": ..., "path": ...}. Any other value stays as it is."""
    if isinstance(cell, TimeRange):
        return replace(cell, source=source_in(cell.source, check_track))
    record = cell._hf_encoded if (kind := decoder_of(cell)) else cell
    if not isinstance(record, Mapping) or "array" in record or not {"bytes", "path"} <= record.keys():
        return cell
    path = record["path"]
    source = record["bytes"] or (Path(path) if isinstance(path, str) and "://" not in path else path)
    if kind and check_track and isinstance(source, bytes | Path):
        _check_track(source, kind, cell.stream_index)
    return source


def _check_track(source: bytes | Path, kind: str, chosen: int) -> None:
    from mmproj.media.container import main_stream, open_container  # FFmpeg is slow to load

    try:
        with opened(source) as file, open_container(file, kind) as container:
            main = getattr(main_stream(container, kind), "index", chosen)
    except MediaError:
        return  # decoding it will say why
    if main != chosen:
        raise MediaError(f"a decoder reads stream {chosen} of its file, and mmproj would read {main}; {ONE_TRACK}")
