"""Every family and modality against transformers."""

from functools import cache

import numpy as np
import pytest
import torch
from PIL import Image
from transformers.video_utils import VideoMetadata

import mmproj
from mmproj import builders
from mmproj.tools.reference import Reference
from tests.samples import error, numbered_frames, photo, voice
from tests.stock import sampling_of
from tests.tiny import CASES, FAMILIES, FEW, TINY, TOWERS

every_tower = pytest.mark.parametrize(("name", "modality"), TOWERS)


def moving(count, height, width):
    still = photo(height, width, "coffee")
    return np.stack([np.roll(still, 7 * number, axis=1) for number in range(count)])


ITEMS = {
    "image": [photo(427, 640), photo(301, 97, "chelsea"), photo(33, 33, "coffee"), photo(9, 200)],
    "video": [(moving(5, 60, 100), 2.0), (moving(26, 131, 75), 3.0)],
    # One sample past a window; within the last hop of one; far shorter than one; and two windows and a part.
    "audio": [(voice(count, seed), 16_000) for seed, count in enumerate([33_333, 480_001, 479_990, 700, 1_000_123])],
}


@pytest.fixture(scope="module")
def reference(tiny):
    return cache(lambda name, dtype=torch.float32: Reference(tiny(name), dtype))


def expected(reference, modality, item, **settings):
    if modality == "video":
        frames, rate = item
        metadata = VideoMetadata(len(frames), rate, duration=len(frames) / rate)
        sampling = sampling_of(reference.model.config.model_type, reference.stock("video").processor)
        return reference.encode("video", frames, video_metadata=[metadata], **settings or sampling)
    return reference.encode(modality, item[0] if modality == "audio" else item, **settings)


def levels(embedding):
    return [embedding.tensor, *embedding.deepstack]


@pytest.mark.parametrize(("name", "modality"), CASES)
def test_float32_equals_transformers_alone_and_in_a_batch(front, reference, name, modality):
    ours, items = front(name), ITEMS[modality]
    if name == "glmasr":  # it needs 60 ms for a token
        items = [item if len(item[0]) > 960 else (voice(961), 16_000) for item in items]
    for item, batched in zip(items, ours.encode(modality, items), strict=True):
        alone, wanted = ours.encode(modality, item), expected(reference(name), modality, item)
        assert len(alone) == mmproj.count_tokens(ours.config, **{modality: item})
        for single, packed, level in zip(levels(alone), levels(batched), wanted, strict=True):
            assert error(single, level) < 1e-4
            assert error(packed, single) < 1e-4


@every_tower
def test_bfloat16_is_as_close_as_transformers_own(front, reference, name, modality):
    item = ITEMS[modality][0]
    exact, theirs = (expected(reference(name, dtype), modality, item) for dtype in (torch.float32, torch.bfloat16))
    for ours, their, level in zip(levels(front(name, "bfloat16").encode(modality, item)), theirs, exact, strict=True):
        assert ours.dtype == torch.bfloat16
        assert error(ours, level) <= 1.25 * error(their, level)


@every_tower
def test_float16_is_close(front, name, modality):
    item = ITEMS[modality][0]
    half = front(name, "float16").encode(modality, item).tensor
    assert half.dtype == torch.float16
    assert error(half, front(name).encode(modality, item).tensor) < 1e-2


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gemma4_unified", {"max_soft_tokens": 1120}),
        (
            "gemma3-odd",
            {
                "do_pan_and_scan": True,
                "pan_and_scan_min_crop_size": 40,
                "pan_and_scan_max_num_crops": 3,
                "pan_and_scan_min_ratio_to_activate": 1.2,
            },
        ),
        ("idefics3", {"do_image_splitting": False}),
        ("smolvlm", {"size": {"longest_edge": 500}}),
        ("llava_onevision-odd", {"do_image_splitting": False}),
        ("lfm2_vl", {"max_image_tokens": 70, "min_image_tokens": 3, "use_thumbnail": False}),
        ("lfm2_vl-odd", {"do_image_splitting": False}),
        ("lfm2_vl-odd", {"min_tiles": 1, "max_tiles": 3}),
        ("qwen2_5_vl", {"min_pixels": 20_000, "max_pixels": 50_000}),
        ("mistral3", {"size": {"longest_edge": 130}}),
        ("internvl-odd", {"crop_to_patches": False}),
        ("internvl-odd", {"min_patches": 2, "max_patches": 3}),
        ("glm4v", {"size": {"shortest_edge": 30_000, "longest_edge": 50_000}}),
        ("glm5_next", {"min_image_tokens": 20, "max_image_tokens": 20}),
        ("minicpmv4_6", {"downsample_mode": "4x"}),
        ("minicpmv4_6", {"slice_mode": False}),
        ("minicpmv4_6", {"max_slice_nums": 4, "scale_resolution": 100}),
        ("cohere2_vision", {"max_patches": 3}),
        ("llama4", {"max_patches": 6, "resize_to_max_canvas": True}),
        ("kimi_k25", {"max_patches": 50}),
        ("muse_glimmer", {"max_image_tokens": 7}),
        ("paddleocr_vl", {"min_pixels": 20_000, "max_pixels": 50_000}),
    ],
)
def test_image_options_do_what_transformers_do(tiny, front, name, options):
    ours, theirs = mmproj.load(tiny(name), device="cpu", **options), Reference(tiny(name), **options)
    assert len(ours.encode_image(ITEMS["image"][0])) != len(front(name).encode_image(ITEMS["image"][0]))
    for item in ITEMS["image"]:
        assert error(ours.encode_image(item).tensor, theirs.encode("image", item)[0]) < 1e-4


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("gemma4_unified", "num_frames", 7),
        ("gemma4_unified", "max_soft_tokens", 140),
        ("smolvlm", "num_frames", 6),
        ("smolvlm", "fps", 0.25),
        ("llava_onevision-odd", "num_frames", 7),
        ("qwen2_vl", "fps", 1.0),
        ("qwen2_vl", "num_frames", 6),
        ("qwen3_vl", "fps", 0.8),
        ("internvl-odd", "num_frames", 7),
        ("glm4v", "fps", 0.8),
        ("glm5_next", "fps", 0.8),
        ("minicpmv4_6", "max_num_frames", 5),
        ("kimi_k25", "fps", 0.8),
        ("muse_glimmer", "num_frames", 6),
        ("qwen2_5_omni", "fps", 1.0),
    ],
)
def test_video_options_do_what_transformers_do(tiny, front, reference, name, option, value):
    video = ITEMS["video"][1]
    ours = mmproj.load(tiny(name), device="cpu", **{f"video_{option}": value}).encode_video(video)
    assert len(ours) != len(front(name).encode_video(video))
    assert (
        error(ours.tensor, expected(reference(name), "video", video, do_sample_frames=True, **{option: value})[0])
        < 1e-4
    )


@pytest.mark.parametrize("name", [name for name, modality in CASES if modality == "video"])
def test_a_video_of_one_frame_works(front, name):
    embedding = front(name).encode_video((numbered_frames(1), 25))
    assert (embedding.times, embedding.duration, len(embedding.pieces)) == ((0.0,), 0.04, 1)


@pytest.mark.parametrize(
    "name",
    ["llava_next-odd", "llava_onevision-odd", "lfm2_vl-odd", "internvl-odd", "cohere2_vision", "llama4", "minicpmv4_6"],
)
@pytest.mark.parametrize("size", [(1, 1), (2, 900), (900, 2), (180, 180), (179, 181), (75, 200), (411, 93)])
def test_tiles_of_any_shape_are_joined_as_transformers_joins_them(front, reference, name, size):
    picture = Image.fromarray(photo(*size))
    assert error(front(name).encode_image(picture).tensor, reference(name).encode("image", picture)[0]) < 1e-4


def test_onevision_takes_32_frames_of_a_longer_video(front):
    assert front("llava_onevision-odd").encode_video((numbered_frames(64), 2)).times == tuple(range(32))


def test_a_still_equals_a_video_of_it(tiny):
    ours = mmproj.load(tiny("qwen2_vl"), device="cpu")
    still = photo(140, 196)
    assert error(ours.encode_image(still).tensor, ours.encode_video(([still, still], 1)).tensor) < 1e-4


@pytest.mark.parametrize("name", [name for name, modality in CASES if modality == "audio"])
@pytest.mark.parametrize("samples", [1, 160])
def test_a_tiny_clip_works_or_is_too_short(front, reference, name, samples):
    clip = voice(8000)[-samples:]
    if name in ("gemma4", "qwen2_audio", "qwen2_5_omni", "glmasr", "audioflamingo3") or "granite" in name:
        with pytest.raises(mmproj.MediaError, match="too short for this model"):
            front(name).encode_audio((clip, 16_000))
    else:
        assert error(front(name).encode_audio((clip, 16_000)).tensor, reference(name).encode("audio", clip)[0]) < 1e-4


@pytest.mark.parametrize("name", ["voxtral", "qwen3_asr", "qwen2_5_omni", "qwen3_omni_moe", "granite_speech-odd"])
def test_a_quiet_start_is_floored_by_a_loud_end(front, reference, name):
    clip = np.concatenate([voice(500_000) / 1000, voice(30_000, seed=1) * 2])
    assert error(front(name).encode_audio((clip, 16_000)).tensor, reference(name).encode("audio", clip)[0]) < 1e-4


def test_the_few_cases_hold_every_op(front):
    def ops_of(cases):
        return {node.op.name for name, kind in cases for node in builders.build(front(name).config, kind).hir.nodes}

    assert ops_of(FEW) == ops_of(CASES)


def test_an_embedding_carries_its_layout(front):
    tiled = front("smolvlm").encode_image(photo(427, 640))
    assert (tiled.grid, tiled.tiles, tiled.tensor.shape) == ((7, 9, 9), (2, 3), (7 * 81, 48))
    video = front("qwen3_vl").encode_video(ITEMS["video"][0])
    assert (video.grid, video.times, video.duration) == ((3, 2, 3), (0.0, 0.5, 1.0, 1.5, 2.0), 2.5)
    assert [level.shape for level in video.deepstack] == [video.tensor.shape] * 2


def tower_output(reference, picture):
    """The last hidden state of transformers' tower, for one picture."""
    inputs = reference.stock("image").processor([picture], return_tensors="pt")
    with torch.no_grad():
        return reference.stock("image").output(inputs), inputs


@pytest.mark.parametrize("name", ["gemma3-odd", "smolvlm", "gemma4-large", "gemma4_unified"])
def test_features_are_the_towers(tiny, reference, name):
    picture = photo(200, 200)
    features = mmproj.load(tiny(name), device="cpu", features=True).encode_image(picture)
    wanted = tower_output(reference(name), picture)[0].last_hidden_state.flatten(0, -2)
    assert error(features.tensor, wanted[: np.prod(features.grid)]) < 1e-4


@pytest.mark.parametrize("name", ["qwen2_vl", "qwen3_vl"])
def test_features_are_in_picture_order(tiny, reference, name):
    picture = photo(130, 290)
    features = mmproj.load(tiny(name), device="cpu", features=True).encode_image(picture)
    output, inputs = tower_output(reference(name), picture)
    _, rows, columns = inputs.image_grid_thw[0].tolist()
    by_block = output.last_hidden_state.reshape(rows // 2, columns // 2, 2, 2, -1)
    assert features.grid == (1, rows, columns)
    assert error(features.tensor, by_block.transpose(1, 2).flatten(0, 3)) < 1e-4


def test_features_of_a_windowed_tower_are_in_picture_order(tiny, reference):
    picture, tower = photo(200, 290), reference("qwen2_5_vl").model.visual
    features = mmproj.load(tiny("qwen2_5_vl"), device="cpu", features=True).encode_image(picture)
    _, rows, columns = features.grid
    by_block = features.tensor.reshape(rows // 2, 2, columns // 2, 2, -1).transpose(1, 2).flatten(0, 3)
    assert error(tower.merger(by_block).detach(), reference("qwen2_5_vl").encode("image", picture)[0]) < 1e-4


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "kimi_k25"])
def test_names_as_transformers_holds_them_in_memory_load_too(tmp_path, front, name):
    ours = mmproj.load(TINY[name].write(tmp_path, save_original_format=False), device="cpu")
    for modality in ours.modalities:
        item = ITEMS[modality][0]
        assert torch.equal(ours.encode(modality, item).tensor, front(name).encode(modality, item).tensor)


@pytest.mark.parametrize("name", ["qwen2_vl", "qwen2_5_vl"])
def test_qwen2_takes_two_frames_a_second_unless_told_to_take_all(tiny, front, reference, name):
    video = numbered_frames(90), 30
    every = mmproj.load(tiny(name), device="cpu", video_do_sample_frames=False).encode_video(video)
    assert front(name).encode_video(video).times == (0, 0.5, 1, 1.5, 2, 2.5) and len(every.times) == 90
    assert error(every.tensor, expected(reference(name), "video", video, do_sample_frames=False)[0]) < 1e-4


def test_whisper_gives_whole_windows_and_its_features_the_clips_length(tiny, front):
    clip = voice(33_333), 16_000
    whole = front("whisper").encode_audio(clip).tensor
    assert len(whole) == 1500
    for option in ("trim_padding", "features"):
        assert (
            error(mmproj.load(tiny("whisper"), device="cpu", **{option: True}).encode_audio(clip).tensor, whole[:105])
            < 1e-5
        )
