"""All of the CUDA target that a CPU can run: its kernels in Triton's interpreter, and replay from static buffers."""

import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mmproj
from mmproj import projectors, runtime
from mmproj.hir import ops
from mmproj.hir.node import evaluate
from mmproj.hir.passes.products import align_hidden_widths
from mmproj.media.image.resize import render
from mmproj.runtime import binding, buckets, cuda, proofs
from mmproj.runtime.cuda import kernels, replay, rows
from mmproj.spec.geometry import View
from tests.cards import Pretend
from tests.inputs import graph_inputs
from tests.samples import error, photo, voice
from tests.tiny import TOWERS

pytest.importorskip("triton", "3.7", reason="earlier interpreters fail on today's numpy")
pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="the kernels are compiled here, and not interpreted"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning:triton"),  # lanes that are never stored may divide by zero
]

CPU = torch.device("cpu")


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
    tape = Tape()
    monkeypatch.setattr(Pretend, "recorder", lambda self: tape)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setitem(binding._TARGETS, "cpu", Pretend)
    monkeypatch.setattr(proofs, "_flaws", {})
    return tape


@pytest.fixture
def quick_tape(tape, monkeypatch):
    """With torch in the place of the interpreter, which is slow. Like the kernel, attention leaves padding unset."""

    def attention(q, k, v, segments, scale, blocks):
        covered = ops.attention.run(q, k, v, segments, scale)
        return torch.cat([covered, torch.full_like(q[len(covered) :], torch.nan)])

    monkeypatch.setitem(vars(kernels.packed_attention), "run", attention)
    monkeypatch.setitem(vars(kernels.fused_local_attention), "run", ops.local_attention.run)
    monkeypatch.setattr(rows.Stretch, "kernel", lambda self, device: None)
    monkeypatch.setattr(cuda.Cuda, "resizer", None)
    return tape


@pytest.mark.parametrize(
    ("name", "modality"), [("llava-odd", "image"), ("qwen2_5_vl-odd", "image"), ("gemma4", "audio")]
)
@pytest.mark.parametrize(("dtype", "bound"), [("float32", 1e-4), ("float16", 1e-2)])
def test_the_kernels_give_the_cpus_embeddings(tiny, front, request, name, modality, dtype, bound):
    item = photo(50, 70) if modality == "image" else (voice(9000), 16_000)
    wanted, _ = front(name).encode(modality, item), request.getfixturevalue("tape")
    ours = mmproj.load(tiny(name), device="cpu", dtype=dtype)
    assert error(ours.encode(modality, item).tensor, wanted.tensor) < bound
    plan = ours.pipeline(modality).plan
    assert runtime.flaws(CPU) == {} and not plan.hir.find(ops.attention) and not plan.hir.find(ops.local_attention)
    left = {step.target for step in plan.target.arranged(plan.lowered).graph.nodes}
    assert not left & {op.run for op in rows.WHOLE_LINE}


def test_without_triton_the_plain_ops_run(tiny, front, request, monkeypatch):
    wanted, _ = front("qwen2_5_vl").encode_image(photo(50, 70)), request.getfixturevalue("tape")
    for module in ("triton", "mmproj.runtime.cuda.programs"):
        monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delattr(cuda, "programs", raising=False)
    rows._compiled.cache_clear()
    ours = mmproj.load(tiny("qwen2_5_vl"), device="cpu", dtype="float32", compile=True)
    assert error(ours.encode_image(photo(50, 70)).tensor, wanted.tensor) < 1e-4
    assert {"resize", "packed_attention(float32, 16)"} < runtime.flaws(CPU).keys()


@pytest.mark.parametrize("compile", [False, True])
def test_a_card_before_ampere_keeps_torchs_attention(tiny, front, request, monkeypatch, compile):
    wanted, _ = front("qwen2_5_vl").encode_image(photo(50, 70)), request.getfixturevalue("quick_tape")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    ours = mmproj.load(tiny("qwen2_5_vl"), device="cpu", dtype="float32", compile=compile)
    assert error(ours.encode_image(photo(50, 70)).tensor, wanted.tensor) < 1e-4
    assert not ours.pipeline("image").plan.hir.find(kernels.packed_attention)


@pytest.mark.parametrize("tiled_as", [torch.float32, torch.float16], ids=str)
@settings(max_examples=12)
@given(st.lists(st.integers(0, 200), min_size=1, max_size=3).filter(sum), st.sampled_from([8, 16, 24, 64, 72, 104]))
def test_packed_attention_takes_any_segments_and_reads_no_padding(monkeypatch, tiled_as, lengths, width):
    tiling = kernels.Tiling.of(tiled_as)
    monkeypatch.setattr(kernels.Tiling, "of", lambda dtype: tiling)
    segments, count = torch.tensor(lengths), sum(lengths)
    qkv = torch.randn(count + 5, 3, 2, width, generator=torch.Generator().manual_seed(count))
    qkv[count:] = torch.nan
    (blocks,) = evaluate([kernels.query_blocks(ops.sizes(1).reshape(-1), qkv.dtype)], lambda sizes: segments[:, None])
    result = kernels.packed_attention.run(*qkv.unbind(1), segments, 0.7, torch.cat([blocks, blocks * 0]))
    assert error(result[:count], ops.attention.run(*qkv[:count].unbind(1), segments, 0.7)) < 1e-5


def test_a_fused_clamp_hides_no_nan(tape):
    x = ops.media("x", ops.sizes(1).reshape(-1), torch.float32, (6,))
    steps = [clamped := ops.clamp(x, -1.0, 1.0), ops.ACTIVATIONS["relu"](clamped)]
    (result,) = rows.Stretch([x], steps, steps[1:]).kernel(CPU)(torch.tensor([[torch.nan, 3, -3, 0.5, 0, 0]]))
    assert result[0, 0].isnan() and result[0, 1:4].tolist() == [1, 0, 0.5]


def test_a_fused_norm_leaves_nothing_of_a_flat_row(tape):
    x = ops.media("x", ops.sizes(1).reshape(-1), torch.float32, (6912,))
    steps, greys = [ops.layer_norm(x, 1e-5, None, None)], torch.arange(0, 256, 15)[:, None].repeat(1, 6912) / 255
    (result,) = rows.Stretch([x], steps, steps).kernel(CPU)(greys)
    assert result.abs().max() < 1e-7


def test_odd_hidden_widths_are_aligned(tiny):
    graph = mmproj.build_vision_projection_graph(mmproj.load_config(tiny("qwen2_5_vl")))
    widths = [{node.width for node in hir.find(ops.linear)} for hir in (graph.hir, align_hidden_widths(graph.hir).hir)]
    assert (widths[0] - widths[1], widths[1] - widths[0]) == ({52}, {64})


@pytest.mark.parametrize("filter", ["bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize("size", [(47, 58), (90, 131), (51, 30), (23, 61)])
def test_resizing_on_the_device_gives_the_cpus_very_pixels(tape, filter, size):
    pixels, views = photo(51, 61, "chelsea"), [View(51, 61).resize(*size, filter).crop(1, 2, 60, 60)]
    resizer, calls = runtime.target_for("cpu", "float32", compile=True).resizer, []
    result = render(pixels, views, lambda *args: calls.append(args) or resizer(*args))()[0]
    assert torch.equal(result, render(pixels, views)()[0]) and len(calls) == (2 * size[0] * size[1] >= 51 * 61)


@given(st.integers(1, 10**6), st.integers(0, 10**4))
def test_buckets_are_few_and_waste_little(count, free):
    assert 0 <= buckets.bucket(count, free) - count <= min(max(count / 8, free), count)
    assert len({buckets.bucket(each, free) for each in range(count, 2 * count, max(count // 300, 1))}) <= 9


@pytest.mark.parametrize(("name", "modality"), [case for case in TOWERS if case[0] != "qwen2_5_vl-odd"])
def test_a_padded_replay_equals_a_plain_run(tiny, front, request, name, modality):
    plain = front(name, "float16").pipeline(modality).plan
    inputs = [graph_inputs(front(name), modality, scale) for scale in (1, 3)]
    inputs.append((inputs[0][0].flip(0), inputs[0][1]))
    tape = request.getfixturevalue("quick_tape")
    replayed = mmproj.load(tiny(name), device="cpu", dtype="float16", compile=True).pipeline(modality).plan
    given = {"peak": torch.ones(len(inputs[0][1]))} if plain.hir.find(ops.per_item) else {}
    results = [replayed.outputs(*each, **given) for each in inputs]
    for each, result in zip(inputs, results, strict=True):
        assert max(map(error, result.values(), plain.outputs(*each, **given).values())) < 5e-3
    assert 1 <= tape.captures <= 2


def test_many_sizes_share_a_bounded_set_of_graphs(tiny, quick_tape, monkeypatch):
    monkeypatch.setattr(replay, "MOST_GRAPHS", 4)
    monkeypatch.setattr(buckets, "FREE_FLOPS", 0)
    plan = mmproj.load(tiny("qwen2_vl"), device="cpu", dtype="float16", compile=True).pipeline("image").plan
    for tokens in range(65, 129):
        assert len(plan(torch.zeros(28, 28 * tokens, 3, dtype=torch.uint8), [(28, 28 * tokens)])) == tokens
    assert quick_tape.captures <= 16 and len(plan._run._graphs) == 4


@pytest.mark.parametrize("name", [name.removesuffix("-odd") for name, modality in TOWERS if modality == "audio"])
def test_clips_of_many_lengths_share_graphs(tiny, front, request, name):
    """Longest first, so that each replay finds the last one's rows in its buffers."""
    batches = [[(voice(33_000 - 700 * step - 9000 * n, n), 16_000) for n in range(3)] for step in range(8)]
    wanted = [front(name, "float16").encode_audio(clips) for clips in batches]
    tape = request.getfixturevalue("quick_tape")
    replayed = mmproj.load(tiny(name), device="cpu", dtype="float16", compile=True)
    for clips, plain in zip(batches, wanted, strict=True):
        assert max(error(a.tensor, b.tensor) for a, b in zip(replayed.encode_audio(clips), plain, strict=True)) < 5e-3
    assert 1 <= tape.captures < len(batches)


def test_a_compiled_front_end_still_streams(tiny, front, request):
    clip = voice(9000)
    wanted, _ = front("gemma4", "float16").encode_audio((clip, 16_000)).tensor, request.getfixturevalue("quick_tape")
    stream = mmproj.load(tiny("gemma4"), device="cpu", dtype="float16", compile=True).stream_audio(16_000)
    assert error(torch.cat([stream.push(clip), stream.finish()]), wanted) < 5e-3


def test_graphs_that_the_host_steers_are_never_replayed(quick_tape):
    graph = projectors.attach(projectors.raw_frames(), "audio", projectors.soft_pool(8, 2))
    weights = {name: torch.ones(shape) for name, shape in graph.hir.weights.items()}
    assert len(mmproj.bind(graph, weights, "cpu", compile=True)(torch.ones(3000), [1000, 2000])) == 4
    assert quick_tape.captures == 0


def test_uploads_are_pinned_and_do_not_block(monkeypatch):
    calls, gpu = [], torch.device("cuda", 0)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: calls.append("pin") or self)
    monkeypatch.setattr(torch.Tensor, "to", lambda self, device, **how: calls.append((device, self.dtype, how)))
    cuda.Cuda(gpu, torch.bfloat16).upload(torch.zeros(3, dtype=torch.uint8))
    assert calls == ["pin", (gpu, torch.uint8, {"non_blocking": True})]
