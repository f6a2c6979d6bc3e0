"""A data set's rows while they wait for their media to be encoded."""

import json
import pickle
from collections.abc import Iterator
from types import NoneType
from typing import IO, Any

from mmproj.jobs.column_types import Kind, common, feature_of, kind_of, plain, stored
from mmproj.jobs.data_sets import KeyedRow
from mmproj.jobs.exact_json import is_read_back
from mmproj.jobs.tables import Table, library
from mmproj.prompt.collator import TOOL_KEYS

KEY_COLUMNS = ("images", "audios", "videos")
_TURNS = ("messages", "prompt", "completion")
_ADDED = ("row_number", "length")


class Spool:
    """Rows on disk, and the types that their columns turn out to have."""

    file: IO[bytes]

    def __init__(self) -> None:
        self._stated, self._count = dict[str, Any](), 0
        self._kinds: dict[str, Kind] = {}
        self.has_turns = False

    def keep_types_of(self, tables: list[Table]) -> None:
        """Where they all state the same for a column, and we do not rewrite it."""
        first, *others = (table.features or {} for table in tables)
        for name, feature in first.items():
            is_ours = name in (*KEY_COLUMNS, *_TURNS, *TOOL_KEYS) or feature == feature_of(object)
            if not is_ours and all(each.get(name) == feature for each in others):
                self._stated[_renamed(name)] = feature

    def add(self, row: KeyedRow) -> None:
        values = {_renamed(name): value for name, value in row.values.items()}
        for name, value in values.items():
            kind = NoneType if name in self._stated else _kind_in(name, value)
            self._kinds[name] = common(self._kinds.get(name, kind), kind)
        self.has_turns |= any(isinstance(values.get(name), list) for name in _TURNS)
        pickle.dump(row._replace(values=values), self.file)
        self._count += 1

    def features(self) -> Any:
        """TRL knows a multimodal data set by its "images", so that column is always there."""
        kinds: dict[str, Kind] = {**self._kinds, "images": [str], **dict.fromkeys(_ADDED, int)}
        return library().Features({name: self._stated.get(name, feature_of(kind)) for name, kind in kinds.items()})

    def for_arrow(self, row: dict[str, Any]) -> dict[str, Any]:
        row = _with_exact_tools(row)
        row |= {name: list(map(_with_exact_tools, row[name])) for name in _TURNS if isinstance(row.get(name), list)}
        ours = (name for name in self._kinds if name not in self._stated)
        return row | {name: stored(plain(row.get(name)), self._kinds[name]) for name in ours}

    def rows(self) -> Iterator[KeyedRow]:
        self.file.seek(0)
        return (pickle.load(self.file) for _ in range(self._count))


def _renamed(column: str) -> str:
    return f"original_{column}" if column in _ADDED else column


def _kind_in(column: str, value: Any) -> Kind:
    """What a chat template shows must keep its own keys and numbers, so it is never fitted to other rows."""
    if column in _TURNS and isinstance(value, list):
        return [object]
    return object if column in TOOL_KEYS else [str] if column in KEY_COLUMNS else kind_of(plain(value))


def _with_exact_tools(holder: Any) -> Any:
    """In a row or a message, tools and their calls become JSON text if `Dataset.map` could change a number in them."""
    if not isinstance(holder, dict):
        return holder
    texts = {key: json.dumps(plain(holder[key]), default=str) for key in TOOL_KEYS if isinstance(holder.get(key), list)}
    return holder | {key: text for key, text in texts.items() if not is_read_back(text, holder[key])}
