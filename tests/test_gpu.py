"""The CUDA target on a real GPU, against float32 on the CPU. They need neither a network nor PyAV."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import mmproj
from mmproj import builders, projectors, runtime
from mmproj.hir import ops
from mmproj.media.image.resize import render
from mmproj.spec.geometry import View
from tests.inputs import graph_inputs, sources
from tests.samples import error, photo, voice
from tests.tiny import CASES, TINY

pytestmark = pytest.mark.gpu
BOUNDS = {"float32": 1e-4, "bfloat16": 4e-2, "float16": 1e-2}


def worst(results, wanted):
    pairs = (pair for a, b in zip(results, wanted, strict=True) for pair in zip(a.levels, b.levels, strict=True))
    return max(error(*pair) for pair in pairs)


@pytest.mark.parametrize("dtype", BOUNDS)
@pytest.mark.parametrize("name", TINY)
def test_the_gpu_agrees_with_the_cpu(tiny, front, name, dtype):
    default, replayed = (mmproj.load(tiny(name), dtype=dtype, compile=flag) for flag in (False, True))
    for modality in default.modalities:
        items = sources(modality, 2) + sources(modality)
        wanted = front(name).encode(modality, items)
        for ours in (default, replayed):
            together, alone = ours.encode(modality, items), [ours.encode(modality, item) for item in items]
            assert together[0].tensor.is_cuda
            assert worst(together, wanted) < BOUNDS[dtype] and worst(alone, wanted) < BOUNDS[dtype]
        if torch.cuda.get_device_capability() >= (8, 0):
            assert not default.pipeline(modality).plan.hir.find(ops.attention)
    assert runtime.flaws(default.device) == {}


@pytest.mark.parametrize(("name", "modality"), CASES)
def test_a_run_never_waits_for_the_device(tiny, front, name, modality):
    checkpoint = mmproj.open_checkpoint(tiny(name))
    run = mmproj.bind(builders.build_graph(checkpoint.config, modality), checkpoint, "cuda", "bfloat16")
    first, second = (graph_inputs(front(name), modality, scale) for scale in (1, 2))
    run(*first)
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = run(*second)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert result.isfinite().all()


@pytest.mark.parametrize("filter", ["bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize("size", [(1400, 2048), (700, 811), (300, 500), (280, 420)])
def test_resizing_on_the_gpu_gives_the_cpus_pixels_under_any_autocast(filter, size):
    pixels, views = photo(300, 451, "chelsea"), [View(300, 451).resize(*size, filter)]
    with torch.autocast("cuda"):
        (result,) = render(pixels, views, runtime.target_for("cuda", "float32", compile=True).resizer)()
    assert result.is_cuda and torch.equal(result.cpu(), render(pixels, views)()[0])


@pytest.mark.parametrize("compile", [False, True])
def test_threads_with_streams_of_their_own_share_front_ends(tiny, front, compile):
    names, pictures = ["qwen2_5_vl", "gemma4"], [photo(40 + 30 * number, 60) for number in range(6)]
    fronts = {name: mmproj.load(tiny(name), dtype="float32", compile=compile) for name in names}

    def work(name):
        with torch.cuda.stream(torch.cuda.Stream()):
            results = [*fronts[name].encode_image(pictures), *map(fronts[name].encode_image, pictures)]
            return [each.map(torch.Tensor.cpu) for each in results]

    with ThreadPoolExecutor(4) as pool:
        for name, results in zip(names * 4, pool.map(work, names * 4), strict=True):
            assert worst(results, front(name).encode_image(pictures) * 2) < 1e-4


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("name", ["gemma4", "gemma4_unified"])
def test_a_stream_on_the_gpu(tiny, front, name, compile):
    clip, stream = voice(9000), mmproj.load(tiny(name), dtype="float32", compile=compile).stream_audio(16_000)
    tokens = torch.cat([*(stream.push(clip[at : at + 700]) for at in range(0, 9000, 700)), stream.finish()])
    assert error(tokens, front(name).encode_audio((clip, 16_000)).tensor) < 1e-4


def test_a_job_on_the_gpu_fills_a_store(tiny, front, tmp_path):
    pictures = {str(number): photo(40 + 9 * number, 200) for number in range(20)}
    assert mmproj.embed(tiny("qwen3_vl"), pictures, tmp_path, dtype="float32").encoded == 20
    store = mmproj.open_store(tmp_path)
    assert worst([store[key] for key in pictures], front("qwen3_vl").encode_image(list(pictures.values()))) < 1e-4


def test_a_projector_trains_on_the_gpu_and_its_bundle_runs_there(tiny, tmp_path):
    projector, clips = projectors.Projector(tiny("whisper"), "audio", projectors.soft_pool(16, 3)), sources("audio")
    rows = projector(clips)
    torch.cat(rows).square().sum().backward()
    assert all(parameter.grad.is_cuda and parameter.grad.any() for parameter in projector.parameters())
    projector.save(tmp_path)
    for result, wanted in zip(mmproj.load(tmp_path, compile=True).encode_audio(clips), rows, strict=True):
        assert error(result.tensor, wanted.detach()) < 1e-4
