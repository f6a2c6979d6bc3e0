"""store.json: what made a store, and which shards it must have. It is replaced whole at each commit."""

import json
import uuid
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from mmproj.errors import StoreError
from mmproj.plumbing.files import atomically, parse_json

MANIFEST = "store.json"
FORMAT, VERSION = "mmproj-store", 2

Storage = Literal["exact", "int8"]

_MAKER = ("model", "revision", "fingerprint", "settings", "storage")


class NoManifest(StoreError):
    """It is missing or damaged."""


@dataclass(frozen=True)
class Manifest:
    model: str
    revision: str | None
    fingerprint: str
    settings: dict[str, Any]
    storage: Storage
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    shards: Mapping[str, list[int]] = field(default_factory=dict)
    """Each shard's name, with the marks of the keys whose earlier rows it replaced: those are stale if it is lost."""
    index: str | None = None
    """The checksum of the index, unless a job is writing or was cut short."""
    version: int = VERSION
    merged: Sequence[str] = ()
    """The ids of the stores that it was merged from, whose shards are its own too."""
    retired: Sequence[str] = ()
    """Shards of which nothing is needed any more, and that may not have been deleted yet."""

    @property
    def owner(self) -> dict[str, Any]:
        """What each shard says of the store that it belongs to."""
        return {name: getattr(self, name) for name in ("id", "merged", *_MAKER)}

    @staticmethod
    def read(folder: Path) -> "Manifest":
        try:
            content = parse_json((folder / MANIFEST).read_bytes())
            if content["format"] != FORMAT:
                raise ValueError(f"its format is {content['format']!r}")
            if content["version"] == 1:
                return Manifest(**{name: content[name] for name in _MAKER}, id="", version=1)
            if content["version"] != VERSION:
                raise StoreError(
                    f"{folder} is a store of format version {content['version']}; upgrade mmproj to open it"
                )
            if content.pop("crc32") != _crc32(content):
                raise ValueError("it does not match its checksum")
            fields: Any = {name: tuple(value) if isinstance(value, list) else value for name, value in content.items()}
            return Manifest(**{name: value for name, value in fields.items() if name != "format"})
        except (FileNotFoundError, NotADirectoryError) as error:
            raise NoManifest(f"{folder} is not a store: it has no {MANIFEST}. {_RESTORED}") from error
        except OSError as error:
            raise StoreError(f"{folder / MANIFEST} cannot be read: {error.strerror}") from error
        except (KeyError, TypeError, ValueError) as error:
            raise NoManifest(
                f"{folder} is not a store, or its {MANIFEST} is damaged ({error!r}). {_RESTORED}"
            ) from error

    def write(self, folder: Path) -> None:
        content = {"format": FORMAT, **vars(self)}
        with atomically(folder / MANIFEST) as out:
            out.write(json.dumps({**content, "crc32": _crc32(content)}).encode())


_RESTORED = "If it was one, running the job again restores that file from the shards"


def _crc32(content: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def mark_of(key: str) -> int:
    """A key in a few bytes. If two share a mark, the worst that comes of it is one more item to redo."""
    return zlib.crc32(key.encode())
