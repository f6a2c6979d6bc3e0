"""The same job on Ray Data. Actors write shards to the shared folder, and the driver alone commits them."""

import pickle
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import ray
import ray.data

from mmproj.errors import StoreError
from mmproj.jobs.inputs import Input
from mmproj.jobs.job import Encountered, Job
from mmproj.store.ledger import Ledger, writes_to
from mmproj.store.shard import SHARDS, Records, Shard, run_of, shard_names

TASK_INPUTS = 256
_WAVE_TASKS = 4096
_WAVE_BYTES = 1 << 30

Commit = Callable[[str, Records], None]


def _resources() -> dict[str, Any]:
    """One actor a GPU, in a cluster that has any."""
    if not ray.is_initialized():
        ray.init()
    return {"num_gpus": 1} if ray.cluster_resources().get("GPU") else {"num_cpus": 1}


def on_a_worker(function: Callable[[], Any]) -> Any:
    resources = _resources()
    try:
        return ray.get(ray.remote(**resources, max_calls=1)(lambda: function()).remote())
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None


class _Actor:
    def __init__(self, load: Callable[[], Callable[[Commit], Job]]) -> None:
        self._job_with = load()

    def __call__(self, row: dict[str, bytes]) -> dict[str, bytes]:
        shards: list[str] = []
        job = self._job_with(lambda name, records: shards.append(name))
        job.process(pickle.loads(row["inputs"]))
        return {"done": pickle.dumps((shards, job.counts, job.encountered))}


def _tasks(inputs: Iterable[Input]) -> Iterator[bytes]:
    """A tar shard, or some files. Paths are made absolute, since a worker starts in a folder of its own."""
    task: list[Input] = []
    for each in inputs:
        task.append(each._replace(source=each.source.absolute()) if isinstance(each.source, Path) else each)
        if each.is_tar or len(task) == TASK_INPUTS:
            yield pickle.dumps(task)
            task = []
    yield pickle.dumps(task)


def _waves(tasks: Iterator[bytes]) -> Iterator[list[bytes]]:
    """Ray Data starts from a list, so a long stream goes through it a part at a time."""
    for first in tasks:
        wave, size = [], 0
        for task in chain([first], islice(tasks, _WAVE_TASKS - 1)):
            wave.append(task)
            if (size := size + len(task)) >= _WAVE_BYTES:
                break
        yield wave


def process(
    ledger: Ledger,
    inputs: Iterable[Input],
    load: Callable[[], Callable[[Commit], Job]],
    workers: int,
    progress: Callable[[int], object],
) -> tuple[Counter[str], Encountered]:
    """Ray restarts an actor that dies, and gives it its task again."""
    counts, encountered = Counter[str](), Encountered()
    for wave in _waves(_tasks(inputs)):
        tasks = ray.data.from_items([{"inputs": task} for task in wave], override_num_blocks=len(wave))
        tasks.context.enable_progress_bars = False
        pool = ray.data.ActorPoolStrategy(size=min(workers, len(wave)), max_tasks_in_flight_per_actor=2)
        results = tasks.map(_Actor, fn_constructor_args=(load,), compute=pool, **_resources())
        try:
            for batch in results.iter_batches(batch_size=None, prefetch_batches=0):
                for shards, done, own in map(pickle.loads, batch["done"]):
                    for name in shards:
                        with writes_to(ledger.folder):
                            ledger.commit(name, Shard(ledger.folder, name).records())
                    counts += done
                    encountered.failed |= own.failed
                    encountered.finished |= own.finished
                    progress(done.total() - done["tokens"])
        except ray.exceptions.RayError as error:
            raise StoreError(
                f"a worker failed; what was committed is safe. {str(error).strip().splitlines()[-1]}"
            ) from error
    # What a killed actor had written was done again by its successor.
    for name in set(shard_names(ledger.folder)) - ledger.index.shards().keys():
        if run_of(name) == ledger.run:
            (ledger.folder / SHARDS / name).unlink()
    return counts, encountered
