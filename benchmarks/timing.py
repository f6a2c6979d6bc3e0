"""Measuring. Contenders take turns, so that a noisy machine slows them alike."""

import ctypes
import gc
import re
import statistics
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch


class Timed(NamedTuple):
    seconds: float
    result: Any


def memory(field="VmHWM"):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) >> 10


def peak_megabytes(call, device="cpu"):
    """The most memory that the call takes beyond what is in use before it, and its result."""
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        held, result = torch.cuda.memory_allocated(), call()
        return (torch.cuda.max_memory_allocated() - held) >> 20, result
    ctypes.CDLL(None).malloc_trim(0)  # or what was freed earlier would be used again, unseen
    Path("/proc/self/clear_refs").write_text("5")
    held, result = memory(), call()
    return memory() - held, result


def _once(call, device):
    started, result = time.perf_counter(), call()
    if device == "cuda":
        torch.cuda.synchronize()
    return Timed(time.perf_counter() - started, result)


def race(calls, device="cpu", seconds=4.0, most=25, warm_up=True, least=1):
    """The median of each call's rounds, and its last result. Slow calls get only `least` timed rounds."""
    for call in calls.values() if warm_up else ():
        _once(call, device)
    rounds, results, started = {name: [] for name in calls}, {}, time.perf_counter()
    for done in range(1, max(most, least) + 1):
        for name, call in calls.items():
            time.sleep(0.02)  # lets the last contender's threads stop spinning
            taken, results[name] = _once(call, device)
            rounds[name].append(taken)
        if done >= least and time.perf_counter() - started > seconds:
            break
    return {name: Timed(statistics.median(rounds[name]), results[name]) for name in calls}


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))
