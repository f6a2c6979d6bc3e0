"""Images as people save them."""

import gzip
import io
import os
import struct
import tarfile
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pillow_heif
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image, ImageFile, ImageOps

from mmproj import MediaError, load_image
from mmproj.media.image.pillow_limit import our_limit
from mmproj.media.image.pixels import turned
from mmproj.media.image.reading import image_size
from mmproj.media.image.resize import render
from mmproj.spec.geometry import View
from tests.samples import gradient, photo, saved

RGB = gradient()
GREY, ALPHA = RGB[..., 0], RGB[..., 1]


def grey(values):
    return np.dstack([values] * 3).astype(np.uint8)


def on_white(rgb, alpha):
    return rgb * (alpha[..., None] / 255) + (255 - alpha[..., None])


def close(result, wanted, levels=0):
    assert (result.shape, result.dtype) == (wanted.shape, np.uint8)
    return np.abs(result.astype(float) - wanted).mean() <= levels


def tagged(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def heic(array, **settings):
    file = io.BytesIO()
    pillow_heif.from_pillow(Image.fromarray(array)).save(file, quality=95, **settings)
    return file.getvalue()


def png(width, height, depth, kind, rows=b"", **chunks):
    """A PNG of a sort that Pillow does not write."""
    parts = {
        "IHDR": struct.pack(">IIBBBBB", width, height, depth, kind, 0, 0, 0),
        **chunks,
        "IDAT": zlib.compress(rows),
        "IEND": b"",
    }
    chunks = [name.encode() + body for name, body in parts.items()]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks
    )


def test_every_kind_of_source_gives_the_same_pixels(tmp_path):
    data, path = saved(RGB, "PNG"), tmp_path / "été 写真.jpg"
    path.write_bytes(data)
    at_end, (pipe, writer) = io.BytesIO(data), os.pipe()
    at_end.read()
    os.write(writer, data), os.close(writer)
    tensor = torch.from_numpy(RGB).permute(2, 0, 1)
    with path.open("rb") as file, os.fdopen(pipe, "rb") as unseekable, Image.open(path) as lazy:
        for source in (
            path,
            str(path),
            data,
            bytearray(data),
            file,
            at_end,
            unseekable,
            lazy,
            RGB,
            RGB / 255,
            RGB.astype(np.uint16) * 257,
            tensor,
            tensor / 255,
        ):
            assert np.array_equal(load_image(source), RGB)
        assert not file.closed


@pytest.mark.parametrize(
    ("format", "levels", "settings"),
    [
        *((format, 0, {}) for format in ("PNG", "BMP", "PPM", "TIFF", "JPEG2000")),
        ("TIFF", 0, {"compression": "tiff_lzw"}),
        ("WEBP", 0, {"lossless": True}),
        ("JPEG", 2, {"quality": 95, "progressive": True}),
        ("AVIF", 2, {"quality": 95}),
        ("GIF", 5, {}),
    ],
)
@pytest.mark.parametrize("size", [(40, 64), (1, 1), (3, 11), (3, 900)])
def test_formats_and_sizes(format, levels, settings, size):
    data = saved(gradient(*size), format, **settings)
    assert np.array_equal(load_image(data), np.asarray(Image.open(io.BytesIO(data)).convert("RGB")))
    assert image_size(data) == size
    assert size != (40, 64) or close(load_image(data), RGB, levels)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF", "LZW", "HEIC"])
def test_upright_exactly_once(format, orientation):
    exif = tagged(orientation).tobytes()
    settings = {"compression": "tiff_lzw"} if format == "LZW" else {} if format == "TIFF" else {"quality": 95}
    data = (
        heic(RGB, exif=exif) if format == "HEIC" else saved(RGB, format.replace("LZW", "TIFF"), exif=exif, **settings)
    )
    wanted = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(saved(RGB, "PNG", exif=exif)))))
    opened = pillow_heif.HeifImageFile if format == "HEIC" else Image.open
    lazy = opened(io.BytesIO(data))
    for source in (data, lazy, lazy, ImageOps.exif_transpose(opened(io.BytesIO(data)))):
        assert image_size(source) == wanted.shape[:2]
        assert close(load_image(source), wanted, 3)


@pytest.mark.parametrize("filter", ["bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize("channels", [3, 4])
@given(st.tuples(*[st.integers(1, 300)] * 2, *[st.integers(1, 60)] * 2), st.tuples(*[st.booleans()] * 3))
@example((1500, 1100, 211, 307), (True, False, True))
@example((1, 1, 5, 7), (True, True, False))
@example((200, 9, 30, 20), (True, True, False))
def test_a_turned_picture_is_resized_to_the_very_pixels_of_an_upright_one(filter, channels, sizes, turn):
    stored = np.random.default_rng(0).integers(0, 256, (*sizes[:2], channels), np.uint8)
    whole = View(*(lying := turned(stored, *turn)).shape[:2])
    cropped = whole.crop(0, 0, -(-whole.height // 2), whole.width)
    views = [each.resize(*sizes[2:], filter) for each in (whole, cropped, whole.resize(90, 70, filter))] + [cropped]
    assert all(map(torch.equal, render(lying, views)(), render(lying.copy(order="C"), views)()))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    "exif",
    [
        b"Exif\0\0junk",
        b"Exif\0\0II*\0\xff\xff\0\0",
        tagged(6).tobytes()[:20],
        tagged(0).tobytes(),
        tagged(77).tobytes(),
    ],
)
def test_a_damaged_tag_leaves_the_pixels(format, exif):
    assert np.array_equal(load_image(saved(RGB, format, exif=exif)), load_image(saved(RGB, format)))


def test_every_form_of_transparency_goes_on_white():
    rgba, dark = np.dstack([RGB, ALPHA]), GREY < 100
    for source in (
        rgba,
        saved(rgba, "PNG"),
        saved(rgba, "TIFF"),
        saved(rgba, "WEBP", lossless=True),
        Image.fromarray(rgba).convert("RGBa"),
    ):
        assert close(load_image(source), on_white(RGB, ALPHA), 1)
    for lossy in (saved(rgba, "AVIF", quality=95), heic(rgba)):
        assert close(load_image(lossy), on_white(RGB, ALPHA), 3)
    assert close(load_image(saved(np.dstack([GREY, ALPHA]), "PNG")), on_white(grey(GREY), ALPHA), 1)

    keyed, wanted = np.where(dark, 9, GREY), grey(np.where(dark, 255, GREY))
    assert close(load_image(saved(keyed, "PNG", transparency=9)), wanted)
    assert close(load_image(saved(grey(keyed), "PNG", transparency=(9, 9, 9))), wanted)
    assert close(load_image(saved(keyed.astype(np.uint16) * 257, "PNG", transparency=9 * 257)), wanted)
    palette = Image.fromarray(keyed).convert("P")
    assert close(load_image(saved(palette, "GIF", transparency=9, optimize=False)), wanted)
    assert close(load_image(saved(palette, "PNG", transparency=bytes(range(256)))), on_white(grey(keyed), keyed), 1)


def test_a_transparent_colour_at_other_depths():
    assert load_image(png(2, 1, 2, 0, b"\0\x60", tRNS=b"\0\1"))[0, :, 0].tolist() == [255, 170]
    assert load_image(png(2, 1, 4, 0, b"\0\x53", tRNS=b"\0\5"))[0, :, 0].tolist() == [255, 51]
    assert load_image(png(2, 1, 16, 2, b"\0" + b"\x12\x34" * 3 + b"\x34\x12" * 3, tRNS=b"\x12\x34" * 3))[
        0, :, 0
    ].tolist() == [255, 0x34]


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
@pytest.mark.parametrize("brightest", [255, 1])
def test_sixteen_bits_are_scaled(format, brightest):
    deep = (GREY * (brightest / 255) * 257).astype(np.uint16)
    assert close(load_image(saved(deep, format)), grey(np.round(deep / 257)))


def test_other_depths_and_modes():
    assert close(
        load_image(
            saved(Image.frombytes("I;16B", (64, 40), (GREY.astype(">u2") * 257).astype(">u2").tobytes()), "TIFF")
        ),
        grey(GREY),
    )
    assert load_image(b"P5 2 1 1023\n\x02\x00\x03\xff")[0, :, 0].tolist() == [128, 255]
    assert close(load_image(saved((GREY / 255).astype(np.float32), "TIFF")), grey(GREY))
    assert close(load_image(saved(GREY > 127, "TIFF", compression="group4")), grey((GREY > 127) * 255))
    assert close(load_image(saved(GREY, "JPEG", quality=95)), grey(GREY), 1)
    for format in ("JPEG", "TIFF"):
        assert close(load_image(saved(Image.fromarray(RGB).convert("CMYK"), format)), RGB, 2)
    for format in ("TIFF", "BMP"):
        assert close(load_image(saved(Image.fromarray(RGB).quantize(), format)), RGB, 5)


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "AVIF", "MPO"])
def test_an_animation_gives_its_first_picture(format):
    assert close(load_image(saved(RGB, format, save_all=True, append_images=[Image.fromarray(255 - RGB)])), RGB, 5)


def test_a_document_is_refused_but_a_chosen_page_is_not():
    data = saved(RGB, "TIFF", save_all=True, append_images=[Image.fromarray(255 - RGB)] * 3)
    document = Image.open(io.BytesIO(data))
    for source in (data, document):
        with pytest.raises(MediaError, match="a document of 4 pages"):
            load_image(source)
    document.seek(2)
    assert close(load_image(document), 255 - RGB)


def test_a_thumbnail_is_not_a_page():
    thumbnail = Image.fromarray(RGB[::4, ::4])
    thumbnail.encoderinfo = {"tiffinfo": {254: 1}}
    assert close(load_image(saved(RGB, "TIFF", save_all=True, append_images=[thumbnail])), RGB)


@pytest.mark.parametrize("lenient", [False, True])
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "PPM", "TIFF", "HEIC"])
def test_a_truncated_file_is_refused_by_name(tmp_path, monkeypatch, format, lenient):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", lenient)
    data = heic(photo(200, 200)) if format == "HEIC" else saved(photo(200, 200), format)
    for length in (len(data) * 2 // 3, 40):
        (tmp_path / "cut").write_bytes(data[:length])
        with pytest.raises(MediaError, match="cut: truncated"):
            load_image(tmp_path / "cut")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("no/such.png", "no/such.png: missing"),
        ("https://example.com/cat.png", "addresses are not fetched"),
        (".", "it cannot be read"),
        (b"", "empty file"),
        (b"<html>404</html>", "not an image"),
        (b"%PDF-1.7", "a PDF that is damaged"),
        (io.StringIO("text"), "open it with 'rb'"),
        (None, "not an image: give a path"),
        (RGB.astype(np.float32), "floats must be from 0 to 1, not 0 to 255"),
        (RGB / 127.5 - 1, "floats must be from 0 to 1"),
        (RGB.astype(np.int64), "int64 has no known white"),
        (Image.fromarray(GREY.astype(np.int32)), "no known white"),
        (np.full((4, 4), np.nan), "not finite"),
        (RGB.transpose(2, 0, 1), r"an array must be \[height, width, channels\]"),
        (torch.from_numpy(RGB), r"a tensor must be \[channels, height, width\]"),
        (RGB[None], "give several images as a list"),
        (RGB[:0], "no pixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_names_its_cause(source, cause):
    with pytest.raises(MediaError, match=cause):
        load_image(source)


def test_in_a_list_the_error_says_which_item(front):
    with pytest.raises(MediaError, match=r"item 2 \(gone.png\): missing"):
        front("llava-odd").encode_image([RGB, RGB, "gone.png", RGB])


@pytest.mark.parametrize("format", ["PNG", "JPEG", "BMP", "TIFF", "GIF"])
def test_an_archives_member_is_a_file(tmp_path, format):
    (tmp_path / "a").write_bytes(data := saved(np.zeros((300, 300, 3), np.uint8) + RGB[0, 0], format))
    (tmp_path / "a.gz").write_bytes(gzip.compress(data))
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        tar.add(tmp_path / "a", "a")
    for mode in ("r", "r|"):
        with tarfile.open(tmp_path / "a.tar", mode) as tar:
            assert np.array_equal(load_image(tar.extractfile(tar.next())), load_image(data))
    with gzip.open(tmp_path / "a.gz") as file:
        assert np.array_equal(load_image(file), load_image(data))


def test_the_members_of_one_tar_are_read_in_turn(front):
    class Slow(io.BytesIO):
        def read(self, count=-1):
            time.sleep(0.002)  # so that another thread's seek comes between this one's seek and its read
            return super().read(count)

    pictures, content = [np.roll(photo(40, 40), number, 0) for number in range(8)], Slow()
    with tarfile.open(fileobj=content, mode="w") as tar:
        for data in (saved(picture, "BMP") for picture in pictures):
            member = tarfile.TarInfo("a")
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    content.seek(0)
    with tarfile.open(fileobj=content) as tar:
        found = front("llava-odd").encode_image(list(map(tar.extractfile, tar)))
    pairs = zip(found, front("llava-odd").encode_image(pictures), strict=True)
    assert all(torch.allclose(a.tensor, b.tensor, atol=1e-4) for a, b in pairs)


def test_an_upload_that_must_be_awaited_is_refused():
    class Upload:
        async def read(self):
            return saved(RGB, "PNG")

    with pytest.raises(MediaError, match="await"):
        load_image(Upload())


def test_a_list_may_name_one_open_file_many_times(front):
    data = saved(photo(300, 300), "JPEG")
    embeddings = front("llava-odd").encode_image([io.BytesIO(data)] * 6 + [Image.open(io.BytesIO(data))] * 6)
    assert all(torch.allclose(embedding.tensor, embeddings[0].tensor, atol=1e-4) for embedding in embeddings)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP", "GIF", "AVIF"])
def test_pillows_global_limit_is_neither_applied_nor_changed(monkeypatch, format):
    data = saved(RGB, format)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert load_image(data).shape == RGB.shape
    assert Image.MAX_IMAGE_PIXELS == 10
    with pytest.raises(Image.DecompressionBombError):
        Image.open(io.BytesIO(data))


def test_other_threads_keep_pillows_limit_while_we_read(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    with our_limit(), ThreadPoolExecutor() as pool, pytest.raises(Image.DecompressionBombError):
        pool.submit(Image.open, io.BytesIO(saved(RGB, "JPEG"))).result()


def test_reading_heic_registers_nothing_with_pillow(monkeypatch):
    monkeypatch.delitem(Image.OPEN, "HEIF", raising=False)
    assert close(load_image(heic(RGB)), RGB, 3) and "HEIF" not in Image.OPEN


def test_pillow_is_left_as_it_was_and_may_rename_its_check(monkeypatch):
    data = saved(RGB, "PNG")
    assert load_image(data).shape == RGB.shape and Image._decompression_bomb_check.__module__ == "PIL.Image"
    monkeypatch.delattr(Image, "_decompression_bomb_check")
    assert load_image(data).shape == RGB.shape and not hasattr(Image, "_decompression_bomb_check")
