"""Videos as people save them."""

import io
from fractions import Fraction
from types import SimpleNamespace

import av
import numpy as np
import pytest
from PIL import Image

import mmproj
from mmproj import MediaError, load_video
from mmproj.media.video import ffmpeg
from tests.samples import chord, encoded_audio, encoded_video, number_of, numbered_frames, photo, saved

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


def test_a_frame_rate_may_be_a_fraction_as_pyav_gives_it():
    assert load_video((FRAMES, Fraction(30_000, 1001))).times == load_video((FRAMES, 30_000 / 1001)).times


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("no/such.mp4", "no/such.mp4: missing"),
        (b"", "empty file"),
        (b"<html>404</html>", "not a video"),
        (encoded_audio(chord(48_000), 48_000, "ipod", "aac"), "no picture track"),
        (FRAMES, r"\(frames, frames_per_second\)"),
        ((iter(FRAMES), 2), "with a list of at least one"),
        (SimpleNamespace(read=lambda: (True, FRAMES[0])), "reading it gives a tuple"),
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


def restamped(data, format, change):
    """The same packets, each with the times that `change` gives for its number, pts and dts in tenths of a second."""
    file = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(file, "w", format=format) as out:
        stream = out.add_stream_from_template(source.streams.video[0])
        for number, packet in enumerate(packet for packet in source.demux(video=0) if packet.size):
            tenth = int(1 / packet.time_base / 10)
            pts, dts = change(number, packet.pts // tenth, packet.dts // tenth)
            packet.pts, packet.dts, packet.stream = pts * tenth, dts * tenth, stream
            out.mux(packet)
    return file.getvalue()


def recordings(format, codec="libx264", later=0):
    second = encoded_video(FRAMES[30:], 10, format, codec, [later + 100 * n for n in range(30)] if later else None)
    return encoded_video(FRAMES[:30], 10, format, codec) + second


UNTIDY = {
    "joined": lambda: recordings("mpegts"),
    "joined, an hour later": lambda: recordings("mpegts", later=3_600_000),
    "joined program streams": lambda: recordings("mpeg"),
    "in decoding order": lambda: restamped(encoded_video(FRAMES), "mp4", lambda number, *_: (number, number)),
    "in decoding order, Matroska": lambda: restamped(encoded_video(FRAMES), "matroska", lambda n, *_: (n, n)),
    "all the same": lambda: restamped(encoded_video(FRAMES, codec="libvpx-vp9"), "matroska", lambda *_: (0, 0)),
    "raw H.264": lambda: encoded_video(FRAMES, 10, "h264"),
    "raw HEVC": lambda: encoded_video(FRAMES, 10, "hevc", "libx265"),
    "IVF": lambda: encoded_video(FRAMES, 10, "ivf", "libvpx"),
    "Y4M": lambda: encoded_video(FRAMES, 10, "yuv4mpegpipe", "rawvideo"),
}


@pytest.mark.parametrize("kind", UNTIDY)
@pytest.mark.parametrize("kept", [0, 10**8])
def test_whatever_its_times_do_a_video_gives_what_a_player_shows(monkeypatch, kind, kept):
    monkeypatch.setattr(ffmpeg, "_KEPT_PIXELS", kept)
    whole, some = (load_video(UNTIDY[kind](), count) for count in (100, 6))
    assert numbers(whole) == list(range(60)) and numbers(some) == list(range(0, 60, 10))
    assert (some.times, some.duration) == (pytest.approx(range(6)), pytest.approx(6))


def test_a_short_pause_in_a_recording_is_kept():
    video = load_video(recordings("mpegts", later=5000), 100)
    assert numbers(video) == list(range(60)) and video.duration == pytest.approx(8, abs=0.25)


@pytest.mark.parametrize(
    ("format", "options"), [("GIF", {}), ("PNG", {}), ("WEBP", {"lossless": True}), ("AVIF", {"quality": 95})]
)
def test_every_kind_of_animation_is_a_video(front, format, options):
    first, *rest = map(Image.fromarray, FRAMES[:4])
    data = saved(first, format, save_all=True, append_images=rest, duration=[100, 500, 200, 40], **options)
    if format == "GIF":
        data = data[:-1] + b"\x21\xfe\x05hello\x00;"  # a comment after the last frame
    video = load_video(data)
    assert (numbers(video), video.times, video.duration) == ([0, 1, 2, 3], (0, 0.1, 0.6, 0.8), 0.84)
    assert front("gemma4_unified").encode_video(data).times == video.times
    with pytest.raises(MediaError, match="truncated"):
        load_video(data[: len(data) * 3 // 5])


def test_a_png_does_not_show_the_picture_that_stands_in_for_its_animation():
    first, *rest = map(Image.fromarray, FRAMES[:4])
    assert numbers(load_video(saved(first, "PNG", save_all=True, append_images=rest, default_image=True))) == [1, 2, 3]


@pytest.mark.parametrize("codec", ["libvpx", "libvpx-vp9"])
def test_transparency_in_webm_goes_on_white(codec):
    pixels, file = np.full((48, 64, 4), (255, 0, 0, 0), np.uint8), io.BytesIO()
    pixels[24:, :, 3] = 255
    with av.open(file, "w", format="webm") as out:
        stream = out.add_stream(codec, 10, {"auto-alt-ref": "0", "g": "3"}, width=64, height=48, pix_fmt="yuva420p")
        for _ in range(9):
            out.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgba")))
        out.mux(stream.encode())
    frames = load_video(file.getvalue(), 3).frames.astype(int)
    assert frames[:, 5].min() > 250 and np.abs(frames[:, 40] - [255, 0, 0]).max() < 6


def hdr_video(nits, transfer):
    """From linear BT.709 light to a 10-bit BT.2020 file, by the formulas of ITU-R BT.2100."""
    nits = nits @ np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]]).T
    luma = np.array([0.2627, 0.678, 0.0593])
    if transfer == 16:
        power = (nits / 10_000) ** 0.1593017578125
        signal = ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    else:
        scene = nits / 1000 * (nits @ luma / 1000)[..., None] ** (-0.2 / 1.2)
        bright = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
        signal = np.where(scene <= 1 / 12, np.sqrt(3 * scene), bright)
    y = signal @ luma
    planes = 64 + 876 * y, 512 + 896 * (signal[..., 2] - y) / 1.8814, 512 + 896 * (signal[..., 0] - y) / 1.4746
    frame, file = av.VideoFrame(*y.shape[::-1], "yuv444p10le"), io.BytesIO()
    for plane, values in zip(frame.planes, planes, strict=True):
        plane.update(values.round().astype("<u2").tobytes())
    with av.open(file, "w", format="matroska") as out:
        stream = out.add_stream("ffv1", 10, width=frame.width, height=frame.height, pix_fmt="yuv444p10le")
        for tagged in (frame, stream.codec_context):
            tagged.colorspace, tagged.color_range, tagged.color_trc, tagged.color_primaries = 9, 1, transfer, 9
        out.mux(stream.encode(frame) + stream.encode())
    return file.getvalue()


@pytest.mark.parametrize("transfer", [16, 18], ids=["PQ", "HLG"])
def test_hdr_keeps_its_colours_and_rolls_its_highlights_off(transfer):
    picture = (photo(64, 64) * 0.7 + 12).round()
    nits = 203 * ((picture / 255 + 0.055) / 1.055) ** 2.4
    nits[:4] = np.array([203, 300, 500, 1000])[:, None, None]
    shown = load_video(hdr_video(nits, transfer)).frames[0].astype(int)
    assert np.abs(shown[4:] - picture[4:]).mean() < 3
    whites = shown[:4, 0, 1]
    assert whites[0] > 215 and np.diff(whites).min() > 3 and whites[-1] > 252
