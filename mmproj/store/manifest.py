"""store.json: what made a store. It is written once."""

import json
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Literal

from mmproj.errors import StoreError
from mmproj.files import atomically

MANIFEST = "store.json"
FORMAT, VERSION = "mmproj-store", 1

Storage = Literal["exact", "int8"]


@dataclass(frozen=True)
class Manifest:
    model: str
    revision: str | None
    fingerprint: str
    settings: dict[str, Any]
    storage: Storage

    @staticmethod
    def read(folder: Path) -> "Manifest":
        try:
            content = json.loads((folder / MANIFEST).read_bytes())
            if content["format"] != FORMAT:
                raise ValueError(f"its format is {content['format']!r}")
            if content["version"] != VERSION:
                raise StoreError(
                    f"{folder} is a store of format version {content['version']}; upgrade mmproj to open it"
                )
            return Manifest(**{field.name: content[field.name] for field in fields(Manifest)})
        except (FileNotFoundError, NotADirectoryError) as error:
            raise StoreError(f"{folder} is not a store: it has no {MANIFEST}") from error
        except (KeyError, OSError, TypeError, ValueError) as error:
            raise StoreError(f"{folder} is not a store, or its {MANIFEST} is damaged ({error!r})") from error

    def write(self, folder: Path) -> None:
        with atomically(folder / MANIFEST) as out:
            out.write(json.dumps({"format": FORMAT, "version": VERSION, **asdict(self)}, indent=1).encode())

    def check_same(self, other: "Manifest", folder: Path) -> None:
        """The name and revision may differ, if the weights and all that is done with them do not."""
        ours, theirs = ({"storage": each.storage, **each.settings} for each in (self, other))
        changed = [key for key in ours | theirs if ours.get(key) != theirs.get(key)]
        differences = [f"{key} is {ours.get(key)!r} there and {theirs.get(key)!r} here" for key in changed]
        if self.fingerprint != other.fingerprint:
            made_by = f"{self.model} ({self.fingerprint})"
            differences.insert(0, f"it was made with the weights of {made_by}, not {other.model} ({other.fingerprint})")
        if differences:
            raise StoreError(f"{folder} holds other embeddings: {'; '.join(differences[:4])}. Use another folder")
