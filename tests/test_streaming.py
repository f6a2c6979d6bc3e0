"""Live audio."""

import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mmproj
from tests.samples import error, voice

streamable = pytest.mark.parametrize("name", ["gemma4_unified", "gemma4_unified-odd", "gemma4"])


@streamable
@settings(max_examples=25)
@given(
    st.lists(st.one_of(st.integers(0, 3), st.integers(0, 700), st.integers(0, 9000)), min_size=1, max_size=25),
    st.sampled_from([16_000, 16_000, 8000, 44_100, 48_000]),
)
def test_streamed_equals_whole(front, name, lengths, rate):
    clip, stream = voice(sum(lengths) + 2000) + 0.01, front(name).stream_audio(rate)
    clip += np.random.default_rng(0).normal(0, 0.01, len(clip)).astype(np.float32)
    tokens = [stream.push(chunk) for chunk in np.split(clip, np.cumsum(lengths))]
    assert error(torch.cat([*tokens, stream.finish()]), front(name).encode_audio((clip, rate)).tensor) < 1e-4
    assert stream.state.length == len(mmproj.load_audio((clip, rate)))


@pytest.mark.parametrize("samples", [161, 640, 641, 642, 801, 1281, 600_000])
def test_any_end_and_a_very_long_chunk(front, samples):
    clip, stream = voice(samples), front("gemma4").stream_audio(16_000)
    assert (
        error(torch.cat([stream.push(clip), stream.finish()]), front("gemma4").encode_audio((clip, 16_000)).tensor)
        < 1e-4
    )


def test_bfloat16_streams_within_its_own_error(front):
    clip, stream = voice(30_000), front("gemma4", "bfloat16").stream_audio(16_000)
    streamed = torch.cat([*map(stream.push, np.array_split(clip, 11)), stream.finish()])
    exact, whole = (front("gemma4", dtype).encode_audio((clip, 16_000)).tensor for dtype in ("float32", "bfloat16"))
    assert streamed.dtype == torch.bfloat16 and error(streamed, exact) < 1.25 * error(whole, exact)


@pytest.mark.parametrize(("name", "needed"), [("gemma4_unified", 640), ("gemma4", 641)])
def test_a_token_comes_as_soon_as_its_samples_exist(front, name, needed):
    stream = front(name).stream_audio(16_000)
    assert [at + 1 for at in range(2000) if len(stream.push([0.1]))] == [needed, needed + 640, needed + 1280]
    assert stream.delay == needed / 16_000
    assert front(name).stream_audio(48_000).delay == pytest.approx(needed / 16_000 + 0.02)


@streamable
def test_the_state_does_not_grow(front, name):
    stream, chunk, sizes = front(name).stream_audio(44_100), voice(7056), []
    for _ in range(100):
        stream.push(chunk)
        state = stream.state
        sizes.append(
            state.pending.nbytes
            + state.resampling.held.nbytes
            + sum(t.untyped_storage().nbytes() for t in state.carried.values())
        )
    assert max(sizes[50:]) <= max(sizes[:50])


def test_streams_share_a_plan_and_a_state_can_be_copied(front):
    clip, first, other = voice(60_000), *(front("gemma4").stream_audio(48_000) for _ in range(2))
    first.push(clip[:25_000]), other.push(voice(40_000, seed=1))
    other.state = pickle.loads(pickle.dumps(first.state))
    results = [
        torch.cat([each.push(clip[25_000:]), each.finish()]) for each in (first.copy(), copy.copy(first), other, first)
    ]
    assert first._plan is other._plan and all(torch.equal(result, results[0]) for result in results)


def test_a_bad_chunk_changes_nothing(front):
    stream = front("gemma4").stream_audio(16_000)
    stream.push(voice(1000))
    before = stream.state
    with pytest.raises(mmproj.MediaError, match="not finite"):
        stream.push([np.nan] * 999)
    assert stream.state is before
    stream.finish()
    with pytest.raises(mmproj.MediaError, match="has finished"):
        stream.push([0.0])


@pytest.mark.parametrize("name", ["whisper", "qwen2_audio", "voxtral", "qwen3_asr"])
def test_a_graph_that_cannot_stream_names_the_node(front, name):
    with pytest.raises(mmproj.GraphError, match=r"cannot stream: node %\d+ \(mirror\) needs its whole clip"):
        front(name).stream_audio(16_000)
