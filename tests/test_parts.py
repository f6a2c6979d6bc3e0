"""Pages of documents, and ranges of recordings and videos."""

import io
import pickle
from pathlib import Path

import numpy as np
import pypdfium2
import pytest
import soundfile
import torch
from PIL import Image

import mmproj
from mmproj import MediaError, TimeRange
from mmproj.media.image.pdf import PdfImage
from tests.samples import error, numbered_frames, pdf, photo, saved, voice

COLOURS = [(200, 0, 0), (0, 200, 0), (0, 0, 200)]


def test_a_pdf_is_drawn_upright_in_rgb_at_200_dpi():
    first, second = map(mmproj.load_image, mmproj.pages_of(pdf(COLOURS[::2], turned=[1])))
    assert (first.shape, second.shape) == ((400, 200, 3), (200, 400, 3))
    assert (first[390, 10].tolist(), first[10, 10].tolist()) == ([200, 0, 0], [255] * 3)
    assert (second[10, 10].tolist(), second[10, 390].tolist()) == ([0, 0, 200], [255] * 3)
    page = pypdfium2.PdfDocument(pdf(COLOURS[:1]))[0]
    assert np.array_equal(first, page.render(200 / 72 - 1e-9, rev_byteorder=True).to_numpy()[..., :3])


@pytest.mark.parametrize(
    ("name", "size"), [("gemma3-odd", (130, 130)), ("llava", (672, 336)), ("smolvlm", (1152, 576))]
)
def test_a_page_is_drawn_at_the_size_that_the_model_uses(front, monkeypatch, name, size):
    sizes, drawn = [], PdfImage.drawn
    monkeypatch.setattr(PdfImage, "drawn", lambda self, *size: sizes.append(size) or drawn(self, *size))
    embedding = front(name).encode_image(document := pdf(COLOURS[:1]))
    assert sizes == [size] and embedding.size == (400, 200)
    assert len(embedding) == mmproj.count_tokens(front(name).config, image=document)
    pixels = drawn(PdfImage(io.BytesIO(document)), *size)[..., :3]
    assert torch.equal(embedding.tensor, front(name).encode_image(pixels).tensor)


@pytest.mark.parametrize("compression", [None, "tiff_lzw"])
def test_a_range_of_a_tiffs_pages(front, compression):
    pictures, ours = [photo(30 + number, 50 - number) for number in range(4)], front("llava-odd")
    others = list(map(Image.fromarray, pictures[1:]))
    document = saved(pictures[0], "TIFF", save_all=True, append_images=others, compression=compression)
    for pages, wanted in (
        ("all", pictures),
        (range(2, 4), pictures[1:3]),
        ([4, 1, 1], [pictures[at] for at in (3, 0, 0)]),
    ):
        found = ours.encode_image(io.BytesIO(document), pages=pages)
        assert all(error(a.tensor, b.tensor) < 1e-5 for a, b in zip(found, ours.encode_image(wanted), strict=True))


@pytest.mark.parametrize(
    ("pages", "message"),
    [
        (None, 'a document of 3 pages; pass pages="all"'),
        ([0], "counted from 1 to 3"),
        (range(1, 10**12), "no page 4"),
        (2, "such as"),
        ("1-2", "such as"),
    ],
)
def test_wrong_pages_are_refused(front, pages, message):
    with pytest.raises(MediaError, match=message):
        front("llava-odd").encode_image(pdf(COLOURS), pages=pages)


def test_many_pages_from_many_threads_and_another_process(front, tmp_path):
    (path := tmp_path / "long.pdf").write_bytes(pdf(COLOURS * 20))
    pages = pickle.loads(pickle.dumps(mmproj.pages_of(path)))
    found = torch.stack([each.tensor for each in front("llava-odd").encode_image(pages)])
    assert error(found, found[:3].repeat(20, 1, 1)) < 1e-5 < error(found[0], found[1])


def test_a_document_in_a_message_is_its_pages(front, tmp_path):
    (path := tmp_path / "a.pdf").write_bytes(pdf(COLOURS))
    whole, some = (
        front("llava-odd").prepare([{"role": "user", "content": [*parts, "What?"]}])
        for parts in ([Path(path)], mmproj.pages_of(path, [3]))
    )
    assert len(whole.items) == 3 and error(whole.items[2].embedding.tensor, some.items[0].embedding.tensor) < 1e-5


def test_the_cache_tells_parts_apart(tiny):
    ours = mmproj.load(tiny("gemma4_unified-odd"), device="cpu", cache=(cache := mmproj.Cache(1 << 30)))
    for _ in range(2):
        for page in (1, 2):
            ours.encode_image(pdf(COLOURS), pages=[page])
            ours.encode_audio((voice(48_000), 16_000), start=page)
    assert (cache.misses, cache.hits) == (4, 4)


@pytest.mark.parametrize(
    ("format", "subtype"), [("WAV", "PCM_16"), ("WAV", "GSM610"), ("FLAC", None), ("OGG", None), ("MP3", None)]
)
@pytest.mark.parametrize(("start", "end"), [(0, 1.5), (4.3, 9.1), (9.25, 99)])
def test_a_range_of_a_recording_is_that_part_of_it(format, subtype, start, end):
    soundfile.write(file := io.BytesIO(), voice(220_500), 22_050, subtype, format=format)
    part = mmproj.load_audio(file, 22_050)[int(start * 22_050 + 0.5) : int(end * 22_050 + 0.5)]
    assert np.array_equal(mmproj.load_audio(TimeRange(file, start, end), 22_050), part)
    assert np.allclose(mmproj.load_audio(TimeRange(file, start, end)), mmproj.load_audio((part, 22_050)), atol=1e-5)


def test_the_encode_calls_take_a_range(front):
    ours, clip, frames = front("gemma4_unified-odd"), voice(48_000), numbered_frames(30)
    (heard,) = ours.encode_audio([(clip, 16_000)], start=1, end=2.5)
    assert torch.equal(heard.tensor, ours.encode_audio((clip[16_000:40_000], 16_000)).tensor)
    assert len(heard) == mmproj.count_tokens(ours.config, audio=TimeRange((clip, 16_000), 1, 2.5))
    seen, wanted = ours.encode_video((frames, 10), start=0.7, end=1.9), ours.encode_video((frames[7:19], 10))
    assert torch.equal(seen.tensor, wanted.tensor)
    assert (*seen.times, seen.duration) == pytest.approx((*wanted.times, wanted.duration))


@pytest.mark.parametrize("modality", ["audio", "video"])
@pytest.mark.parametrize(
    ("times", "message"),
    [
        ({"start": 3}, "ends before the range"),
        ({"start": 2, "end": 1}, "starts before it ends"),
        ({"end": "0:30"}, "in seconds"),
    ],
)
def test_a_wrong_range_is_refused(front, modality, times, message):
    source = (voice(48_000), 16_000) if modality == "audio" else (numbered_frames(30), 10)
    with pytest.raises(MediaError, match=message):
        getattr(front("gemma4_unified-odd"), f"encode_{modality}")(source, **times)
