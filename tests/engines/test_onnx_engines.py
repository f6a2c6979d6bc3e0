"""Every family's ONNX files in each engine that docs/onnx.md names. It takes some minutes."""

import sys
from itertools import product

import numpy as np
import pytest
import torch

import mmproj
from mmproj import builders
from mmproj.hir.node import evaluate
from mmproj.hir.passes.inputs import pin_sizes
from tests.inputs import graph_inputs, sources
from tests.samples import error, photo, voice
from tests.test_onnx import assert_every_shape_is_a_number, onnxruntime, opened
from tests.tiny import CASES

# OpenVINO's converter, which is not needed, sends telemetry as it is imported.
sys.modules["openvino.tools.ovc"] = sys.modules["openvino_telemetry"] = None
openvino, tract = pytest.importorskip("openvino"), pytest.importorskip("tract")


def in_onnx_runtime(path):
    run = opened(path)
    return lambda *inputs: run(*inputs)["embeddings"]


def in_openvino(path, **settings):
    compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32", **settings})
    return lambda *inputs: compiled(list(map(np.asarray, inputs)))[0]


def in_tract(path):
    model = tract.onnx().load(path).into_model().into_runnable()
    return lambda *inputs: model.run(list(map(np.asarray, inputs)))[0].to_numpy()


@pytest.fixture
def exported(tmp_path):
    """From a front end and one of its graphs, a file, and our own plan."""

    def export(ours, graph, dtype="float32"):
        mmproj.export_onnx(graph, ours.checkpoint, tmp_path / "graph.onnx", dtype)
        return tmp_path / "graph.onnx", mmproj.bind(graph, ours.checkpoint, "cpu", dtype)

    return export


def graphs(ours, modality):
    """A modality's graph and any join, each with two calls' inputs."""
    yield builders.build_graph(ours.config, modality), [graph_inputs(ours, modality, scale) for scale in (1, 2)]
    if (join := mmproj.build_join_graph(ours.config, modality)) is not None:
        random = torch.Generator().manual_seed(0)
        calls = [[mmproj.join_sizes(ours.config, modality, x)[0] for x in sources(modality, n)] for n in (1, 2)]
        yield join, [(torch.randn(join.hir.extents(join.hir.media.shape, x), generator=random), x) for x in calls]


@pytest.mark.parametrize(("name", "modality"), CASES)
def test_pinned_sizes(front, exported, name, modality):
    for graph, ((media, sizes), _) in graphs(front(name), modality):
        path, plan = exported(front(name), mmproj.ProjectionGraph.of(pin_sizes(graph.hir, sizes).hir))
        assert_every_shape_is_a_number(path)
        for engine in (in_onnx_runtime, in_openvino, in_tract):
            assert error(engine(path)(media), plan(media)) < 1e-4, engine.__name__


@pytest.mark.parametrize(("name", "modality"), CASES)
def test_free_sizes(front, exported, name, modality):
    for graph, calls in graphs(front(name), modality):
        path, plan = exported(front(name), graph)
        stopping, going_on = in_onnx_runtime(path), in_openvino(path, INFERENCE_NUM_THREADS=1)
        for inputs in calls:
            assert error(stopping(*inputs), plan(*inputs)) < 1e-4 and error(going_on(*inputs), plan(*inputs)) < 1e-4

        # On one thread OpenVINO reports no error of any kind, and after one it would give the last call's result.
        for media, sizes in refused(graph.hir, *calls[0]):
            with pytest.raises(onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument, match="does not fit"):
                stopping(media, sizes)
            assert len(going_on(media, sizes)) == 0


def refused(hir, media, sizes):
    """Too little media, and then each small change to the first size that a guard refuses."""
    yield media[:-1], sizes
    for column, step in product(range(len(sizes[0])), [1, 500_000 if media.ndim == 1 else 3]):
        table = torch.tensor(sizes)
        table[0, column] += step
        try:
            hir.tokens(table)
        except mmproj.MediaError:
            (lengths,) = evaluate([hir.media.operand("lengths")], {hir.sizes: table}.get)
            yield media.new_zeros(int(lengths.sum()), *media.shape[1:]), table


@pytest.mark.parametrize(("name", "modality"), CASES)
def test_float16(front, exported, name, modality):
    for graph, (inputs, _) in graphs(front(name), modality):
        path, plan = exported(front(name), graph, "float16")
        exact = mmproj.bind(graph, front(name).checkpoint, "cpu", "float32")(*inputs)
        assert error(in_onnx_runtime(path)(*inputs), exact) <= 1.25 * error(plan(*inputs), exact) + 1e-6


@pytest.mark.parametrize(("name", "modality"), CASES)
def test_tract_takes_no_free_sizes(front, exported, name, modality):
    path, _ = exported(front(name), builders.build_graph(front(name).config, modality))
    with pytest.raises(tract.TractError):
        in_tract(path)(*graph_inputs(front(name), modality))


def test_in_openvino_a_nearly_flat_picture_is_normed_well(front, exported):
    ours, picture = front("gemma4_unified"), 255 - (photo(96, 96) & 1)
    inputs, graph = mmproj.graph_inputs(ours.config, "image", picture), builders.build_graph(ours.config, "image")
    wanted = mmproj.bind(graph, ours.checkpoint, "cpu", "float32", stop_after="precision")(*inputs)
    assert error(in_openvino(exported(ours, graph)[0])(*inputs), wanted) < 1e-4


@pytest.mark.parametrize("whole", [False, True])
def test_in_openvino_counts_stay_exact_beyond_float32s_reach(front, exported, whole):
    ours, clip = front("gemma4_unified"), np.resize(voice(99_991), 26_300 * 640 + 1)
    samples, sizes = mmproj.graph_inputs(ours.config, "audio", (clip, 16_000))
    inputs = samples, [(len(samples),)] if whole else sizes
    path, plan = exported(ours, builders.build_graph(ours.config, "audio"))
    assert len(samples) > 2**24 and error(in_openvino(path)(*inputs), plan(*inputs)) < 1e-4


@pytest.mark.hub
@pytest.mark.parametrize(
    ("model", "modality", "options", "item"),
    [
        ("openai/whisper-tiny", "audio", {}, (voice(90_000), 16_000)),
        ("HuggingFaceTB/SmolVLM-256M-Instruct", "image", {"do_image_splitting": False}, photo(400, 600, "coffee")),
    ],
)
def test_real_weights(exported, model, modality, options, item):
    ours = mmproj.load(model, device="cpu", dtype="float32", **options)
    media, sizes = mmproj.graph_inputs(ours.config, modality, item)
    path, plan = exported(ours, builders.build_graph(ours.config, modality))
    wanted = plan(media, sizes)
    assert all(error(engine(path)(media, sizes), wanted) < 1e-4 for engine in (in_onnx_runtime, in_openvino))
    path, _ = exported(ours, builders.build_graph(ours.config, modality, sizes))
    assert all(error(engine(path)(media), wanted) < 1e-4 for engine in (in_onnx_runtime, in_openvino, in_tract))
