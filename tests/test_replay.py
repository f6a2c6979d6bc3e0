"""All of the compiled GPU path that a CPU can run: buckets, padding, static buffers, and resizing by products."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mmproj
from mmproj.geometry import View
from mmproj.hir import ops
from mmproj.media.resize import render
from mmproj.runtime import binding, buckets, cuda, replay
from tests.inputs import graph_inputs
from tests.samples import error, photo
from tests.tiny import CASES


class Tape:
    """Replays as a CUDA graph does: from the same input tensors, into the same output tensors."""

    def __init__(self):
        self.captures = 0

    def follow_last(self):
        pass

    def capture(self, run, args):
        self.captures += 1
        outputs = run(*args)
        return replay.Captured(lambda: [old.copy_(new) for old, new in zip(outputs, run(*args), strict=True)], outputs)


@pytest.fixture
def tape(monkeypatch):
    """Makes the CPU take the CUDA target's graphs."""
    tape, compile = Tape(), torch.compile
    traits = {"recorder": lambda self: tape, "upload": lambda self, tensor: tensor, "queue": lambda self: None}
    monkeypatch.setitem(binding._TARGETS, "cpu", type("Pretend", (cuda.Cuda,), traits))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(torch, "compile", lambda run: compile(run, fullgraph=True, backend="eager"))
    monkeypatch.setattr(
        cuda,
        "_flash",
        lambda q, k, v, ends, longest, scale: ops.attention.run(q, k, v, ends.diff(prepend=ends[:1] * 0), scale),
    )
    torch.compiler.reset()
    return tape


@given(st.integers(1, 10**6))
def test_buckets_are_few_and_waste_little(count):
    assert count <= buckets.bucket(count) <= count * 1.125
    assert len({buckets.bucket(each) for each in range(count, 2 * count, max(count // 300, 1))}) <= 9


@pytest.mark.parametrize(
    ("name", "modality"), [case for case in CASES if case[1] != "audio" and case[0] not in ("gemma3", "qwen2_5_vl-odd")]
)
def test_a_padded_replay_equals_a_plain_run(tiny, front, request, name, modality):
    plain = front(name, "float16").pipeline(modality).plan
    inputs = [graph_inputs(front(name), modality, scale) for scale in (1, 3)]
    inputs.append((inputs[0][0].flip(0), inputs[0][1]))
    tape = request.getfixturevalue("tape")
    replayed = mmproj.load(tiny(name), device="cpu", dtype="float16", compile=True).pipeline(modality).plan
    results = [replayed.outputs(*each) for each in inputs]
    for each, result in zip(inputs, results, strict=True):
        assert max(map(error, result.values(), plain.outputs(*each).values())) < 5e-3
    assert 1 <= tape.captures <= 2


def test_many_sizes_share_a_bounded_set_of_graphs(tiny, tape, monkeypatch):
    monkeypatch.setattr(replay, "MOST_GRAPHS", 4)
    monkeypatch.setattr(torch, "compile", lambda run: run)
    plan = mmproj.load(tiny("qwen2_vl"), device="cpu", dtype="float16", compile=True).pipeline("image").plan
    for tokens in range(65, 129):
        assert len(plan(torch.zeros(28, 28 * tokens, 3, dtype=torch.uint8), [(28, 28 * tokens)])) == tokens
    assert tape.captures <= 16 and len(plan._run._graphs) == 4


def test_graphs_that_the_host_steers_are_never_replayed(tiny, front, request):
    inputs = graph_inputs(front("whisper"), "audio"), graph_inputs(front("qwen2_vl"), "image")
    tape = request.getfixturevalue("tape")
    mmproj.load(tiny("whisper"), device="cpu", dtype="float16", compile=True).pipeline("audio").plan(*inputs[0])
    mmproj.load(tiny("qwen2_vl"), device="cpu", dtype="float32", compile=True).pipeline("image").plan(*inputs[1])
    assert tape.captures == 0


@pytest.mark.parametrize("filter", ["bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize("size", [(90, 130), (700, 811), (300, 50), (1, 1)])
def test_resizing_by_products_gives_the_cpus_pixels_to_a_level(filter, size):
    pixels, views = photo(300, 451, "chelsea"), [View(300, 451).resize(*size, filter).crop(0, 0, 600, 600)]
    difference = (render(pixels, views, lambda tensor: tensor)[0].int() - render(pixels, views)[0].int()).abs()
    assert difference.max() <= 2 and difference.float().mean() < 0.02
