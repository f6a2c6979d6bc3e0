"""Large inputs, each in a process of its own whose processor time and further memory are capped."""

import subprocess
import sys

import numpy as np
import pytest
import soundfile
from PIL import Image

from mmproj.plumbing import threads
from tests.samples import encoded_video, numbered_frames, saved, voice
from tests.test_images import png

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

PROGRAM = """
import resource, mmproj
from pathlib import Path

def memory(field):
    return int(Path("/proc/self/status").read_text().split(field + ":")[1].split()[0]) >> 10

{setup}
resource.setrlimit(resource.RLIMIT_AS, ((memory("VmSize") + 3000) << 20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
Path("/proc/self/clear_refs").write_text("5")
before = memory("VmRSS")
for call in [{calls}]:
    try:
        print(call())
    except mmproj.MediaError as error:
        print(error)
    print(memory("VmHWM") - before)
"""


def capped(setup, *calls):
    """What each call gives or raises, and after each, the most megabytes taken so far."""
    program = PROGRAM.format(setup=setup, calls=", ".join(f"lambda: {call}" for call in calls))
    lines = subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()
    return lines[::2], [int(line) for line in lines[1::2]]


def test_what_is_past_a_limit_is_refused_from_its_header(tmp_path, tiny):
    (tmp_path / "huge").write_bytes(png(60_000, 60_000, 8, 2))
    (tmp_path / "thin").write_bytes(saved(Image.new("L", (50_000, 1)), "PNG"))
    soundfile.write(tmp_path / "endless", voice(1000), 16_000, format="FLAC")
    with (tmp_path / "endless").open("r+b") as file:
        file.seek(22), file.write(b"\xff" * 4)  # 74 hours
    results, megabytes = capped(
        f"import os; os.chdir({str(tmp_path)!r}); front = mmproj.load({str(tiny('llava'))!r}, device='cpu')",
        "front.encode_image('huge')",
        "front.encode_image('thin')",
        "mmproj.load_audio('endless')",
    )
    assert results == [
        "huge: it is 60000x60000 pixels, past the limit of 300 megapixels",
        "thin: this model would resize it to 16800000x336 pixels, past the limit of 300 megapixels",
        "endless: it is longer than the limit of 24 hours; split it",
    ]
    assert megabytes[-1] < 50


def test_a_200_megapixel_photo_works(tmp_path, tiny):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (16_320, 12_240), "teal").save(path := tmp_path / "photo.jpg", exif=exif)
    setup = f"front = mmproj.load({str(tiny('gemma4_unified'))!r}, device='cpu')"
    results, megabytes = capped(setup, f"front.encode_image({str(path)!r}).grid")
    assert results == ["(1, 19, 14)"] and megabytes[0] < 1800


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    """Of six minutes, and of an hour."""
    folder, minute = tmp_path_factory.mktemp("long"), voice(60 * 16_000)
    for minutes in (6, 60):
        soundfile.write(folder / f"{minutes}.wav", np.tile(minute, minutes), 16_000)
    return str(folder / "6.wav"), str(folder / "60.wav")


@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        ("gemma4_unified", 90_000),
        pytest.param("gemma4", 90_000, marks=pytest.mark.slow),
        ("whisper", 180_000),
        ("qwen3_asr", 46_800),
    ],
)
def test_the_memory_for_an_hour_of_audio_grows_only_with_its_output(tiny, recordings, monkeypatch, name, tokens):
    """Its samples alone would take 230 MB, and its embedding takes about 20."""
    # glibc's caches of small blocks keep some freed batches apart. That adds a bounded, erratic amount to the peak.
    monkeypatch.setenv("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0")
    setup = f"front = mmproj.load({str(tiny(name))!r}, device='cpu')"
    results, megabytes = capped(setup, *(f"len(front.encode_audio({path!r}))" for path in recordings))
    assert results[1] == str(tokens) and megabytes[1] - megabytes[0] < 80


def test_a_videos_memory_follows_the_sampled_frames(tmp_path):
    """All of its frames would take 830 MB."""
    frames = np.broadcast_to(numbered_frames(1, 360, 640), (1200, 360, 640, 3))
    (path := tmp_path / "long.mp4").write_bytes(encoded_video(frames, 30, codec="mpeg4"))
    results, megabytes = capped("import av", f"mmproj.load_video({str(path)!r}, 8).frames.shape")
    assert results == ["(8, 360, 640, 3)"] and megabytes[0] < 80


def test_a_small_video_of_too_many_tokens_is_refused_from_its_header(tmp_path, tiny):
    frames = np.broadcast_to(numbered_frames(1, 720, 1280), (480, 720, 1280, 3))
    (path := tmp_path / "still.mp4").write_bytes(encoded_video(frames, 30, codec="mpeg4"))
    options = "video_max_pixels=10**7, video_do_sample_frames=False"
    setup = f"import av; front = mmproj.load({str(tiny('qwen2_vl'))!r}, device='cpu', {options}); path = {str(path)!r}"
    results, megabytes = capped(setup, "front.encode_video(path)", "mmproj.count_tokens(front.config, video=path)")
    assert all("it would give 287,040 tokens, past the limit of 262,144" in result for result in results)
    assert megabytes[-1] < 100


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_memory_does_not_grow_with_the_number_of_sizes(tiny, dtype):
    """Each new shape would leave a compiled kernel of half a megabyte behind, for every kind of layer."""
    setup = f"import numpy; front = mmproj.load({str(tiny('qwen2_audio'))!r}, device='cpu', dtype={dtype!r})"
    sizes = "sum(len(front.encode_audio((numpy.ones(1000 + 1600 * n), 16000))) for n in range({}, 300, 2))"
    _, megabytes = capped(setup, sizes.format(0), sizes.format(1))
    assert megabytes[0] < 300 and megabytes[1] - megabytes[0] < 40


def test_threads_wait_for_room_before_they_take_much_memory(monkeypatch):
    monkeypatch.setattr(threads, "WORKERS", 8)
    started, held = [], []

    def work(number):
        threads.reserve(threads.AHEAD_BYTES // 2 * (1 + (number == 7) * 9))
        started.append(number)
        return number

    for number in threads.ahead(work, range(40)):
        held.append(len(started) - number)
    assert len(held) == 40 and max(held) <= 4  # the one in hand, the next, and two that fit
