"""Pictures, sounds and videos for the tests, all made on the spot."""

import io
from fractions import Fraction

import numpy as np
import skimage.data
import torch
from PIL import Image


def error(result, expected):
    """Relative L2."""
    assert result.shape == expected.shape
    result, expected = torch.as_tensor(result).cpu().double(), torch.as_tensor(expected).cpu().double()
    return float((result - expected).norm() / expected.norm())


def photo(height, width, name="astronaut"):
    return np.array(Image.fromarray(getattr(skimage.data, name)()).convert("RGB").resize((width, height)))


def gradient(height=40, width=64):
    """Smooth enough for lossy codecs, and changed by every turn and flip."""
    down, across = np.meshgrid(np.linspace(0, 1, height), np.linspace(0, 1, width), indexing="ij")
    return np.round(255 * np.dstack([across, down * 0.8, across * down])).astype(np.uint8)


def saved(image, format, **settings):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, format, **settings)
    return file.getvalue()


def voice(samples, seed=0):
    """A buzz of gliding pitch in bursts that grow louder, over faint noise: like speech, it has a wide range."""
    random, time = np.random.default_rng(seed), np.arange(samples) / 16_000
    phase = 2 * np.pi * np.cumsum(140 + 40 * np.sin(2.1 * time + seed)) / 16_000
    buzz = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 20))
    bursts = np.sin(5 * time + 1) ** 2 * np.geomspace(0.02, 0.3, samples)
    return (buzz * bursts + 1e-5 * random.standard_normal(samples)).astype(np.float32)


def chord(rate, seconds=1.0):
    """The same sound at any rate. It fades in and out, so that its ends resample cleanly."""
    time = np.arange(round(rate * seconds)) / rate
    tones = sum(np.sin(2 * np.pi * pitch * time) for pitch in (262, 392, 659)) / 5
    return (tones * np.sin(np.pi * time / seconds) ** 2).astype(np.float32)


def encoded_audio(samples, rate, format, codec, **options):
    import av  # the GPU tests run without it

    file = io.BytesIO()
    with av.open(file, "w", format=format, options=options) as out:
        _write_sound(out, out.add_stream(codec, rate=rate, layout="mono"), samples, rate)
    return file.getvalue()


def _write_sound(out, stream, samples, rate):
    import av

    frame = av.AudioFrame.from_ndarray(samples[None], format="fltp", layout="mono")
    frame.sample_rate, frame.pts = rate, 0
    out.mux(stream.encode(frame) + stream.encode(None))


def numbered_frames(count, height=48, width=80):
    """Each frame shows its number in binary, along its top, and a gradient below."""
    frames = np.repeat(gradient(height, width)[None], count, axis=0)
    bits = np.arange(count)[:, None] >> (np.arange(width) * 10 // width) & 1
    frames[:, : height // 3] = 255 * bits[:, None, :, None]
    return frames


def number_of(frame):
    height, width, _ = frame.shape
    return sum(int(frame[height // 6, (2 * bit + 1) * width // 20].mean() > 127) << bit for bit in range(10))


def encoded_video(frames, rate=10, format="mp4", codec="libx264", stamps=None, sound=None, setup=None, **options):
    """`stamps` are the frames' times in milliseconds. `setup` may change the stream."""
    import av

    file = io.BytesIO()
    with av.open(file, "w", format=format, options=options) as out:
        stream = out.add_stream(codec, rate=rate, width=frames.shape[2], height=frames.shape[1])
        stream.codec_context.gop_size = 12
        if stamps is not None:
            stream.codec_context.time_base = Fraction(1, 1000)
        if setup:
            setup(stream)
        track = sound is not None and out.add_stream("aac", rate=48_000, layout="mono")
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts = number if stamps is None else stamps[number]
            out.mux(stream.encode(frame))
        out.mux(stream.encode(None))
        if track:
            _write_sound(out, track, sound, 48_000)
    return file.getvalue()


def pdf(colours, turned=()):
    """A page of one by two inches for each colour, which fills its lower half."""
    objects = ["<</Type/Catalog/Pages 2 0 R>>", ""]
    for number, colour in enumerate(colours):
        drawing = " ".join(f"{channel / 255:.5f}" for channel in colour) + " rg 0 0 72 72 re f"
        page = f"/Parent 2 0 R/MediaBox[0 0 72 144]/Rotate {90 * (number in turned)}/Contents {len(objects) + 2} 0 R"
        objects += [f"<</Type/Page{page}>>", f"<</Length {len(drawing)}>>stream\n{drawing}\nendstream"]
    kids = " ".join(f"{3 + 2 * number} 0 R" for number in range(len(colours)))
    objects[1] = f"<</Type/Pages/Count {len(colours)}/Kids[{kids}]>>"
    body = "".join(f"{number} 0 obj\n{each}\nendobj\n" for number, each in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer<</Root 1 0 R>>\n%%EOF".encode()
