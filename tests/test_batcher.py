"""Windows, the deadline, running out of memory, and failures that stay their item's."""

import threading
from itertools import chain
from queue import SimpleQueue

import pytest
import torch

import mmproj
from mmproj.encoding.batcher import Batcher, Task
from tests.datasets import SMALL, assert_holds, picture
from tests.samples import error


def tasks(front, count):
    pipeline = front(SMALL).pipeline("image")
    return [Task(pipeline=pipeline, item=pipeline.decode(picture(number))) for number in range(count)]


def spoil(monkeypatch, front, spoilt):
    """`spoilt` is given each batch's pixels and sizes, and may raise, or return what its results are multiplied by."""
    plan = front(SMALL).pipeline("image").plan
    outputs = plan.outputs

    def run(media, sizes):
        factor = spoilt(media.view(len(sizes), -1), sizes)
        results = outputs(media, sizes)
        return results if factor is None else {k: x * factor.repeat_interleave(25)[:, None] for k, x in results.items()}

    monkeypatch.setattr(plan, "outputs", run)


def refuse_black(pixels, sizes):
    if not pixels.any(1).all():
        raise RuntimeError("a kernel gave up")


def test_windows_are_bounded_and_in_order(front):
    given = [*tasks(front, 3), Task(), *tasks(front, 4)]
    windows = list(Batcher(most_tokens=75).run(given))
    assert list(map(len, windows)) == [3, 4, 1] and all(a is b for a, b in zip(chain(*windows), given, strict=True))
    assert [task.embedding is None for task in given] == [False] * 3 + [True] + [False] * 4


def test_requests_that_wait_share_a_window_and_a_lone_one_is_not_kept_waiting(front):
    queue, given = SimpleQueue(), tasks(front, 6)
    windows = Batcher(deadline=0).run_queue(queue)
    for task in given[:5]:
        queue.put(task)
    assert len(next(windows)) == 5
    queue.put(given[5])
    assert error(next(windows)[0].embedding.tensor, front(SMALL).encode_image(picture(5)).tensor) < 1e-4
    queue.put(None)
    assert list(windows) == []


def test_a_window_waits_for_others_until_its_deadline(front):
    queue, (first, second) = SimpleQueue(), tasks(front, 2)
    queue.put(first)
    threading.Timer(0.05, lambda: (queue.put(second), queue.put(None))).start()
    assert list(map(len, Batcher(deadline=600).run_queue(queue))) == [2]


@pytest.mark.parametrize("lack", [torch.OutOfMemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory")])
def test_a_list_that_runs_out_of_memory_goes_on_in_halves(front, monkeypatch, lack):
    pictures, failed = list(map(picture, range(40))), []
    wanted = front(SMALL).encode_image(pictures)

    def cramped(pixels, sizes):
        if len(sizes) > 3:
            failed.append(sizes)
            raise lack

    spoil(monkeypatch, front, cramped)
    assert (
        max(error(a.tensor, b.tensor) for a, b in zip(front(SMALL).encode_image(pictures), wanted, strict=True)) < 1e-4
    )
    assert 0 < len(failed) <= 5


@pytest.mark.parametrize(
    ("spoilt", "kind"), [(refuse_black, RuntimeError), (lambda pixels, _: 1 / pixels.any(1), mmproj.NonFiniteError)]
)
def test_with_return_exceptions_each_failure_takes_its_items_place(tiny, front, monkeypatch, spoilt, kind):
    given = [picture(0), b"junk", picture(2) * 0, picture(3)]
    wanted = front(SMALL).encode_image(given[::3])
    spoil(monkeypatch, front, spoilt)
    results = front(SMALL).encode_image(given, return_exceptions=True)
    assert list(map(type, results)) == [mmproj.Embedding, mmproj.MediaError, kind, mmproj.Embedding]
    assert str(results[1]).startswith("item 1 (<bytes>): not an image")
    assert max(error(a.tensor, b.tensor) for a, b in zip(results[::3], wanted, strict=True)) < 1e-4
    assert isinstance(front(SMALL).encode_image(b"junk", return_exceptions=True), mmproj.MediaError)
    with pytest.raises(kind):
        front(SMALL).encode_image(given[2:])


@pytest.mark.parametrize("call", ["encode_audio", "encode_video"])
def test_the_other_calls_return_exceptions_too(front, call):
    assert isinstance(getattr(front("gemma4_unified"), call)([b"junk"], return_exceptions=True)[0], mmproj.MediaError)


def test_a_job_outlives_an_item_that_the_device_fails_on_but_not_a_device_that_fails_on_all(front, out, monkeypatch):
    spoil(monkeypatch, front, refuse_black)
    assert mmproj.embed(front(SMALL), enumerate([picture(0), picture(1) * 0, picture(2)]), out).failed == 1
    assert "a kernel gave up" in mmproj.open_store(out).failures["1"]
    assert_holds(out, front(SMALL), {"0": picture(0), "2": picture(2)})
    spoil(monkeypatch, front, lambda pixels, sizes: refuse_black(pixels * 0, sizes))
    with pytest.raises(RuntimeError, match="a kernel gave up"):
        mmproj.embed(front(SMALL), ((n, picture(n)) for n in range(3, 900)), out)
