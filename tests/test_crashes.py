"""Jobs that are killed, interrupted, short of disk, or started twice."""

import errno
import multiprocessing
import os
import random
import resource
import signal
import sys
import threading

import pytest
from safetensors.torch import load_file

import mmproj
from mmproj import cli
from mmproj.jobs import job
from mmproj.store import upkeep
from tests.datasets import SMALL, assert_holds, picture, write_pictures

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it uses signals and limits as Linux has them")


def doomed(model, folder, out, moment, how):
    """Run the command, and send a signal at the store's `moment`-th line of code, on whichever thread that is."""
    job.SHARD_ENTRIES, lines = 5, iter(range(10**9))

    def trace(frame, event, arg):
        if event == "line" and next(lines) == moment:
            os.kill(os.getpid(), how)
        return (
            trace
            if frame.f_code.co_filename.endswith(("shard.py", "index.py", "ledger.py", "files.py", "manifest.py"))
            else None
        )

    threading.settrace(trace)
    sys.settrace(trace)
    sys.exit(cli.main(["embed", model, folder, "--out", out, "--device", "cpu", "--batch-tokens", "75"]))


def short_of_disk(model, folder, out, limit):
    job.SHARD_ENTRIES = 5 if limit > 30_000 else 50
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    sys.exit(cli.main(["embed", model, folder, "--out", out, "--device", "cpu"]))


def killed(moment, *command):
    upkeep.SHARD_BYTES, lines = 1, iter(range(10**9))

    def trace(frame, event, arg):
        if event == "line" and next(lines) == moment:
            os.kill(os.getpid(), signal.SIGKILL)
        return (
            trace
            if frame.f_code.co_filename.endswith(("ledger.py", "upkeep.py", "merging.py", "files.py"))
            and frame.f_code.co_name not in ("<genexpr>", "_is_too_deep", "<dictcomp>")
            else None
        )

    sys.settrace(trace)
    sys.exit(cli.main(command))


def exit_code(function, *args):
    """The function belongs in this module, which conftest.py has the fork server import."""
    args = [str(arg) if isinstance(arg, os.PathLike) else arg for arg in args]
    process = multiprocessing.get_context("forkserver").Process(target=function, args=args)
    process.start()
    process.join(120)
    return process.exitcode


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.parametrize("seed", range(3))
def test_nothing_committed_is_lost_or_doubled(tiny, front, tmp_path, how, seed):
    pictures, out, moments, held = write_pictures(tmp_path / "in", 120), tmp_path / "out", random.Random(seed), []
    for lines in (range(80), *[range(2500)] * 4, range(2500, 3500)):
        code = exit_code(doomed, tiny(SMALL), tmp_path / "in", out, moments.choice(lines), how)
        assert code == (-9 if how == signal.SIGKILL else 130)
        if (out / "store.json").exists():
            before, held = held, assert_holds(out, front(SMALL), pictures, all_of_them=False)
            assert set(before) <= set(held)
    assert 0 < len(held) < 120
    assert mmproj.embed(front(SMALL), tmp_path / "in", out).unchanged >= len(held)
    assert_holds(out, front(SMALL), pictures)
    assert sum(len(load_file(path).get("image", ())) for path in (out / "shards").iterdir()) == 120 * 25


@pytest.mark.parametrize("limit", [100, 28_700, 45_000])
def test_a_file_that_cannot_grow(tiny, front, tmp_path, limit):
    """The limit stops the manifest, a shard, or the index."""
    pictures, out = write_pictures(tmp_path / "in", 120), tmp_path / "out"
    assert exit_code(short_of_disk, tiny(SMALL), tmp_path / "in", out, limit) == 1
    if limit > 100:
        assert bool(assert_holds(out, front(SMALL), pictures, all_of_them=False)) == (limit > 30_000)
    mmproj.embed(front(SMALL), tmp_path / "in", out)
    assert_holds(out, front(SMALL), pictures)


def test_a_full_disk_is_one_clear_error(front, tmp_path, monkeypatch):
    pictures, out, syncs = write_pictures(tmp_path / "in", 30), tmp_path / "out", iter(range(999))

    def fsync(descriptor):
        if next(syncs) >= 10:  # two for each file: the manifest, and then twice a shard and the manifest
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(job, "SHARD_ENTRIES", 5)
    with (
        monkeypatch.context() as full,
        pytest.raises(mmproj.StoreError, match=r"No space left on device\. What was committed is safe"),
    ):
        full.setattr(os, "fsync", fsync)
        mmproj.embed(front(SMALL), tmp_path / "in", out)
    assert len(assert_holds(out, front(SMALL), pictures, all_of_them=False)) == 10 and not list(out.rglob("*.partial"))
    assert mmproj.embed(front(SMALL), tmp_path / "in", out).encoded == 20


def second_job(model, out):
    sys.exit(cli.main(["embed", model, os.devnull, "--out", out, "--device", "cpu"]))


def test_a_second_job_is_refused_and_a_reader_is_not(tiny, front, tmp_path, monkeypatch, capfd):
    out, seen = tmp_path / "out", []
    monkeypatch.setattr(job, "SHARD_ENTRIES", 5)

    def inputs():
        for number in range(200):
            if number == 150:
                seen.append(len([embedding.tensor for embedding in mmproj.open_store(out).values()]))
                assert exit_code(second_job, tiny(SMALL), out) == 1
                with pytest.raises(mmproj.StoreError, match="another job is writing"):
                    mmproj.embed(front(SMALL), [], out)
            yield number, picture(number)

    mmproj.embed(front(SMALL), inputs(), out, batch_tokens=50)
    assert 0 < seen[0] < 150 and mmproj.open_store(out).failures == {}
    assert_holds(out, front(SMALL), {str(number): picture(number) for number in range(200)})
