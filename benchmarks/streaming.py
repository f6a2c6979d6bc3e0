"""Live audio, at real size."""

import time

import numpy as np

import mmproj
from benchmarks import models
from benchmarks.timing import header, memory, row
from tests.samples import voice

CHUNK = 2560


def _pushed(front, minutes):
    """For each minute of 160 ms chunks, the median milliseconds of a push and the process's megabytes."""
    stream, minute = front.stream_audio(16_000), voice(60 * 16_000).reshape(-1, CHUNK)
    for _ in range(minutes):
        times = []
        for chunk in minute:
            started = time.perf_counter()
            stream.push(chunk).cpu()
            times.append(time.perf_counter() - started)
        yield np.median(times) * 1e3, memory("VmRSS")


def run(args):
    header("160 ms chunks", "minutes", "ms a chunk, first minute", "last minute", "MB, first minute", "last minute")
    for name, dtype, minutes in [
        ("gemma-4-12B-it", "bfloat16", 60),
        ("gemma-4-E2B-it", "float32", 1),
        ("gemma-4-E2B-it", "bfloat16", args.minutes),
    ]:
        found = list(
            _pushed(mmproj.load(models.checkpoint(name, args.scratch), device=args.device, dtype=dtype), minutes)
        )
        row(f"{name}, {dtype}", minutes, f"{found[0][0]:.1f}", f"{found[-1][0]:.1f}", found[0][1], found[-1][1])
