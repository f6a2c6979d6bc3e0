"""Recordings as people save them."""

import io
from contextlib import suppress

import av
import numpy as np
import pytest
import soundfile
import soxr
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mmproj import MediaError, load_audio
from mmproj.media.audio.reading import SpooledAudio, audio_length
from tests.samples import chord, encoded_audio, encoded_video, numbered_frames, voice

WANTED = chord(16_000)


def written(samples, rate, format="WAV", subtype=None):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, subtype, format=format)
    return file.getvalue()


def distance(source, wanted=WANTED, tail=0):
    """The mean error. A codec may add up to `tail` samples of silence."""
    result = load_audio(source, 16_000)
    assert result.dtype == np.float32 and len(wanted) <= len(result) <= len(wanted) + tail
    assert audio_length(source, 16_000) == len(result)
    return np.abs(result[: len(wanted)] - wanted).mean()


@pytest.mark.parametrize(
    ("format", "subtype", "bound"),
    [
        *(("WAV", subtype, 1e-4) for subtype in ("PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE")),
        *(("WAV", subtype, 5e-3) for subtype in ("PCM_U8", "ULAW", "ALAW")),
        *((format, None, 1e-4) for format in ("FLAC", "AIFF", "RF64", "CAF")),
        ("MP3", None, 1e-2),
        ("OGG", "VORBIS", 1e-2),
        ("OGG", "OPUS", 1e-2),
    ],
)
@pytest.mark.parametrize("rate", [8000, 16_000, 48_000])
def test_formats_and_rates(format, subtype, bound, rate):
    assert distance(written(chord(rate), rate, format, subtype)) < bound


@pytest.mark.parametrize(
    ("format", "codec", "options"),
    [
        ("ipod", "aac", {}),
        ("ipod", "alac", {}),
        ("webm", "libopus", {}),
        ("webm", "libopus", {"live": "1"}),
        ("mp3", "mp3", {}),
    ],
)
def test_voice_memos_and_browser_recordings(format, codec, options):
    assert distance(encoded_audio(chord(48_000), 48_000, format, codec, **options), tail=400) < 1e-2


def test_a_videos_sound_track():
    assert distance(encoded_video(numbered_frames(30), sound=chord(48_000)), tail=400) < 1e-2


@pytest.mark.parametrize(("format", "channels"), [("WAV", 2), ("WAV", 12), ("OGG", 2), ("MP3", 2)])
def test_channels_are_averaged(format, channels):
    assert distance(written(chord(44_100)[:, None] * np.linspace(0.5, 1.5, channels), 44_100, format)) < 1e-2


@pytest.mark.parametrize("subtype", ["VORBIS", "OPUS"])
def test_reading_in_blocks_leaves_no_seams(subtype):
    data = written(voice(200_000), 16_000, "OGG", subtype)
    assert np.array_equal(load_audio(data), soundfile.read(io.BytesIO(data), dtype="float32")[0])


def test_the_content_decides_the_format(tmp_path):
    for name in ("clip.mp3", "clip.raw", "clip"):
        (tmp_path / name).write_bytes(written(WANTED, 16_000, "FLAC"))
        assert distance(tmp_path / name) < 1e-4


@pytest.mark.parametrize("stated", [0, 100_000, 0x7FFFFFFF, 0xFFFFFFFF])
def test_a_wav_whose_length_was_never_filled_in(stated):
    data = bytearray(written(WANTED, 16_000))
    data[4:8], data[40:44] = min(stated + 36, 0xFFFFFFFF).to_bytes(4, "little"), stated.to_bytes(4, "little")
    assert distance(data) < 1e-4


def test_a_flac_from_a_pipe():
    data = bytearray(written(WANTED, 16_000, "FLAC"))
    data[22:26] = bytes(4)  # the count of samples
    assert distance(data) < 1e-4


@pytest.mark.parametrize("format", ["ogg", "mp3"])
def test_joined_files_are_read_to_the_end(format):
    one = (
        written(chord(44_100), 44_100, "OGG") if format == "ogg" else encoded_audio(chord(44_100), 44_100, "mp3", "mp3")
    )
    assert 31_500 <= len(load_audio(one * 2)) == audio_length(one * 2, 16_000) < 34_000


def test_arrays():
    stereo = np.stack([WANTED * 0.5, WANTED * 1.5], axis=1)
    for samples in (
        WANTED,
        WANTED.astype(np.float64),
        WANTED.tolist(),
        stereo,
        torch.from_numpy(stereo.T),
        torch.from_numpy(WANTED),
    ):
        assert distance((samples, 16_000)) < 1e-7
    assert distance(((WANTED * 2**15).astype(np.int16), np.int64(16_000))) < 1e-4
    assert distance(((stereo * 2**31).astype(np.int32), 16_000.0)) < 1e-6
    assert distance((np.round(WANTED * 128 + 128).astype(np.uint8), 16_000)) < 5e-3
    assert distance({"array": chord(22_050), "sampling_rate": 22_050}) < 1e-4


@given(st.integers(10, 200_000), st.sampled_from([8000, 11_025, 22_050, 32_000, 44_100, 48_000, 96_000]))
def test_resampling_in_blocks_equals_resampling_at_once(count, rate):
    assert distance((voice(count), rate), soxr.resample(voice(count), rate, 16_000)) < 1e-6


def test_a_long_recording_reads_back_from_disk():
    samples = np.random.default_rng(0).uniform(-1, 1, 5_000_000).astype(np.float32)
    recording = SpooledAudio((samples, 16_000), 16_000)
    assert recording.length == len(samples)
    assert np.array_equal(recording.read(4_100_000, 4_300_000), samples[4_100_000:4_300_000])


@pytest.mark.parametrize(
    ("format", "codec", "options"),
    [
        ("flac", "flac", {}),
        ("mp3", "mp3", {}),
        ("ipod", "aac", {}),
        ("mp4", "aac", {"movflags": "frag_keyframe+empty_moov"}),
        ("webm", "libopus", {}),
    ],
)
def test_a_truncated_file_is_refused(format, codec, options):
    data = encoded_audio(voice(96_000), 48_000, format, codec, **options)
    with pytest.raises(MediaError, match="truncated"):
        load_audio(data[: len(data) * 2 // 3])


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("no/such.wav", "no/such.wav: missing"),
        (b"", "empty file"),
        (b"some notes", "not audio"),
        (b"ffconcat version 1.0\nfile clip.wav\n", "not audio"),
        (encoded_video(numbered_frames(3)), "no sound track"),
        (written(WANTED[:0], 16_000), "no samples"),
        (written(np.array([0, np.inf]), 16_000, subtype="FLOAT"), "not finite"),
        (WANTED, "samples alone have no rate"),
        ((16_000, WANTED), r"the order is \(samples, sample_rate\)"),
        ((WANTED, 44.1), "a sample rate must be"),
        ((WANTED * 32_768, 16_000), "must be from -1 to 1"),
        ((WANTED.astype(np.int64), 16_000), "int64 has no known full scale"),
        ((np.stack([WANTED, WANTED]), 16_000), r"\[samples, channels\] for an array, not \[2, 16000\]"),
        ((torch.zeros(900, 2), 16_000), r"\[channels, samples\] for a tensor"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_names_its_cause(source, cause):
    with pytest.raises(MediaError, match=cause):
        load_audio(source)


@pytest.mark.parametrize("subtype", sorted(soundfile.available_subtypes("WAV").keys() - {"MPEG_LAYER_III"}))
def test_every_codec_in_a_wav(subtype):
    result = load_audio(data := written(chord(8000), 8000, "WAV", subtype))
    assert audio_length(data, 16_000) == len(result) and np.abs(result[:16_000] - WANTED).mean() < 0.03


@pytest.mark.parametrize("codec", ["mp3", "mp2", "g722", "adpcm_yamaha"])
def test_codecs_that_ffmpeg_puts_in_a_wav(codec):
    result = load_audio(data := encoded_audio(chord(16_000), 16_000, "wav", codec))
    assert audio_length(data, 16_000) == len(result) and 16_000 <= len(result) < 19_000
    assert np.square(result).sum() == pytest.approx(np.square(WANTED).sum(), rel=0.15)


@settings(max_examples=400)
@given(
    st.sampled_from(["PCM_16", "FLOAT", "IMA_ADPCM", "MS_ADPCM", "GSM610"]),
    st.dictionaries(st.integers(4, 63), st.sampled_from([0, 1, 2, 3, 0x11, 0x50, 0x55, 0x80, 0xFE, 0xFF]), max_size=3),
)
def test_any_wav_gives_samples_or_a_media_error(subtype, changes):
    data = bytearray(written(chord(8000, 0.2), 8000, "WAV", subtype))
    for place, value in changes.items():
        data[place] = value
    with suppress(MediaError):
        assert audio_length(data, 16_000) == pytest.approx(len(load_audio(data)), abs=2)


def with_times(format, codec, tenths, picture=False):
    """A steady level, in frames of a tenth of a second at these times."""
    file = io.BytesIO()
    with av.open(file, "w", format=format) as out:
        stream = out.add_stream(codec, rate=48_000, layout="mono")
        if picture:
            film = out.add_stream("mpeg4", rate=10, width=16, height=16)
            out.mux(film.encode(av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))) + film.encode())
        for tenth in tenths:
            frame = av.AudioFrame.from_ndarray(chord(48_000)[None, 21_600:26_400].copy(), "fltp", "mono")
            frame.sample_rate, frame.pts = 48_000, round(tenth * 4800)
            out.mux(stream.encode(frame))
        out.mux(stream.encode())
    return file.getvalue()


def heard(data):
    """For each half second, whether it holds sound."""
    samples = load_audio(data)
    assert audio_length(data, 16_000) == len(samples)
    return [bool(np.abs(samples[at + 2400 : at + 5600]).max() > 0.05) for at in range(0, len(samples) - 5600, 8000)]


@pytest.mark.parametrize(
    ("format", "codec"), [("matroska", "pcm_s16le"), ("webm", "libopus"), ("mpegts", "mp2"), ("mp4", "aac")]
)
def test_a_dropout_is_silence(format, codec):
    assert heard(with_times(format, codec, [*range(10), *range(20, 30)])) == [True, True, False, False, True, True]


def test_sound_that_starts_after_its_picture_keeps_its_place():
    assert heard(with_times("matroska", "pcm_s16le", range(10, 20), picture=True)) == [False, False, True, True]
    assert heard(with_times("matroska", "pcm_s16le", range(10, 20))) == [True, True]


@pytest.mark.parametrize("later", [0, 36_000])
def test_a_jump_of_the_clock_between_joined_recordings_is_no_dropout(later):
    assert (
        heard(with_times("mpegts", "mp2", range(10)) + with_times("mpegts", "mp2", range(later, later + 10)))
        == [True] * 4
    )


def test_a_clock_that_runs_fast_or_stutters_adds_no_silence():
    tenths = [number * 1.05 + number % 2 * 0.4 for number in range(100)]
    assert len(load_audio(with_times("matroska", "pcm_s16le", tenths))) == 160_000
