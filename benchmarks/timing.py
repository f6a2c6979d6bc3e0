"""Measuring. Contenders take turns, so that a noisy machine slows them alike."""

import re
import statistics
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch


class Timed(NamedTuple):
    seconds: float
    megabytes: int
    """The most memory that one call took beyond what the process held before it."""
    result: Any


def memory(field="VmHWM"):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) >> 10


def _once(call, device):
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    Path("/proc/self/clear_refs").write_text("5")
    held, started = torch.cuda.memory_allocated() >> 20 if device == "cuda" else memory(), time.perf_counter()
    result = call()
    if device == "cuda":
        torch.cuda.synchronize()
    seconds = time.perf_counter() - started
    return Timed(seconds, (torch.cuda.max_memory_allocated() >> 20 if device == "cuda" else memory()) - held, result)


def race(calls, device="cpu", seconds=4.0, most=25):
    """The median of each call's rounds, after one that warms it up. Slow calls get a single timed round."""
    first = {name: _once(call, device) for name, call in calls.items()}
    rounds, started = {name: [] for name in calls}, time.perf_counter()
    for _ in range(most):
        for name, call in calls.items():
            time.sleep(0.02)  # lets the last contender's threads stop spinning
            rounds[name].append(_once(call, device)._replace(result=None))
        if time.perf_counter() - started > seconds:
            break
    return {
        name: Timed(statistics.median(t.seconds for t in timed), max(t.megabytes for t in timed), first[name].result)
        for name, timed in rounds.items()
    }


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))
