"""How jobs and stores behave as they grow."""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import mmproj
from benchmarks import media, models
from benchmarks.timing import header, row
from mmproj.store.ledger import writing
from mmproj.store.manifest import Manifest
from mmproj.store.shard import Draft, Entry

_JOB = """
import sys, mmproj
from benchmarks.timing import memory
mmproj.embed(sys.argv[1], sys.argv[2], sys.argv[3], device="cpu")
print(memory())
"""


def run(args):
    header("at scale", "result")
    model = models.checkpoint("gemma-4-12B-it", args.scratch)
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        (clips := Path(scratch, "clips")).mkdir()
        for first, count in ((0, 1000), (1000, 10_000)):
            for number in range(first, count):
                media.write_clip(clips / f"{number}.wav", 1, number)
            peak = subprocess.check_output([sys.executable, "-c", _JOB, model, clips, f"{scratch}/{count}"], text=True)
            row(f"peak memory of a job on {count:,} clips, Gemma 4 12B", f"{peak.strip()} MB")

        _write_small_items(folder := Path(scratch, "million"), 1_000_000)
        started = time.perf_counter()
        store = mmproj.open_store(folder)
        count = len(store)
        row(f"opening a store of {count:,} items, and `len`", f"{(time.perf_counter() - started) * 1e3:.0f} ms")
        for _ in ("cold", "warm"):
            keys, started = [str(random.randrange(count)) for _ in range(5000)], time.perf_counter()
            for key in keys:
                store[key]
        row("reading a random item of it, warm", f"{(time.perf_counter() - started) / len(keys) * 1e3:.2f} ms")


def _write_small_items(folder, count):
    """Through the store's own writer, in shards of the size that a job would make, but with no model."""
    embedding = mmproj.Embedding(torch.ones(4, 64, dtype=torch.bfloat16), "audio", duration=0.16)
    with writing(folder, Manifest("none", None, "", {"dtype": "bfloat16"}, "exact"), {}) as ledger:
        for first in range(0, count, step := mmproj.jobs.job.SHARD_ENTRIES):
            draft = Draft(ledger.manifest.owner)
            for key in map(str, range(first, min(first + step, count))):
                draft.add(key.zfill(33), embedding)
                draft.records.entries.append(Entry(key, key.zfill(33)))
            ledger.commit(draft.write(folder, ledger.run), draft.records)
