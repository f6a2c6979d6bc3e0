"""Working ahead on threads, within a bound."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

A = TypeVar("A")
B = TypeVar("B")

WORKERS = min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, 16)
_BURST = max(2 * WORKERS, 8)


def ahead(work: Callable[[A], B], items: Iterable[A]) -> Iterator[B]:
    """`map`, with the next few results computed while the caller uses this one.

    Work is handed out in bursts. A lone worker would hold up one of torch's threads, and all the others with it.
    """
    pending: deque[Future[B]] = deque()
    pool = ThreadPoolExecutor(WORKERS, thread_name_prefix="mmproj")
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) == _BURST + WORKERS:
                for _ in range(_BURST):
                    yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
