"""From a data set to rows for a trainer, whose media are keys of a store."""

import hashlib
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from mmproj.encoding.frontend import FrontEnd
from mmproj.encoding.loading import Model, load_prompter
from mmproj.errors import ConfigError, MediaError, PromptError
from mmproj.jobs.bulk import Summary, embed, loaded_for
from mmproj.jobs.data_sets import DataSet, KeyedRow
from mmproj.jobs.layouts import Columns
from mmproj.jobs.spool import KEY_COLUMNS, Spool
from mmproj.jobs.tables import library
from mmproj.plumbing.files import partial_name
from mmproj.prompt import Collator, Prompter
from mmproj.store import Store, open_store
from mmproj.store.ledger import check_is_store_or_empty, writes_to

_JOB_OPTIONS = ("storage", "batch_tokens", "ray_workers", "progress")
_SHOWN = 5


class Precomputed(NamedTuple):
    file: Path
    """Of the rows, in Arrow."""
    summary: Summary


def precompute(
    model: Model | FrontEnd,
    data: Any,
    out: str | os.PathLike[str],
    *,
    root: str | os.PathLike[str] | None = None,
    columns: Columns | None = None,
    fetch: bool = False,
    on_failure: Callable[[int, str], object] | None = None,
    **options: Any,
) -> Any:
    """Encode a data set's media into a store, and give its rows with keys in their places. A rerun encodes nothing.

    Processes that call it at once, as under torchrun, take turns to encode.

    Args:
        model: A Hub id, a folder or a loaded front end.
        data: A `datasets.Dataset`, streaming or not, or its folder from `save_to_disk`; a list or iterator of rows;
            or Parquet, JSON or JSON Lines files.
        out: The store's folder.
        root: Where relative paths count from. By default the data file's folder, or else the working one.
        columns: Which columns hold the "messages", "prompt", "completion", "images", "audios" or "videos", where their
            types and names do not tell. Media may have a list of columns, or None.
        fetch: Download http addresses.
        on_failure: Is given the number, from 0, and the cause of each row that is left out. Else there is a warning.
        options: Those of `embed` and of `load`.

    Returns:
        A `datasets.Dataset` in TRL's layout: "messages", or "prompt" and "completion"; the keys, as "images", "audios"
        and "videos"; "length" in tokens; "row_number"; and the other columns that hold no media.

    Raises:
        ConfigError: If it is not clear which column holds what.
        MediaError: If a data file cannot be read, or no row is left.
        StoreError: As for `embed`.

    Example:
        rows = mmproj.precompute(name, "train.jsonl", "store")
        collate = mmproj.load_prompter(name).collator(store="store", model=lm)
    """
    failures, count = list[str](), 0

    def note(number: int, cause: str) -> None:
        nonlocal count
        count += 1
        failures.extend([f"row {number}: {cause}"] * (count <= _SHOWN))
        if on_failure is not None:
            on_failure(number, cause)

    done = precomputed(model, data, Path(out).expanduser().absolute(), note, root, columns, fetch, **options)
    rows = library().Dataset.from_file(str(done.file))
    shown = "\n".join([*failures, *["... pass on_failure= to be given all of them"] * (count > _SHOWN)])
    if not len(rows):
        raise MediaError(f"no row is left of {count:,}:\n{shown}" if count else "the data set has no rows")
    if count and on_failure is None:
        warnings.warn(f"{count:,} of {count + len(rows):,} rows are left out:\n{shown}", stacklevel=2)
    return rows


def precomputed(
    model: Model | FrontEnd,
    data: Any,
    folder: Path,
    on_failure: Callable[[int, str], object],
    root: str | os.PathLike[str] | None,
    columns: Columns | None,
    fetch: bool,
    **options: Any,
) -> Precomputed:
    """The rows wait in a file until their media are encoded, so that a stream is read once and memory stays flat."""
    for name in options.keys() & {"shard", "only"}:
        raise ConfigError(f"rows need all their media, so {name} is for embed; give precompute the store that results")
    spool = Spool()
    data_set = DataSet(data, root, columns, fetch, spool.add)
    spool.keep_types_of(data_set.tables)
    with writes_to(folder):
        check_is_store_or_empty(folder)
        folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder, prefix=".") as spool.file:
        with FileLock(folder / ".precompute.lock"):  # only the job needs a turn; measuring the rows takes longer
            if options.get("ray_workers") is None:
                job = {name: options.pop(name) for name in _JOB_OPTIONS if name in options}
                model, options = loaded_for(folder, model, options), job
            summary, store = embed(model, data_set, folder, **options), open_store(folder)
            failures = store.failures
        prompter = model if isinstance(model, FrontEnd) else load_prompter(model, options.get("revision"))
        rows = _measured(spool.rows(), store, failures, prompter, spool.has_turns, on_failure)
        with writes_to(folder):
            return Precomputed(_written(map(spool.for_arrow, rows), spool.features(), folder / "rows"), summary)


def _measured(
    rows: Iterator[KeyedRow],
    store: Store,
    failures: dict[str, str],
    prompter: Prompter,
    has_turns: bool,
    on_failure: Callable[[int, str], object],
) -> Iterator[dict[str, Any]]:
    """The rows that can train, each with its length. It is found as the collator will find it, from layouts alone."""
    collator = Collator(prompter, look_up=store.outline)
    for number, values, failure in rows:
        keys = [key for name in KEY_COLUMNS for key in values.get(name, ())]
        try:
            if failure := failure or next((f"{key}: {failures[key]}" for key in keys if key in failures), None):
                raise MediaError(failure)
            if has_turns and prompter.makes_prompts:
                length = len(collator.prompt_of(values))
            elif not (length := sum(len(store.outline(key)) for key in keys)):
                raise MediaError(
                    f"it has no media, only {', '.join(repr(name) for name in values if name not in KEY_COLUMNS)}"
                )
        except (MediaError, PromptError) as error:
            on_failure(number, str(error))
        else:
            yield {"images": [], **values, "row_number": number, "length": length}


def _written(rows: Iterator[dict[str, Any]], features: Any, folder: Path) -> Path:
    """The file is named by its content, so that a rerun leaves no second one, and several data sets share a store."""
    from datasets.arrow_writer import ArrowWriter

    folder.mkdir(exist_ok=True)
    draft = partial_name(folder / "rows")
    try:
        with ArrowWriter(features=features, path=str(draft), writer_batch_size=256) as writer:
            for row in rows:
                writer.write(features.encode_example({name: row.get(name) for name in features}))
            writer.finalize()
        with draft.open("r+b") as file:
            name = hashlib.file_digest(file, "sha256").hexdigest()[:16]
            os.fsync(file.fileno())
        return draft.replace(folder / f"{name}.arrow")
    finally:
        draft.unlink(missing_ok=True)
