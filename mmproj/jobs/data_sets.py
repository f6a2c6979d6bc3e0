"""A data set as a job's inputs: each medium under a key, and each row with those keys in its media's places."""

import mimetypes
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from mmproj import builders
from mmproj.errors import ConfigError, MediaError, PromptError
from mmproj.jobs.inputs import Input, file_input
from mmproj.jobs.layouts import Columns, checked_columns, example_of
from mmproj.jobs.tables import Row, Table, library, tables_of
from mmproj.media.digests import digested
from mmproj.media.parts import Page
from mmproj.plumbing.threads import ahead
from mmproj.prompt.access import Access
from mmproj.prompt.messages import split
from mmproj.prompt.parts import Media
from mmproj.spec.config import Config, Modality
from mmproj.store.keys import page_key


class KeyedRow(NamedTuple):
    number: int
    """Counted from 0, through all the files."""
    values: dict[str, Any]
    failure: str | None = None


class DataSet:
    """`keep` is given each row, in order, as its media are given to the job."""

    def __init__(
        self,
        data: Any,
        root: str | os.PathLike[str] | None = None,
        columns: Columns | None = None,
        fetch: bool = False,
        keep: Callable[[KeyedRow], object] = id,
    ) -> None:
        self.tables, self._columns, self._fetch, self._keep = (
            tables_of(data),
            checked_columns(columns or {}),
            fetch,
            keep,
        )
        self._root = None if root is None else Path(root).expanduser().absolute()
        if self._root and not self._root.is_dir():
            raise ConfigError(f"root must be the folder that paths count from, and {root} is no folder")
        for table in self.tables:
            if table.features is not None:
                self._check_columns(set(table.features))

    def _check_columns(self, present: set[str]) -> None:
        if absent := {name for names in self._columns.values() for name in names} - present:
            raise ConfigError(f"the data set has no column {min(absent)!r}, only {', '.join(sorted(present))}")

    def inputs(self, config: Config) -> Iterator[Input]:
        """A row that makes no sense is a failure of the store too, as "FILE#row=N"."""
        modalities, number, seen = builders.modalities(config), 0, set[str]()
        recut = {each for each in modalities if builders.among_several(config, each) is not config}

        def noting_columns(row: Row) -> Row:
            seen.update(() if isinstance(row, MediaError) else map(str, row))
            return row

        for table in self.tables:
            rows = map(noting_columns, table.rows)
            for values, inputs, failure in ahead(partial(self._keyed, table, modalities, recut), rows):
                self._keep(KeyedRow(number, values, failure))
                yield from inputs if failure is None else [Input(f"{table.name}#row={number}", failure=failure)]
                number += 1
            yield Input(table.name)
        self._check_columns(seen)

    def _keyed(
        self, table: Table, modalities: tuple[Modality, ...], recut: set[Modality], row: Row
    ) -> tuple[dict[str, Any], list[Input], str | None]:
        if isinstance(row, MediaError):
            return {}, [], str(row)
        try:
            turns, beside, others = example_of(row, self._columns, table.media_columns)
            access = _Paths(self._root or table.folder or Path.cwd(), self._fetch, table.folder is None)
            messages = [each for part in turns.values() for each in part] if turns else [{"role": "user"}]
            plain, media = split(messages, beside, access, modalities)
            if foreign := next((each for each in media if each.modality not in modalities), None):
                raise PromptError(
                    f"it has {foreign.modality}, and this model takes {' and '.join(modalities)}; "
                    f"to leave that out, pass columns={{'{foreign.modality}s': None}}"
                )
            inputs = [_input(each, each.is_alone or each.modality not in recut) for each in media]
        except (MediaError, PromptError) as error:
            return {}, [], str(error)
        remaining = iter(plain)
        values = {role: [next(remaining) for _ in part] for role, part in turns.items()}
        keys = {f"{modality}s": [each.key for each in inputs if each.modality == modality] for modality in modalities}
        return others | values | keys, inputs, None


def _input(media: Media, is_alone: bool) -> Input:
    """A file's key is its absolute path, and that of any other medium a digest of it."""
    source, modality = media.source, media.modality
    whole = source.document.source if isinstance(source, Page) else source
    if isinstance(whole, os.PathLike):
        found = file_input(Path(os.path.abspath(whole)))  # noqa: PTH100
        if isinstance(source, Page):
            found = found._replace(key=page_key(found.key, source.number), source=source)
        elif not (mimetypes.guess_type(found.key)[0] or "").startswith(modality) and modality != "image":
            found = found._replace(key=f"{found.key}#{modality}")  # such as a video that is taken for its audio
    else:
        digest, source = digested(source, modality)
        found = Input(f"{modality}:{digest[:32]}", source)
    return found._replace(key=found.key + "#among-several" * (not is_alone), modality=modality, is_alone=is_alone)


class _Paths(Access):
    """A data set's strings name files, from its root. One that is missing is the job's to report."""

    def __init__(self, root: Path, fetch: bool, is_the_librarys: bool) -> None:
        super().__init__(True, fetch)
        self._root, self._is_the_librarys = root, is_the_librarys

    def resolve(self, text: str, place: str, is_base64: bool = False) -> bytes | Path:
        """A streamed data set names its files by addresses that only the `datasets` library can open."""
        if not (self._is_the_librarys and text.startswith(("hf://", "zip://", "tar://"))):
            return super().resolve(text, place, is_base64)
        try:
            with library().utils.file_utils.xopen(text, "rb") as file:
                return file.read()
        except OSError as error:
            raise MediaError(f"{place} cannot be read: {error}") from error

    def _file(self, name: str) -> Path | None:
        """Data sets that were made on Windows have backslashes."""
        paths = (self._named(spelling) for spelling in (name, name.strip().replace("\\", "/")))
        return next(filter(os.path.isfile, paths), None)

    def _missing(self, name: str, place: str) -> Path:
        return self._named(name[:4096])

    def _named(self, name: str) -> Path:
        return self._root / os.path.expanduser(name)  # noqa: PTH111
