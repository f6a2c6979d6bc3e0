"""Encode once, ask many times."""

import os

import numpy as np
import pytest
import torch

import mmproj
from tests.samples import photo, saved, voice


@pytest.fixture
def cached(tiny):
    cache = mmproj.Cache(1 << 20)
    return cache, lambda name="llava-odd", **options: mmproj.load(tiny(name), device="cpu", cache=cache, **options)


def test_the_same_content_hits_wherever_it_comes_from(cached, tmp_path):
    cache, ours, data = cached[0], cached[1](), saved(photo(30, 40), "PNG")
    (tmp_path / "a.png").write_bytes(data)
    first = ours.encode_image(data).tensor
    wanted = first.clone()
    first.zero_()
    again, other, third = ours.encode_image([tmp_path / "a.png", photo(9, 9), data])
    again.tensor.zero_()
    assert torch.equal(third.tensor, wanted) and torch.equal(ours.encode_image(data).tensor, wanted)
    assert not torch.equal(other.tensor, wanted) and (cache.hits, cache.misses) == (3, 2)


def test_an_overwritten_file_misses(cached, tmp_path):
    ours, path = cached[1](), tmp_path / "a.bmp"
    for name in ("coffee", "chelsea"):
        path.write_bytes(saved(photo(30, 40, name), "BMP"))
        os.utime(path, (0, 0))
        ours.encode_image(path)
    assert cached[0].hits == 0


def test_the_same_bytes_in_another_form_miss(cached):
    pixels, clip, ours = photo(3, 12), voice(4000), cached[1]("gemma4_unified")
    ours.encode_image([pixels, pixels.reshape(12, 3, 3), pixels.reshape(9, 12), torch.from_numpy(pixels)])
    ours.encode_audio([(clip, 16_000), (clip, 8000), (clip.view(np.int32), 16_000)])
    assert cached[0].hits == 0


def test_other_weights_or_settings_miss(cached):
    cache, load = cached
    for ours in (load(), load("llava"), load(dtype="bfloat16"), load("qwen2_vl"), load("qwen2_vl", max_pixels=5000)):
        ours.encode_image(photo(90, 90))
    assert cache.hits == 0
    load().encode_image(photo(90, 90))
    assert cache.hits == 1


def test_it_is_bounded_and_forgets_the_oldest(tiny):
    cache = mmproj.Cache(2 * 25 * 48 * 4)
    ours = mmproj.load(tiny("llava-odd"), device="cpu", cache=cache)
    for side in (5, 6, 5, 7, 5, 6):
        ours.encode_image(photo(side, side))
        assert cache.nbytes <= cache.max_bytes
    assert (cache.hits, cache.misses) == (2, 4)
