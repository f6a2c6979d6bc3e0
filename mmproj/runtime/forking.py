"""Lets a forked process compute, as the workers of `Dataset.map` and of a multiprocessing pool are meant to.

On Linux torch's threads are GNU OpenMP's. A child has none of them, and would wait for them for ever. So they are ended
just before a fork, and each process starts its own when it next needs them. No setting changes.
"""

import ctypes
import os
import sys
from contextlib import suppress

_SOFT = 1
"""OpenMP's kind of pause that keeps its settings."""


def end_threads_before_forks() -> None:
    """GNU OpenMP ends only those that work for the calling thread, so that other threads may go on computing."""
    if sys.platform == "linux":
        with suppress(AttributeError, OSError):  # torch was built with another OpenMP, and those mind forks themselves
            pause = ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD).omp_pause_resource_all
            os.register_at_fork(before=lambda: pause(_SOFT))
