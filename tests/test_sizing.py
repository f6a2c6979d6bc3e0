"""The shared rules for a picture's size, against transformers' processors."""

from functools import cache

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from transformers import Lfm2VlImageProcessor
from transformers.video_utils import VideoMetadata

import mmproj
from mmproj.builders import encoder_for
from mmproj.builders.sizing import closest_tiling, tilings, within_area
from mmproj.spec.geometry import View

SIDES = st.integers(1, 5000) | st.integers(1, 16).map(lambda count: count * 128)  # these make ties


@given(SIDES, SIDES, st.integers(1, 4), st.integers(0, 12))
def test_the_closest_tiling(height, width, least, more):
    columns, rows, *_ = Lfm2VlImageProcessor()._get_grid_layout(height, width, least, least + more, 512)
    assert closest_tiling(View(height, width), 512, set(tilings(least, least + more))) == (rows, columns)


@given(SIDES, SIDES)
def test_sides_within_an_area(height, width):
    wanted = Lfm2VlImageProcessor().smart_resize(height, width, 2, 64, 256, 16)[::-1]
    assert within_area((height, width), 32, 64 * 32**2, 256 * 32**2, fewest=1) == wanted


@cache
def geometries(folder, modality):
    """Ours, and transformers' processor."""
    config, kind = mmproj.load_config(folder), f"Auto{modality.title()}Processor"
    return encoder_for(config, modality).geometry(config), getattr(transformers, kind).from_pretrained(folder)


@pytest.mark.parametrize("name", ["glm4v", "glm4v_moe", "glm_ocr", "glm5_next", "minicpmv4_6", "muse_glimmer"])
@given(st.integers(1, 40) | st.integers(1, 9000), st.sampled_from([0.5, 1, 2.5, 24, 25, 30_000 / 1001, 30, 60]))
def test_the_frames_of_any_video(tiny, name, frames, rate):
    ours, theirs = geometries(tiny(name), "video")
    how = {"temporal_patch_size": 2} if name == "muse_glimmer" else {}
    wanted = list(map(int, theirs.sample_frames(VideoMetadata(frames, rate, duration=frames / rate), **how)))
    assert list(ours.pick(frames, frames / rate)) == (sorted(set(wanted)) or [0])


@pytest.mark.parametrize("name", ["glm4v", "glm5_next", "paddleocr_vl", "kimi_k25", "muse_glimmer"])
@given(*[st.integers(4, 60) | st.integers(4, 700)] * 2)
def test_the_size_of_any_picture(tiny, name, height, width):
    ours, theirs = geometries(tiny(name), "image")
    _, rows, columns = theirs(Image.new("RGB", (width, height))).image_grid_thw[0]
    assert ours.cut(View(height, width)).views["whole"][0].size == (14 * rows, 14 * columns)
