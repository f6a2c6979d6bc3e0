"""Token counts from a config, against real encoding and against transformers' processors."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import mmproj
from mmproj.tools.reference import Reference
from tests.manifests import MANIFESTS, write_configs
from tests.samples import error, photo, saved, voice

SIDES = st.one_of(st.integers(1, 60), st.integers(1, 1500))
NOISE = np.random.default_rng(0).integers(0, 256, (1500, 1500, 3), np.uint8)


@pytest.fixture(scope="module")
def reference(tiny):
    return cache(lambda name: Reference(tiny(name)))


@pytest.mark.parametrize(
    "name", ["gemma4_unified", "gemma3-odd", "idefics3", "llava-odd", "qwen2_5_vl-odd", "qwen3_vl"]
)
@settings(max_examples=25)
@given(SIDES, SIDES)
def test_any_picture_size(front, reference, name, height, width):
    ours, picture = front(name), NOISE[:height, :width]
    if "qwen" in name and max(height, width) > 200 * min(height, width):
        with pytest.raises(mmproj.MediaError, match="200 to 1"):
            mmproj.count_tokens(ours.config, size=(height, width))
        return
    embedding = ours.encode_image(picture)
    assert mmproj.count_tokens(ours.config, size=(height, width)) == len(embedding) == np.prod(embedding.grid)
    assert error(embedding.tensor, reference(name).encode("image", Image.fromarray(picture))[0]) < 1e-4


@pytest.mark.parametrize("name", ["gemma4_unified", "gemma4", "whisper", "qwen2_audio", "voxtral", "qwen3_asr"])
@settings(max_examples=15)
@given(st.sampled_from([1000, 16_000, 128_000, 204_800, 480_000]), st.integers(-330, 700))
def test_any_clip_length_near_the_edges_of_windows(front, reference, name, edge, offset):
    ours, clip = front(name), voice(edge + offset)
    embedding = ours.encode_audio((clip, 16_000))
    assert mmproj.count_tokens(ours.config, seconds=len(clip) / 16_000) == len(embedding)
    assert error(embedding.tensor, reference(name).encode("audio", clip)[0]) < 1e-4


@pytest.mark.parametrize(
    ("model", "item", "tokens"),
    [
        ("gemma-4-12B-it", {"size": (480, 640)}, 266),
        ("gemma-4-12B-it", {"seconds": 3600}, 90_000),
        ("SmolVLM-256M-Instruct", {"size": (100, 100)}, 17 * 64),
        ("llava-1.5-7b-hf", {"size": (3, 900)}, 576),
        ("Voxtral-Mini-3B-2507", {"seconds": 31}, 750),
    ],
)
def test_published_models_need_no_weights(tmp_path, model, item, tokens):
    assert mmproj.count_tokens(mmproj.load_config(write_configs(MANIFESTS[model], tmp_path)), **item) == tokens


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_the_header_is_enough(front, format):
    data, ours = saved(photo(200, 310), format), front("qwen2_vl")
    assert mmproj.count_tokens(ours.config, image=data[:1000]) == len(ours.encode_image(data))
