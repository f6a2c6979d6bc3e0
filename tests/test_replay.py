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
from tests.inputs import graph_inputs, sources
from tests.samples import error, photo, voice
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


def flash(q, k, v, ends, longest, scale):
    """Like the kernel, it leaves anything in the rows that no segment covers."""
    covered = ops.attention.run(q, k, v, ends.diff(prepend=ends[:1] * 0), scale)
    return torch.cat([covered, torch.full_like(q[len(covered) :], torch.nan)])


@pytest.fixture
def tape(monkeypatch):
    """Makes the CPU take the CUDA target's graphs."""
    tape, compile = Tape(), torch.compile
    traits = {"recorder": lambda self: tape, "upload": lambda self, tensor: tensor, "queue": lambda self: None}
    monkeypatch.setitem(binding._TARGETS, "cpu", type("Pretend", (cuda.Cuda,), traits))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(torch, "compile", lambda run: compile(run, fullgraph=True, backend="eager"))
    monkeypatch.setattr(cuda, "_flash", flash)
    torch.compiler.reset()
    return tape


@given(st.integers(1, 10**6), st.integers(0, 10**4))
def test_buckets_are_few_and_waste_little(count, free):
    assert 0 <= buckets.bucket(count, free) - count <= min(max(count / 8, free), count)
    assert len({buckets.bucket(each, free) for each in range(count, 2 * count, max(count // 300, 1))}) <= 9


@pytest.mark.parametrize(("name", "modality"), [case for case in CASES if case[0] not in ("gemma3", "qwen2_5_vl-odd")])
def test_a_padded_replay_equals_a_plain_run(tiny, front, request, name, modality):
    plain = front(name, "float16").pipeline(modality).plan
    inputs = [graph_inputs(front(name), modality, scale) for scale in (1, 3)]
    inputs.append((inputs[0][0].flip(0), inputs[0][1]))
    tape = request.getfixturevalue("tape")
    replayed = mmproj.load(tiny(name), device="cpu", dtype="float16", compile=True).pipeline(modality).plan
    given = {"peak": torch.ones(len(inputs[0][1]))} if plain.hir.find(ops.per_item) else {}
    results = [replayed.outputs(*each, **given) for each in inputs]
    for each, result in zip(inputs, results, strict=True):
        assert max(map(error, result.values(), plain.outputs(*each, **given).values())) < 5e-3
    assert 1 <= tape.captures <= 2


def test_many_sizes_share_a_bounded_set_of_graphs(tiny, tape, monkeypatch):
    monkeypatch.setattr(replay, "MOST_GRAPHS", 4)
    monkeypatch.setattr(buckets, "FREE_FLOPS", 0)
    monkeypatch.setattr(torch, "compile", lambda run: run)
    plan = mmproj.load(tiny("qwen2_vl"), device="cpu", dtype="float16", compile=True).pipeline("image").plan
    for tokens in range(65, 129):
        assert len(plan(torch.zeros(28, 28 * tokens, 3, dtype=torch.uint8), [(28, 28 * tokens)])) == tokens
    assert tape.captures <= 16 and len(plan._replay._graphs) == 4


@pytest.mark.parametrize("name", [name for name, modality in CASES if modality == "audio"])
def test_clips_of_many_lengths_share_graphs(tiny, front, request, monkeypatch, name):
    """Longest first, so that each replay finds the last one's rows in its buffers."""
    batches = [[(voice(33_000 - 700 * step - 9000 * n, n), 16_000) for n in range(3)] for step in range(8)]
    wanted = [front(name, "float16").encode_audio(clips) for clips in batches]
    tape = request.getfixturevalue("tape")
    monkeypatch.setattr(torch, "compile", lambda run: run)
    replayed = mmproj.load(tiny(name), device="cpu", dtype="float16", compile=True)
    for clips, plain in zip(batches, wanted, strict=True):
        assert max(error(a.tensor, b.tensor) for a, b in zip(replayed.encode_audio(clips), plain, strict=True)) < 5e-3
    assert 1 <= tape.captures < len(batches)


def test_a_compiled_front_end_still_streams(tiny, front, request):
    clip = voice(9000)
    wanted, _ = front("gemma4", "float16").encode_audio((clip, 16_000)).tensor, request.getfixturevalue("tape")
    stream = mmproj.load(tiny("gemma4"), device="cpu", dtype="float16", compile=True).stream_audio(16_000)
    assert error(torch.cat([stream.push(clip), stream.finish()]), wanted) < 5e-3


def test_inductor_compiles_the_gathers(tiny, front):
    torch.compiler.reset()
    clips, compiled = sources("audio"), mmproj.load(tiny("whisper"), device="cpu", dtype="float32", compile=True)
    for result, wanted in zip(compiled.encode_audio(clips), front("whisper").encode_audio(clips), strict=True):
        assert error(result.tensor, wanted.tensor) < 1e-4


def test_graphs_that_the_host_steers_are_never_replayed(tiny, front, request):
    inputs, tape = graph_inputs(front("qwen2_vl"), "image"), request.getfixturevalue("tape")
    mmproj.load(tiny("qwen2_vl"), device="cpu", dtype="float32", compile=True).pipeline("image").plan(*inputs)
    assert tape.captures == 0


@pytest.mark.parametrize("filter", ["bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize("size", [(90, 130), (700, 811), (300, 50), (1, 1)])
def test_resizing_by_products_gives_the_cpus_pixels_to_a_level(filter, size):
    pixels, views = photo(300, 451, "chelsea"), [View(300, 451).resize(*size, filter).crop(0, 0, 600, 600)]
    difference = (render(pixels, views, lambda tensor: tensor)[0].int() - render(pixels, views)[0].int()).abs()
    assert difference.max() <= 2 and difference.float().mean() < 0.02
