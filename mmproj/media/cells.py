"""Media as the `datasets` library gives them in a row."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal


def decoder_of(cell: object) -> Literal["audio", "video"] | None:
    """Which medium, if it is one of torchcodec's decoders. `datasets` makes those, and notes their file on them."""
    if not hasattr(cell, "_hf_encoded"):
        return None
    return "audio" if "Audio" in type(cell).__name__ else "video"


def source_in(cell: Any) -> Any:
    """The file behind a decoder, or behind an undecoded {"bytes": ..., "path": ...}. Any other value stays as it is."""
    record = cell._hf_encoded if decoder_of(cell) else cell
    if not isinstance(record, Mapping) or "array" in record or not {"bytes", "path"} <= record.keys():
        return cell
    path = record["path"]
    return record["bytes"] or (Path(path) if isinstance(path, str) and "://" not in path else path)
