"""Precomputing a data set: where a front end, the inputs and a store meet."""

import os
import threading
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tqdm.auto import tqdm

from mmproj.encoding.frontend import FrontEnd
from mmproj.encoding.loading import Model, load
from mmproj.errors import ConfigError, StoreError
from mmproj.jobs.continuing import Maker
from mmproj.jobs.data_sets import DataSet
from mmproj.jobs.inputs import Input, listed, unpacked
from mmproj.jobs.job import BATCH_TOKENS, Job
from mmproj.jobs.selection import Selection, checked_shard, once_each
from mmproj.jobs.tables import is_data_set
from mmproj.spec.config import Config, Modality
from mmproj.store import open_store
from mmproj.store.index import INDEX, Index
from mmproj.store.ledger import writes_to, writing
from mmproj.store.manifest import Manifest, Storage


class Summary(NamedTuple):
    """What one job did with its inputs."""

    encoded: int
    duplicates: int
    unchanged: int
    failed: int
    passed_over: int
    tokens: int
    damaged_shards: list[str]


def embed(
    model: Model | FrontEnd,
    inputs: Any,
    out: str | os.PathLike[str],
    *,
    storage: Storage = "exact",
    only: Modality | None = None,
    shard: tuple[int, int] | str = (0, 1),
    batch_tokens: int = BATCH_TOKENS,
    ray_workers: int | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Summary:
    """Encode what a store lacks of the inputs. A bad input becomes one of the store's failures, and the job goes on.

    Args:
        model: A Hub id, a folder or a loaded front end.
        inputs: Paths of files, folders, lists of paths or tar shards; or pairs, or a mapping, of key and media; or a
            data set, whose media get the keys that `precompute` gives them.
        out: The store's folder, which is made if it is new.
        storage: "exact", or "int8", which is smaller and lossy.
        only: Take this modality alone, such as videos' audio, and pass over the rest.
        shard: (I, N) or "I/N": take only the Ith of N shares, counted from 0. `merge` joins the stores.
        batch_tokens: The most tokens in a batch.
        ray_workers: Run on Ray, with this many actors.
        progress: Show a bar. By default, on a terminal only.
        options: Those of `load`.

    Returns:
        How many inputs were encoded, duplicates, unchanged, failed and passed over.

    Raises:
        StoreError: If the store is in use, cannot be written, or holds another model's or setting's embeddings.

    Example:
        mmproj.embed("openai/whisper-tiny", "clips/", "embeddings")
        mmproj.open_store("embeddings")["clips/a.flac"]
    """
    if storage not in ("exact", "int8") or batch_tokens < 1 or (ray_workers is not None and ray_workers < 1):
        raise ConfigError('storage must be "exact" or "int8", and batch_tokens and ray_workers must be positive')
    inputs = DataSet(inputs) if is_data_set(inputs) else inputs
    folder, work = Path(out).expanduser().absolute(), _Work(storage, only, checked_shard(shard), batch_tokens)

    if isinstance(model, FrontEnd) or ray_workers is None:
        front = loaded_for(folder, model, options | ({"ray_workers": ray_workers} if ray_workers else {}))
        maker = work.describe(front)
    else:
        cluster, loader = (
            _cluster(),
            partial(load, Path(model).absolute() if Path(model).is_dir() else model, **in_its_dtype(folder, options)),
        )
        maker = cluster.on_a_worker(lambda: work.describe(loader()))

    with (
        writing(folder, maker.manifest_for) as ledger,
        _bar(inputs, folder, Selection((), None, work.shard), progress) as bar,
    ):
        todo, run = inputs_of(inputs, maker.config, folder), ledger.run
        if ray_workers is None:
            job = work.jobs(front, folder, run)(ledger.commit, bar.update)
            job.process(todo)
            counts, encountered = job.counts, job.encountered
        else:
            pinned = partial(loader, revision=maker.manifest.revision)
            counts, encountered = cluster.process(
                ledger, todo, lambda: work.jobs(pinned(), folder, run), ray_workers, bar.update
            )
        with writes_to(folder):
            ledger.record(encountered.outlived(ledger.index.failures()))
    outcomes = ("encoded", "duplicate", "unchanged", "failed", "passed over", "tokens")
    return Summary._make([*(counts[outcome] for outcome in outcomes), ledger.damaged])


def loaded_for(folder: Path, model: Model | FrontEnd, options: dict[str, Any]) -> FrontEnd:
    if not isinstance(model, FrontEnd):
        return load(model, **in_its_dtype(folder, options))
    if options:
        raise ConfigError("a front end is already loaded; for load's options or for Ray, give the model's name")
    return model


def in_its_dtype(folder: Path, options: dict[str, Any]) -> dict[str, Any]:
    """A store goes on in its own dtype, whichever the checkpoint has been saved in since."""
    with suppress(StoreError):
        if options.get("dtype", "auto") == "auto" and next(iter(store := open_store(folder)), None) is not None:
            return options | {"dtype": store.manifest.settings["dtype"]}
    return options


def inputs_of(inputs: Any, config: Config, out: Path | None) -> Iterator[Input]:
    return once_each(inputs.inputs(config) if isinstance(inputs, DataSet) else listed(inputs, out))


class _Work(NamedTuple):
    """A job's settings. They travel to Ray's workers."""

    storage: Storage
    only: Modality | None
    shard: tuple[int, int]
    batch_tokens: int

    def describe(self, front: FrontEnd) -> Maker:
        if self.only is not None:
            front.pipeline(self.only)  # refuses a modality that the model lacks
        return Maker.of(front, self.storage)

    def jobs(self, front: FrontEnd, folder: Path, run: int) -> Callable[..., Job]:
        self.describe(front).check(folder, found := Manifest.read(folder))  # workers' devices may differ
        selection, index = Selection(front.modalities, self.only, self.shard), Index(folder / INDEX)
        return partial(Job, front.pipeline, selection, folder, index, run, found.owner, batch_tokens=self.batch_tokens)


def _cluster() -> Any:
    try:
        from mmproj.jobs import cluster
    except ImportError as error:
        raise ConfigError("Ray is not installed; install mmproj with its extra, [ray]") from error
    return cluster


@contextmanager
def _bar(inputs: Any, out: Path, selection: Selection, shown: bool | None) -> Iterator[Any]:
    """Files are counted on the side, so that the job starts at once and its end is known soon."""
    stopped = threading.Event()

    def count() -> None:
        total = 0
        for each in unpacked(once_each(listed(inputs, out))):
            total += each.source is not None and selection.is_own(each)
            if stopped.is_set():
                return
        bar.total = total

    with tqdm(unit="item", disable=None if shown is None else not shown, smoothing=0.05) as bar:
        paths = [inputs] if not isinstance(inputs, list | tuple) else inputs
        if not bar.disable and all(isinstance(each, str | os.PathLike) for each in paths):
            threading.Thread(target=count, daemon=True).start()
        elif isinstance(inputs, Sized):
            bar.total = len(inputs) // selection.shard[1]
        try:
            yield bar
        finally:
            stopped.set()
