"""Binding, phases, batching and threads."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file

import mmproj
from mmproj import builders
from mmproj.hir import Source, ops
from mmproj.hir.node import evaluate
from mmproj.runtime.cpu import blocks, onednn, shapes
from mmproj.runtime.cpu.jit import instructions
from mmproj.runtime.weights import checked
from tests.inputs import graph_inputs, sources
from tests.samples import error, photo, voice
from tests.tiny import FEW, TOWERS


@pytest.fixture
def whisper(tiny):
    """A graph and its weights."""
    folder = tiny("whisper")
    return mmproj.build_audio_projection_graph(mmproj.load_config(folder)), load_file(folder / "model.safetensors")


@pytest.mark.parametrize(("name", "modality"), TOWERS)
def test_every_prefix_of_the_phases_agrees(tiny, front, name, modality):
    checkpoint, (media, sizes) = mmproj.open_checkpoint(tiny(name)), graph_inputs(front(name), modality)
    graph = builders.build_graph(checkpoint.config, modality)
    tensors = checked([graph.hir], checkpoint) | {
        "pixels": media,
        "samples": media,
        graph.hir.sizes.args[0]: torch.tensor(sizes),
    }
    (unchanged,) = evaluate([graph.output], lambda leaf: tensors[leaf.args[0]])
    for dtype, bound in (("float32", 1e-4), ("bfloat16", 4e-2)):
        for phase in mmproj.bind(graph, checkpoint, "cpu", dtype).target.phases():
            assert (
                error(mmproj.bind(graph, checkpoint, "cpu", dtype, stop_after=phase)(media, sizes), unchanged) < bound
            )


def test_the_node_map_leads_to_equal_values(whisper):
    graph, weights = whisper
    hir, moved = mmproj.transform(graph, "cpu")
    assert moved[graph.output] is hir.output and set(moved.values()) <= set(hir.nodes)
    old = [node for node in moved if Source.MEDIA in node.sources]
    assert set(graph.hir.find(ops.attention) + graph.hir.find(ops.layer_norm)) <= set(old)
    tensors = weights | {"samples": torch.from_numpy(voice(5000)), 1: torch.tensor([[5000]])}
    before, after = (evaluate(nodes, lambda leaf: tensors[leaf.args[0]]) for nodes in (old, map(moved.get, old)))
    assert max(map(error, after, before)) < 1e-4


def test_an_unknown_phase_is_refused(whisper):
    with pytest.raises(mmproj.GraphError, match="no phase 'melt'; this target has merge, fold, precision"):
        mmproj.transform(whisper[0], "cpu", stop_after="melt")


def test_pinned_sizes_give_the_same_result(tiny):
    checkpoint, pixels = mmproj.open_checkpoint(tiny("qwen2_5_vl")), torch.from_numpy(photo(140, 252))
    free = mmproj.bind(mmproj.build_vision_projection_graph(checkpoint.config), checkpoint, "cpu")
    pinned = mmproj.bind(mmproj.build_vision_projection_graph(checkpoint.config, [(140, 252)]), checkpoint, "cpu")
    assert torch.equal(pinned(pixels), free(pixels, [(140, 252)]))
    with pytest.raises(mmproj.GraphError, match="pinned"):
        pinned(pixels, [(140, 252)])


def test_a_cpu_without_any_kernels_is_right(whisper, monkeypatch):
    clip = torch.from_numpy(voice(9000))
    tuned = mmproj.bind(*whisper, "cpu")(clip, [9000])
    monkeypatch.setattr(instructions, "chosen", lambda: None)
    monkeypatch.setattr(onednn, "available", lambda: False)
    plain = mmproj.bind(*whisper, "cpu")
    assert list(plain.target.phases()) == ["merge", "fold", "precision"]
    assert error(plain(clip, [9000]), tuned) < 1e-4


@pytest.mark.parametrize(
    ("stored", "native", "chosen"),
    [("bfloat16", True, "bfloat16"), ("bfloat16", False, "float32"), ("float16", True, "float32")],
)
def test_auto_is_the_stored_dtype_where_it_is_native(whisper, monkeypatch, stored, native, chosen):
    monkeypatch.setattr(onednn, "has_bfloat16", lambda: native)
    monkeypatch.setattr(onednn, "available", lambda: False)
    weights = {name: tensor.to(getattr(torch, stored)) for name, tensor in whisper[1].items()}
    assert mmproj.bind(whisper[0], weights, "cpu").target.dtype == getattr(torch, chosen)


def test_any_other_device_runs_the_plain_lowering(whisper):
    run = mmproj.bind(*whisper, "meta")
    result = run(torch.zeros(1000), [680, 320])
    assert (list(run.target.phases()), result.device.type, result.shape) == (["precision"], "meta", (3000, 32))


def test_a_large_call_runs_in_bounded_batches(whisper, monkeypatch):
    run, clips, batches = mmproj.bind(*whisper, "cpu"), [torch.from_numpy(voice(3000 + n, n)) for n in range(9)], []
    monkeypatch.setattr(run, "_run", lambda *args, real=run._run: batches.append(1) or real(*args))
    together = run(torch.cat(clips), [len(clip) for clip in clips])
    assert 1 < len(batches) < 9
    assert error(together, torch.cat([run(clip, [len(clip)]) for clip in clips])) < 1e-4


@pytest.mark.parametrize(("name", "modality"), TOWERS)
def test_blocks_of_rows_give_the_same_result(tiny, front, monkeypatch, name, modality):
    inputs, counts = sources(modality), []
    wanted = front(name).encode(modality, inputs)
    monkeypatch.setattr(blocks, "_BYTES", 0)
    monkeypatch.setattr(blocks, "_ROWS", 3)
    monkeypatch.setattr(blocks, "even_blocks", lambda *args: counts.append(args) or onednn.even_blocks(*args))
    results = mmproj.load(tiny(name), device="cpu", dtype="float32").encode(modality, inputs)
    assert max(error(a.tensor, b.tensor) for a, b in zip(results, wanted, strict=True)) < 1e-5
    assert counts


def test_values_held_a_block_at_a_time_do_not_limit_a_batch(tiny):
    checkpoint = mmproj.open_checkpoint(tiny("llava-odd"))
    graph, size = (
        builders.build_graph(checkpoint.config, "image"),
        mmproj.graph_inputs(checkpoint.config, "image")[1][0],
    )
    blocked, whole = (mmproj.bind(graph, checkpoint, "cpu", compile=flag).measure(size) for flag in (False, True))
    assert blocked.footprint < whole.footprint


def test_quick_gelu_becomes_an_activation_that_kernels_fuse(tiny):
    graph = mmproj.build_vision_projection_graph(mmproj.load_config(tiny("qwen2_vl")))
    folded = mmproj.transform(graph, "cpu", stop_after="fold").hir
    quick, silu = ops.ACTIVATIONS["quick_gelu"], ops.ACTIVATIONS["silu"]
    assert len(folded.find(silu)) == len(graph.hir.find(quick)) > 0 and not folded.find(quick)


def test_a_plan_keeps_its_own_weights(whisper):
    run, clip = mmproj.bind(*whisper, "cpu"), torch.from_numpy(voice(900))
    before = run(clip, [900])
    for tensor in whisper[1].values():
        tensor.zero_()
    assert torch.equal(run(clip, [900]), before)


def test_selected_outputs_need_only_their_own_weights(tiny):
    graph = mmproj.build_vision_projection_graph(mmproj.load_config(tiny("qwen3_vl")))
    tower = {name: w for name, w in load_file(tiny("qwen3_vl") / "model.safetensors").items() if "merger" not in name}
    assert mmproj.bind(graph, tower, "cpu", outputs=["features"])(photo(32, 64), [(32, 64)]).shape == (8, 32)


def test_stills_and_video_share_their_weights(front):
    image, video = (
        set(map(id, front("qwen3_vl").pipeline(kind).plan._parameters.values())) for kind in ("image", "video")
    )
    assert len(image - video) <= 3 < len(image & video)  # the patch kernel, and the pixels' scale and shift


@pytest.mark.parametrize(
    ("media", "sizes", "complaint"),
    [
        (torch.zeros(99), [100], r"take samples of torch.float32 \[100\], not torch.float32 \[99\]"),
        (torch.zeros(100, dtype=torch.int16), [100], "not torch.int16"),
        (torch.zeros(100), None, "sizes must be"),
        (torch.zeros(100), [100.5], "whole numbers"),
        (torch.zeros(100), [200, -100], "whole numbers"),
        (torch.zeros(100), torch.empty(1, 1, dtype=torch.int64, device="meta"), "stay on the host"),
        (torch.zeros(480_001), [480_001], "cut longer clips into windows"),
    ],
)
def test_a_call_that_does_not_match_is_refused(whisper, media, sizes, complaint):
    with pytest.raises(mmproj.MmprojError, match=complaint):
        mmproj.bind(*whisper, "cpu")(media, sizes)


@pytest.mark.parametrize(("size", "complaint"), [((50, 48), "multiple of 48"), ((48, 48 * 1121), "position table")])
def test_pictures_that_do_not_fit_are_refused(front, size, complaint):
    with pytest.raises(mmproj.MediaError, match=complaint):
        front("gemma4_unified").pipeline("image").plan(torch.zeros(*size, 3, dtype=torch.uint8), [size])


def test_threads_share_a_front_end(front):
    ours, pictures = front("qwen2_5_vl"), [photo(60 + 30 * number, 200) for number in range(6)] * 4
    alone = [ours.encode_image(picture).tensor for picture in pictures]
    with ThreadPoolExecutor(4) as pool:
        assert max(error(e.tensor, t) for e, t in zip(pool.map(ours.encode_image, pictures), alone, strict=True)) < 1e-4


def test_the_callers_torch_settings_neither_matter_nor_change(tiny, front):
    clip, threads = (voice(9000), 16_000), torch.get_num_threads()
    wanted = front("gemma4").encode_audio(clip).tensor
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast("cpu"):
            result = mmproj.load(tiny("gemma4"), device="cpu").encode_audio(clip).tensor
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(result, wanted)
    assert torch.get_num_threads() == threads and torch.is_grad_enabled()


def test_an_embedding_can_be_trained_on(front):
    layer = torch.nn.Linear(48, 1)
    layer(front("llava-odd").encode_image(photo(40, 40)).tensor).sum().backward()
    assert layer.weight.grad.any()


@pytest.mark.parametrize(("name", "modality"), FEW)
def test_every_graph_compiles_whole(tiny, front, monkeypatch, name, modality):
    """Dynamo traces it with no break, and other sizes reuse a graph. Inductor itself is too slow to run on all."""
    graphs, compile = [], torch.compile
    monkeypatch.setattr(
        torch,
        "compile",
        lambda run, **how: compile(run, **how, fullgraph=True, backend=lambda g, _: graphs.append(g) or g),
    )
    torch.compiler.reset()
    checkpoint = mmproj.open_checkpoint(tiny(name))
    graph = builders.build_graph(checkpoint.config, modality)
    compiled, plain = (mmproj.bind(graph, checkpoint, "cpu", compile=flag) for flag in (True, False))
    for scale in (1, 2, 3, 4):
        inputs = graph_inputs(front(name), modality, scale)
        assert error(compiled(*inputs), plain(*inputs)) < 1e-4
    assert 1 <= len(graphs) <= 3


def test_inductor_gives_the_same_result(tiny, front):
    torch.compiler.reset()
    compiled = mmproj.load(tiny("qwen2_vl"), device="cpu", compile=True)
    for picture in (photo(90, 120), photo(150, 60)):
        assert error(compiled.encode_image(picture).tensor, front("qwen2_vl").encode_image(picture).tensor) < 1e-4


def test_inductor_compiles_the_gathers(tiny, front):
    torch.compiler.reset()
    clips, compiled = sources("audio"), mmproj.load(tiny("whisper"), device="cpu", dtype="float32", compile=True)
    for result, wanted in zip(compiled.encode_audio(clips), front("whisper").encode_audio(clips), strict=True):
        assert error(result.tensor, wanted.tensor) < 1e-4


@pytest.mark.parametrize("name", ["qwen2_audio", "qwen3_asr", "gemma4", "qwen2_5_vl"])
@pytest.mark.parametrize(("dtype", "bound"), [("float32", 1e-5), ("bfloat16", 2e-2)])
def test_padded_shapes_give_the_same_result(tiny, monkeypatch, name, dtype, bound):
    monkeypatch.setattr(instructions, "chosen", lambda: None)  # only oneDNN needs them
    ours = mmproj.load(tiny(name), device="cpu", dtype=dtype)
    items = [photo(300, 420), photo(50, 70)] if "vl" in name else [(voice(count), 16_000) for count in (333_333, 9000)]
    results = []
    for most in (10**9, 0):
        monkeypatch.setattr(shapes, "_exact", defaultdict(set))
        monkeypatch.setattr(shapes, "MOST_EXACT", most)
        results.append(torch.cat([each.tensor for each in ours.encode("image" if "vl" in name else "audio", items)]))
    assert error(*results) < bound
