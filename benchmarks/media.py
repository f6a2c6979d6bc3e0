"""The benchmark's input files, made once in its scratch folder."""

from pathlib import Path

import numpy as np
import soundfile
import soxr
from PIL import Image

from mmproj.plumbing.threads import ahead
from tests.samples import encoded_video, photo, voice

SCENES = ["astronaut", "coffee", "chelsea", "rocket"]


def write_photo(path, height, width, number=0, orientation=1):
    """With grain, so that a large one takes as many bits as a camera's would."""
    grain = np.random.default_rng(number).integers(-6, 7, (height, width, 1), np.int16)
    exif = Image.Exif()
    exif[0x0112] = orientation
    pixels = (photo(height, width, SCENES[number % len(SCENES)]) + grain).clip(0, 255).astype(np.uint8)
    Image.fromarray(pixels).save(path, "JPEG", quality=90, exif=exif)


def write_clip(path, seconds, number=0):
    """48 kHz stereo."""
    mono = soxr.resample(voice(round(seconds * 16_000), number), 16_000, 48_000)
    soundfile.write(path, np.stack([mono, 0.8 * mono], axis=1), 48_000, format="WAV")


def write_film(path, frames, height, width, rate):
    still = photo(height, width, "coffee")
    path.write_bytes(encoded_video(np.stack([np.roll(still, 3 * number, axis=1) for number in range(frames)]), rate))


def _mixed_photo(path, number):
    """Mostly from the web, and one in eight from a phone."""
    sizes = [(427, 640), (768, 1024), (500, 375), (1080, 1920), (333, 500), (1200, 900), (600, 800), (3024, 4032)]
    write_photo(path, *sizes[number % len(sizes)], number)


# Each input's modality, its count of files, and how to write one.
INPUTS = {
    "web photo": ("image", 1, lambda path, n: write_photo(path, 427, 640)),
    "12 MP photo": ("image", 1, lambda path, n: write_photo(path, 3024, 4032)),
    "12 MP portrait": ("image", 1, lambda path, n: write_photo(path, 3024, 4032, orientation=6)),
    "6 thumbnails": ("image", 6, lambda path, n: write_photo(path, 90 + 23 * n, 210 - 17 * n, n)),
    "16 mixed photos": ("image", 16, _mixed_photo),
    "64 mixed photos": ("image", 64, _mixed_photo),
    "128 mixed photos": ("image", 128, _mixed_photo),
    "5 s clip": ("audio", 1, lambda path, n: write_clip(path, 5)),
    "28 s clip": ("audio", 1, lambda path, n: write_clip(path, 28)),
    "6 short clips": ("audio", 6, lambda path, n: write_clip(path, 0.8 + 0.45 * n, n)),
    "64 clips": ("audio", 64, lambda path, n: write_clip(path, 2 + 0.35 * (37 * n % 64), n)),
    "5 min clip": ("audio", 1, lambda path, n: write_clip(path, 300)),
    "2 s small video": ("video", 1, lambda path, n: write_film(path, 8, 144, 256, 4)),
    "10 s 720p video": ("video", 1, lambda path, n: write_film(path, 240, 720, 1280, 24)),
}


def files(name, scratch: Path):
    modality, count, write = INPUTS[name]
    folder, suffix = scratch / name.replace(" ", "-"), {"image": "jpg", "audio": "wav", "video": "mp4"}[modality]
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{number}.{suffix}" for number in range(count)]
    list(ahead(lambda number: paths[number].exists() or write(paths[number], number), range(count)))
    return modality, [str(path) for path in paths]
