"""Precomputing a data set: where a front end, the inputs and a store meet."""

import os
import threading
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tqdm.auto import tqdm

from mmproj import builders, runtime
from mmproj.encoding.counting import count_tokens
from mmproj.encoding.frontend import FrontEnd, Model, load, load_config
from mmproj.encoding.recipe import Recipe
from mmproj.errors import ConfigError, MediaError, StoreError
from mmproj.jobs.continuing import Maker
from mmproj.jobs.inputs import Input, listed, read_now, unpacked
from mmproj.jobs.job import BATCH_TOKENS, Job
from mmproj.jobs.selection import Selection, once_each
from mmproj.plumbing.threads import ahead
from mmproj.spec.config import Modality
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


class Estimate(NamedTuple):
    items: int
    tokens: int
    nbytes: int
    unreadable: int


def embed(
    model: Model | FrontEnd,
    inputs: Any,
    out: str | os.PathLike[str],
    *,
    storage: Storage = "exact",
    only: Modality | None = None,
    batch_tokens: int = BATCH_TOKENS,
    ray_workers: int | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Summary:
    """Encode what a store lacks of the inputs. A bad input becomes one of the store's failures, and the job goes on.

    Args:
        model: A Hub id, a folder or a loaded front end.
        inputs: Paths of files, folders, lists of paths or tar shards; or pairs, or a mapping, of key and media.
        out: The store's folder, which is made if it is new.
        storage: "exact", or "int8", which is smaller and lossy.
        only: Take this modality alone, such as videos' audio, and pass over the rest.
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
    if isinstance(model, FrontEnd) and (options or ray_workers):
        raise ConfigError("a front end is already loaded; for load's options or for Ray, give the model's name")
    folder, work = Path(out).expanduser().absolute(), _Work(storage, only, batch_tokens)
    if not isinstance(model, FrontEnd) and options.get("dtype", "auto") == "auto":
        options["dtype"] = _dtype_of(folder)

    if isinstance(model, FrontEnd) or ray_workers is None:
        front = model if isinstance(model, FrontEnd) else load(model, **options)
        maker = work.describe(front)
    else:
        cluster, loader = (
            _cluster(),
            partial(load, Path(model).absolute() if Path(model).is_dir() else model, **options),
        )
        maker = cluster.on_a_worker(lambda: work.describe(loader()))

    with writing(folder, maker.manifest_for) as ledger, _bar(inputs, folder, progress) as bar:
        todo, run = once_each(listed(inputs, folder)), ledger.run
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


def _dtype_of(folder: Path) -> str:
    """A store goes on in its own dtype, whichever the checkpoint has been saved in since."""
    with suppress(StoreError):
        if next(iter(store := open_store(folder)), None) is not None:
            return store.manifest.settings["dtype"]
    return "auto"


class _Work(NamedTuple):
    """A job's settings. They travel to Ray's workers."""

    storage: Storage
    only: Modality | None
    batch_tokens: int

    def describe(self, front: FrontEnd) -> Maker:
        if self.only is not None:
            front.pipeline(self.only)  # refuses a modality that the model lacks
        return Maker.of(front, self.storage)

    def jobs(self, front: FrontEnd, folder: Path, run: int) -> Callable[..., Job]:
        self.describe(front).check(folder, found := Manifest.read(folder))  # workers' devices may differ
        pipelines = {modality: front.pipeline(modality) for modality in front.modalities}
        selection, index = Selection(front.modalities, self.only), Index(folder / INDEX)
        return partial(Job, pipelines, selection, folder, index, run, found.owner, batch_tokens=self.batch_tokens)


def _cluster() -> Any:
    try:
        from mmproj.jobs import cluster
    except ImportError as error:
        raise ConfigError("Ray is not installed; install mmproj with its extra, [ray]") from error
    return cluster


@contextmanager
def _bar(inputs: Any, out: Path, shown: bool | None) -> Iterator[Any]:
    """Files are counted on the side, so that the job starts at once and its end is known soon."""
    stopped = threading.Event()

    def count() -> None:
        total = 0
        for each in unpacked(once_each(listed(inputs, out))):
            total += each.source is not None
            if stopped.is_set():
                return
        bar.total = total

    with tqdm(unit="item", disable=None if shown is None else not shown, smoothing=0.05) as bar:
        paths = [inputs] if not isinstance(inputs, list | tuple) else inputs
        if not bar.disable and all(isinstance(each, str | os.PathLike) for each in paths):
            threading.Thread(target=count, daemon=True).start()
        elif isinstance(inputs, Sized):
            bar.total = len(inputs)
        try:
            yield bar
        finally:
            stopped.set()


def estimate(
    model: Model,
    inputs: Any,
    *,
    storage: Storage = "exact",
    only: Modality | None = None,
    device: str = "auto",
    dtype: str = "auto",
    features: bool = False,
    **options: Any,
) -> Estimate:
    """What `embed` would put in a new store, from the config and the files' headers. No weights are fetched.

    Args:
        model: A Hub id or a folder.
        inputs, storage, only: As for `embed`.
        device, dtype, features, options: As for `load`.

    Returns:
        The items, their tokens and their bytes, and how many inputs cannot be read.

    Raises:
        ConfigError: If the model type or an option is not supported.
    """
    config = load_config(model, **options)
    selection = Selection(builders.modalities(config), only)
    itemsize = 1 if storage == "int8" else runtime.target_for(device, dtype, config.stored_dtype).dtype.itemsize
    wanted = (only,) if only else selection.modalities
    widths = {name: Recipe(config, name, features).widths for name in wanted}

    def measure(each: Input) -> Estimate:
        try:
            if (each.source is None and not each.failure) or (modality := selection.modality_of(each)) is None:
                return Estimate(0, 0, 0, 0)
            tokens = count_tokens(config, features=features, **{modality: each.source})
        except MediaError:
            return Estimate(0, 0, 0, 1)
        row = sum(width * itemsize + 4 * (storage == "int8") for width in widths[modality])
        return Estimate(1, tokens, tokens * row, 0)

    total = Estimate(0, 0, 0, 0)
    for one in ahead(measure, map(read_now, unpacked(once_each(listed(inputs))))):
        total = Estimate(*map(sum, zip(total, one, strict=True)))
    return total
