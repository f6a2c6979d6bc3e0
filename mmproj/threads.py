"""Working ahead on threads, within a bound."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

A = TypeVar("A")
B = TypeVar("B")

WORKERS = min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, 16)


def ahead(work: Callable[[A], B], items: Iterable[A]) -> Iterator[B]:
    """`map`, with the next few results computed while the caller uses this one."""
    pending: deque[Future[B]] = deque()
    pool = ThreadPoolExecutor(WORKERS, thread_name_prefix="mmproj")
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > 2 * WORKERS:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
