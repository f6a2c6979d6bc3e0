"""The one batcher. Lists, bulk jobs and requests that arrive over time all reach the device through it."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from queue import Empty, SimpleQueue

import torch

from mmproj.encoding.pipeline import Item, Pipeline
from mmproj.errors import MediaError
from mmproj.spec.embedding import Embedding

MOST_TASKS = 256


@dataclass(kw_only=True)
class Task:
    """One item's work. It comes back with an embedding or an error. One that has no item only keeps its place."""

    pipeline: Pipeline | None = None
    item: Item | None = None
    embedding: Embedding | None = None
    error: Exception | None = None


@dataclass
class Batcher:
    """Gathers tasks into windows of about a batch, encodes each window, and gives it back in order."""

    most_tokens: float = math.inf
    """In one batch. It is halved, for good, when the device runs out of memory."""
    deadline: float | None = None
    """The seconds that a window's first task waits for others."""

    def run[T: Task](self, tasks: Iterable[T]) -> Iterator[list[T]]:
        """For tasks that are there to be taken."""
        remaining = iter(tasks)

        def take(timeout: float | None) -> T | None:
            if timeout == 0:
                raise Empty
            return next(remaining, None)

        return map(self._encoded, self._windows(take))

    def run_queue[T: Task](self, queue: SimpleQueue[T | None]) -> Iterator[list[T]]:
        """For tasks that arrive over time, until a None does. Those that are already waiting always join a window."""
        return map(self._encoded, self._windows(lambda timeout: queue.get(timeout=timeout)))

    def _windows[T: Task](self, take: Callable[[float | None], T | None]) -> Iterator[list[T]]:
        while (task := take(None)) is not None:
            window, opened = [task], time.monotonic()
            while not self._is_full(window):
                try:
                    task = take(None if self.deadline is None else max(opened + self.deadline - time.monotonic(), 0))
                except Empty:
                    break
                if task is None:
                    yield window
                    return
                window.append(task)
            yield window

    def _is_full(self, window: Sequence[Task]) -> bool:
        """It is, too, if one more item like the last would not fit the device's batch."""
        if len(window) >= MOST_TASKS or (last := window[-1].item) is None:
            return len(window) >= MOST_TASKS
        items = [task.item for task in window if task.item]
        return sum(item.rows for item in items) >= self.most_tokens or sum(item.share for item in (*items, last)) > 1

    def _encoded[T: Task](self, window: list[T]) -> list[T]:
        for pipeline in dict.fromkeys(task.pipeline for task in window if task.item and task.pipeline):
            self._encode(pipeline, [task for task in window if task.item and task.pipeline is pipeline])
        for task in window:
            task.item = None
        return window

    def _encode(self, pipeline: Pipeline, tasks: list[Task]) -> None:
        """Tasks that fail together are tried in halves, so that a failure ends up with the item that caused it."""
        items, allowed = [task.item for task in tasks if task.item], self.most_tokens
        while (error := self._attempt(pipeline, tasks, items)) is not None:
            halved = min(self.most_tokens, sum(item.rows for item in items)) // 2
            is_cramped = isinstance(error, MemoryError)
            if len(tasks) > 1:
                self.most_tokens = max(halved, 1) if is_cramped else allowed
                for half in (tasks[: len(tasks) // 2], tasks[len(tasks) // 2 :]):
                    self._encode(pipeline, half)
                return
            if not is_cramped or len(items[0].cut.sizes) == 1 or not halved:
                self.most_tokens = allowed
                tasks[0].error = (
                    MediaError("the device has too little memory for it, even alone") if is_cramped else error
                )
                return
            self.most_tokens = halved

    def _attempt(self, pipeline: Pipeline, tasks: list[Task], items: list[Item]) -> Exception | None:
        try:
            embeddings = list(pipeline.run(items, self.most_tokens))
        except Exception as error:
            # torch reports a lack of the host's memory as a plain RuntimeError.
            is_cramped = isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)
            return MemoryError() if is_cramped else error  # a new one, since its traceback holds the run's tensors
        for task, embedding in zip(tasks, embeddings, strict=True):
            task.embedding = embedding
        return None
