"""Working ahead on threads, within bounds on the items and on the memory that they hold."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

WORKERS = min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, 16)
AHEAD_BYTES = 2 << 30

_worker = threading.local()


def reserve(nbytes: int) -> None:
    """Called by work that is about to take this much memory. Within `ahead`, it waits until there is room."""
    if reserving := getattr(_worker, "reserve", None):
        reserving(nbytes)


class _Room:
    """What each item holds until its result is taken. The one that is next to be taken never waits."""

    def __init__(self) -> None:
        self._held, self._next, self._changed = dict[int, int](), 0.0, threading.Condition()

    def reserve(self, number: int, nbytes: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: number <= self._next or sum(self._held.values()) + nbytes <= AHEAD_BYTES)
            self._held[number] = self._held.get(number, 0) + nbytes

    def advance(self, by: float = 1) -> None:
        with self._changed:
            self._next += by
            self._held = {number: nbytes for number, nbytes in self._held.items() if number >= self._next}
            self._changed.notify_all()


def ahead[A, B](work: Callable[[A], B], items: Iterable[A], workers: int = WORKERS) -> Iterator[B]:
    """`map`, with the next few results computed while the caller uses this one."""
    pending: deque[Future[B]] = deque()
    pool, room = ThreadPoolExecutor(workers, thread_name_prefix="mmproj"), _Room()

    def run(number: int, item: A) -> B:
        _worker.reserve = partial(room.reserve, number)
        return work(item)

    def take() -> B:
        result = pending.popleft().result()
        room.advance()
        return result

    try:
        for number, item in enumerate(items):
            pending.append(pool.submit(run, number, item))
            if len(pending) > 2 * workers:
                yield take()
        while pending:
            yield take()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        room.advance(float("inf"))
        pool.shutdown()
