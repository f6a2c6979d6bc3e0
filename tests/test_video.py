"""Videos as people save them."""

import io

import av
import numpy as np
import pytest
from PIL import Image

import mmproj
from mmproj import MediaError, load_video
from tests.samples import chord, encoded_audio, encoded_video, number_of, numbered_frames, saved

FRAMES = numbered_frames(60)
KINDS = [("mp4", "libx264"), ("mov", "libx265"), ("webm", "libvpx-vp9"), ("webm", "libvpx"), ("matroska", "libx264")]


def numbers(video):
    return [number_of(frame) for frame in video.frames]


@pytest.mark.parametrize(("format", "codec"), [*KINDS, ("avi", "mjpeg"), ("avi", "libx264"), ("mpegts", "libx264")])
@pytest.mark.parametrize("count", [1, 3, 7, 60])
def test_frames_are_spread_evenly_with_their_times(format, codec, count):
    setup = (lambda stream: setattr(stream.codec_context, "pix_fmt", "yuvj420p")) if codec == "mjpeg" else None
    video, wanted = (
        load_video(encoded_video(FRAMES, 30, format, codec, setup=setup), count),
        [n * 60 // count for n in range(count)],
    )
    assert (numbers(video), video.times, video.duration) == (wanted, tuple(n / 30 for n in wanted), 2.0)
    assert np.abs(video.frames.astype(float) - FRAMES[wanted]).mean() < 6


@pytest.mark.parametrize("count", [1, 5])
def test_fewer_frames_than_are_sampled(count):
    video = load_video(encoded_video(FRAMES[:count]), 32)
    assert (numbers(video), video.duration) == (list(range(count)), count / 10)


@pytest.mark.parametrize(("format", "codec"), [("mp4", "libx264"), ("webm", "libvpx-vp9")])
def test_a_variable_rate_is_sampled_by_time(format, codec):
    """Fifty frames in the first second, and then one a second."""
    stamps = [*range(0, 1000, 20), *range(1000, 11_000, 1000)]
    video = load_video(encoded_video(FRAMES, 50, format, codec, stamps), 5)
    assert video.times == pytest.approx([stamps[number] / 1000 for number in numbers(video)])
    assert np.diff(video.times).min() > 1.5
    assert numbers(load_video(encoded_video(FRAMES, 50, format, codec, stamps), 60)) == list(range(60))


def stream_copied(data, first):
    """A cut without re-encoding: it starts at an earlier keyframe, and an edit list hides the frames up to `first`."""
    file = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(file, "w", format="mp4") as out:
        stream = out.add_stream_from_template(source.streams.video[0])
        shift = int(first / source.streams.video[0].time_base / 10)
        for packet in source.demux():
            if packet.size:
                packet.pts, packet.dts, packet.stream = packet.pts - shift, packet.dts - shift, stream
                out.mux(packet)
    return file.getvalue()


@pytest.mark.parametrize("first", [5, 17])
def test_hidden_frames_of_a_cut_are_not_sampled(first):
    data = stream_copied(encoded_video(FRAMES), first)
    assert av.open(io.BytesIO(data)).streams.video[0].frames == 60
    video = load_video(data, 100)
    assert (numbers(video), video.times[:2], video.duration) == (list(range(first, 60)), (0, 0.1), (60 - first) / 10)


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirrored", [False, True])
def test_rotation_is_honoured(degrees, mirrored):
    data = encoded_video(FRAMES[5:8], setup=lambda stream: stream.set_display_rotation(degrees, hflip=mirrored))
    wanted = np.rot90(FRAMES[5], degrees // 90)[:, :: -1 if mirrored else 1]
    assert np.abs(load_video(data).frames[0].astype(float) - wanted).mean() < 6


def test_pixels_that_are_not_square():
    data = encoded_video(FRAMES[:2], setup=lambda stream: setattr(stream.codec_context, "sample_aspect_ratio", 2))
    assert load_video(data).frames.shape == (2, 48, 160, 3)


def test_an_animated_gif_with_its_delays_and_transparency():
    first, *rest = (
        Image.fromarray(np.dstack([frame, np.indices((48, 80))[0] < 40]) * np.uint8([1, 1, 1, 255]))
        for frame in FRAMES[:3]
    )
    video = load_video(saved(first, "GIF", save_all=True, append_images=rest, duration=[100, 500, 200], disposal=2))
    assert (numbers(video), video.times, video.duration) == ([0, 1, 2], (0, 0.1, 0.6), pytest.approx(0.8))
    assert (video.frames[:, 40:] == 255).all()


def test_a_file_encodes_as_its_frames_do(front):
    data, ours = encoded_video(FRAMES, sound=chord(48_000)), front("qwen3_vl")
    from_file, from_frames = ours.encode_video(data), ours.encode_video((load_video(data, 60).frames, 10))
    assert from_file.tensor.equal(from_frames.tensor) and from_file.times == from_frames.times
    assert mmproj.count_tokens(ours.config, video=data) == len(from_file)


@pytest.mark.parametrize(
    ("format", "options"), [("mp4", {}), ("mp4", {"movflags": "frag_keyframe+empty_moov"}), ("matroska", {})]
)
def test_a_truncated_file_is_refused(format, options):
    noisy = np.random.default_rng(0).integers(0, 256, (10, 48, 80, 3), np.uint8)
    data = encoded_video(noisy, 10, format, **options)
    with pytest.raises(MediaError, match="truncated"):
        load_video(data[: len(data) * 3 // 5])


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("no/such.mp4", "no/such.mp4: missing"),
        (b"", "empty file"),
        (b"<html>404</html>", "not a video"),
        (encoded_audio(chord(48_000), 48_000, "ipod", "aac"), "no picture track"),
        (FRAMES, r"\(frames, frames_per_second\)"),
        (([FRAMES[0], FRAMES[1, :9]], 2), "frame 1 differs in size"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_names_its_cause(source, cause):
    with pytest.raises(MediaError, match=cause):
        load_video(source)


def test_tags_in_an_old_encoding_do_no_harm():
    clean = encoded_video(numbered_frames(4), setup=lambda stream: stream.metadata.update(handler_name="cafe au lait"))
    latin = clean.replace(b"cafe au lait", "café au lait".encode("latin-1"))
    assert latin != clean and np.array_equal(load_video(latin).frames, load_video(clean).frames)
