"""Stores whose files are lost, changed or swapped, and inputs that change under a job."""

import io
import json
import random
import shutil
import tarfile
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence

import mmproj
from mmproj import StoreError
from mmproj.jobs import job
from mmproj.store.index import address_of
from tests.datasets import SMALL, assert_holds, flip, picture, shards, write_pictures
from tests.samples import error, numbered_frames, saved, voice

GOLDEN = Path(__file__).parent / "stores"


@pytest.mark.parametrize("seed", range(12))
def test_a_store_agrees_with_a_dictionary_through_jobs_changes_and_damage(front, tmp_path, out, monkeypatch, seed):
    """`stored` is the last picture that a job saw under each key. `at_risk` are the keys that damage may have cost."""
    monkeypatch.setattr(job, "SHARD_ENTRIES", 3)
    ours, draw, paths = front(SMALL), random.Random(seed), [tmp_path / f"{n}{'.png' * (n % 2)}" for n in range(8)]
    rows = [each.tensor for each in ours.encode_image(list(map(picture, range(10))))]
    on_disk, stored, at_risk = {}, {}, set()

    def run_job():
        chosen = draw.sample(paths, draw.randint(1, 8))
        mmproj.embed(ours, chosen, out)
        for path in (path for path in chosen if path.exists()):
            at_risk.discard(path)
            stored[path] = on_disk[path]
        assert not mmproj.open_store(out).verify().damaged

    def change_input():
        path, number = draw.choice(paths), draw.choice([*range(10), None, "gone"])
        path.unlink(missing_ok=True)
        if number != "gone":
            path.write_bytes(b"junk" if number is None else saved(picture(number), "PNG"))
            on_disk[path] = number

    def damage_shard():
        if not (whole := [path for path in shards(out) if path.stat().st_size]):
            return
        shard, how = draw.choice(whole), draw.choice(["flip", "flip", "cut", "lose"])
        at_risk.update(stored)
        if how == "flip":
            flip(shard, draw.randrange(shard.stat().st_size))
        else:
            shard.write_bytes(
                shard.read_bytes()[: draw.randrange(shard.stat().st_size)]
            ) if how == "cut" else shard.unlink()
        assert shard.name in mmproj.open_store(out).verify().damaged

    def damage_index():
        if (index := out / "index.sqlite").exists():
            index.unlink() if draw.random() < 0.5 else flip(index, draw.randrange(index.stat().st_size))

    for _ in range(12):
        change_input()
    run_job()
    for step in draw.choices([run_job, change_input, damage_shard, damage_index], [3, 4, 2, 1], k=40):
        step()
        store = mmproj.open_store(out)
        assert set(store) <= {str(path) for path, number in stored.items() if number is not None}
        for path in (path for path, number in stored.items() if number is not None):
            try:
                assert error(store[path].tensor, rows[stored[path]]) < 1e-4
            except (KeyError, StoreError):
                assert path in at_risk


@pytest.mark.parametrize("index", ["kept", "deleted"])
def test_verify_finds_any_lost_shard_from_the_shards_alone(filled, out, tmp_path, index):
    for shard in shards(out):
        copy = shutil.copytree(out, tmp_path / shard.stem)
        (copy / "shards" / shard.name).unlink()
        if index == "deleted":
            (copy / "index.sqlite").unlink()
        assert list(mmproj.open_store(copy).verify().damaged) == [shard.name]


def test_a_stale_index_is_neither_served_nor_called_whole(front, out, tmp_path):
    mmproj.embed(front(SMALL), {"a": picture(0)}, out)
    stale = (out / "index.sqlite").read_bytes()
    mmproj.embed(front(SMALL), pictures := {"a": picture(1), "b": picture(2)}, out)
    (out / "index.sqlite").write_bytes(stale)
    store = mmproj.open_store(out)
    assert list(store) == ["a", "b"] and list(store.verify().damaged) == ["index.sqlite"]
    assert mmproj.embed(front(SMALL), pictures, out).unchanged == 2
    assert_holds(out, front(SMALL), pictures)


@pytest.mark.parametrize("lose", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:100])])
def test_old_rows_are_not_served_when_the_new_ones_and_the_index_are_lost(front, out, lose):
    mmproj.embed(front(SMALL), {"changes": picture(0), "stays": picture(1)}, out)
    mmproj.embed(front(SMALL), {"changes": picture(2)}, out)
    lose(shards(out)[-1])
    (out / "index.sqlite").unlink()
    assert list(mmproj.open_store(out)) == ["stays"]
    mmproj.embed(front(SMALL), [], out)
    assert_holds(out, front(SMALL), {"stays": picture(1)})
    assert list(mmproj.open_store(out).failures) == ["changes"]


@pytest.mark.parametrize("lose", [Path.unlink, lambda path: flip(path, 300)])
def test_a_job_restores_the_manifest(front, filled, out, lose):
    lose(out / "store.json")
    with pytest.raises(StoreError, match="running the job again restores"):
        mmproj.open_store(out)
    mmproj.embed(front(SMALL), [], out)
    assert_holds(out, front(SMALL), filled)


def test_lack_of_permission_is_no_damage_and_costs_no_key(front, filled, tmp_path, out, monkeypatch):
    barred, real = {shards(out)[0], tmp_path / "in/0.png"}, Path.open

    def guarded(path, *args, **how):
        if path in barred:
            raise PermissionError(13, "Permission denied")
        return real(path, *args, **how)

    for path in barred:
        path.chmod(0o600)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", guarded)
        assert mmproj.embed(front(SMALL), tmp_path / "in", out)[:] == (0, 0, 12, 0, 0, 0, [])
    assert_holds(out, front(SMALL), filled)


def test_a_reader_that_opens_before_the_index_exists_sees_the_store_grow(front, out):
    mmproj.embed(front(SMALL), [], out)
    (out / "index.sqlite").unlink()
    reader = mmproj.open_store(out)
    mmproj.embed(front(SMALL), {"a": picture(0)}, out)
    assert list(reader) == ["a"] and reader["a"].modality == "image"


def test_another_stores_shard_is_refused(front, filled, out, tmp_path):
    mmproj.embed(front("idefics3"), {"intruder": picture(0)}, tmp_path / "other")
    name = Path(shutil.copy(shards(tmp_path / "other")[0], out / "shards")).name
    (out / "index.sqlite").unlink()
    store = mmproj.open_store(out)
    assert "intruder" not in store and "belongs to another store" in store.verify().damaged[name]
    with pytest.raises(StoreError, match=f"{name} belongs to another store"):
        mmproj.embed(front(SMALL), [], out)


def test_keys_stay_when_their_files_are_gone_but_not_when_they_are_bad(front, tmp_path, out):
    pictures = write_pictures(tmp_path / "in", 4)
    (tmp_path / "in/0.png").rename(bare := tmp_path / "in/bare")
    mmproj.embed(front(SMALL), tmp_path / "in", out)
    (tmp_path / "in/1.png").unlink()
    bare.write_text("now a note")
    for _ in range(2):
        mmproj.embed(front(SMALL), [tmp_path / "in", tmp_path / "in/1.png"], out)
        assert_holds(out, front(SMALL), dict(list(pictures.items())[1:]))
        assert list(mmproj.open_store(out).failures) == [str(bare)]


def test_a_failure_ends_with_its_cause(front, tmp_path, out):
    write_pictures(tmp_path / "in", 1)
    (bad := tmp_path / "in/bad.png").write_bytes(b"")
    mmproj.embed(front(SMALL), [tmp_path / "in", *(("a", picture(n)) for n in range(3))], out)
    assert set(mmproj.open_store(out).failures) == {str(bad), "a (again)", "a (again 2)"}
    bad.unlink()
    mmproj.embed(front(SMALL), [tmp_path / "in", ("a", picture(0))], out)
    assert mmproj.open_store(out).failures == {}


def test_a_store_of_nothing_but_failures_takes_any_model(front, tmp_path, out):
    mmproj.embed(front("idefics3"), tmp_path / "typo", out)
    mmproj.embed(front(SMALL), {"a": picture(0)}, out)
    assert_holds(out, front(SMALL), {"a": picture(0)})
    assert mmproj.open_store(out).failures == {} and mmproj.open_store(out)["a"].fingerprint == front(SMALL).fingerprint


def test_a_file_is_found_under_its_path_as_given(front, tmp_path, out, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_pictures(Path("p"), 1)
    mmproj.embed(front(SMALL), ["./p/0.png", ("key", picture(1))], out)
    store = mmproj.open_store(out)
    assert store["./p/0.png"].tensor.equal(store["p/0.png"].tensor) and "./key" not in store


def test_sqlite_is_given_no_host_for_a_windows_share():
    assert address_of(PureWindowsPath(r"\\server\share\a b?\i")) == "file:////server/share/a%20b%3F/i"
    assert address_of(PureWindowsPath(r"C:\a\i")) == "file:///C:/a/i"


def refilled(kind, folder):
    """Yields 60 pictures, each in the same object."""
    pictures = [picture(7 * number) for number in range(60)]
    if kind in ("GIF", "TIFF"):
        first, *rest = (
            Image.fromarray(each).quantize(255) if kind == "GIF" else Image.fromarray(each) for each in pictures
        )
        yield from ImageSequence.Iterator(Image.open(io.BytesIO(saved(first, kind, save_all=True, append_images=rest))))
        return
    array, file = np.empty_like(pictures[0]), io.BytesIO()
    for each in pictures:
        array[:] = each
        file.seek(0), file.write(data := saved(each, "BMP")), (folder / "temporary").write_bytes(data)
        yield {"array": array, "tensor": torch.from_numpy(array).permute(2, 0, 1), "file": file}.get(
            kind, folder / "temporary"
        )


@pytest.mark.parametrize("kind", ["array", "tensor", "file", "path", "GIF", "TIFF"])
def test_what_a_generator_yielded_is_what_is_stored(front, tmp_path, out, kind):
    mmproj.embed(front(SMALL), enumerate(refilled(kind, tmp_path)), out)
    wanted = (mmproj.load_image(each.copy() if kind.isupper() else each) for each in refilled(kind, tmp_path))
    assert_holds(out, front(SMALL), {str(number): each for number, each in enumerate(wanted)})


def test_a_whole_document_from_a_generator_is_not_taken_for_its_first_page(front, out):
    pages = saved(picture(0), "TIFF", save_all=True, append_images=[Image.fromarray(picture(1))])
    assert mmproj.embed(front(SMALL), ((n, Image.open(io.BytesIO(pages))) for n in range(2)), out).failed == 2


class Column:
    """Like a pandas Series, it holds numbers and shortens them when it is shown."""

    def __init__(self, values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        return self.values

    def __repr__(self):
        return "[0.0, ..., 0.0]"


def test_a_digest_is_of_the_samples_whatever_holds_them(tiny, front, out):
    clips = [(Column(voice(3000, number)), 16_000) for number in range(4)]
    wanted = front("gemma4_unified").encode_audio(clips)
    assert mmproj.embed(front("gemma4_unified"), dict(enumerate(clips)), out).encoded == 4
    cached = mmproj.load(tiny("gemma4_unified"), device="cpu", cache=mmproj.Cache(10**7))
    for results in (mmproj.open_store(out).values(), map(cached.encode_audio, clips)):
        assert max(error(a.tensor, b.tensor) for a, b in zip(results, wanted, strict=True)) < 1e-4


def tar_of(members, mode="w", **how):
    """From names to picture numbers, or to the kind and target of a link."""
    with tarfile.open(fileobj=(file := io.BytesIO()), mode=mode, **how) as archive:
        for name, value in members:
            info, data = tarfile.TarInfo(name), saved(picture(value), "BMP") if isinstance(value, int) else b""
            info.size, (info.type, info.linkname) = len(data), (tarfile.REGTYPE, "") if data else value
            archive.addfile(info, io.BytesIO(data))
    return file.getvalue()


NUMBERED = [(f"{number}.bmp", number) for number in range(20)]


def from_tar(front, folder, name, data):
    """The picture number of each member that is stored, and the names of the failures."""
    (folder / name).write_bytes(data)
    mmproj.embed(front(SMALL), folder / name, folder / "store")
    store, wanted = mmproj.open_store(folder / "store"), front(SMALL).encode_image(list(map(picture, range(20))))
    numbers = {key: [error(store[key].tensor, each.tensor) < 1e-4 for each in wanted].index(True) for key in store}
    return {Path(key).name: number for key, number in numbers.items()}, {Path(key).name for key in store.failures}


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_links_joined_tars_and_repeated_names(front, tmp_path, mode):
    links = [("early.bmp", (tarfile.SYMTYPE, "in/a.bmp")), ("in/a.bmp", 0), ("hard.bmp", (tarfile.LNKTYPE, "in/a.bmp"))]
    second = [("in/a.bmp", 1), ("in/up.bmp", (tarfile.SYMTYPE, "../hard.bmp")), ("out.bmp", (tarfile.SYMTYPE, "/gone"))]
    assert from_tar(front, tmp_path, "a.tar", tar_of(links, mode) + tar_of(second, mode)) == (
        {"early.bmp": 1, "a.bmp": 1, "hard.bmp": 0, "up.bmp": 0},
        {"a.bmp (again)", "out.bmp"},
    )


@pytest.mark.parametrize("start", [6000, 7000, 8704, 20_000])
@pytest.mark.parametrize("length", [4096, None])
def test_zeros_in_a_tar_are_a_failure_and_no_member_is_wrong(front, tmp_path, start, length):
    data = bytearray(tar_of(NUMBERED))
    stop = length and start + length
    data[start:stop] = bytes(len(data[start:stop]))
    stored, failed = from_tar(front, tmp_path, "a.tar", data)
    assert stored.items() <= set(NUMBERED) and "a.tar" in failed and len(stored) >= (17 if length else 1)


@pytest.mark.parametrize("mode", ["w:gz", "w:bz2", "w:xz"])
def test_a_flipped_bit_in_a_compressed_tar_stores_nothing_wrong_and_removes_nothing_good(front, tmp_path, mode):
    flipped = bytearray(whole := tar_of(NUMBERED, mode))
    flipped[len(whole) // 2] ^= 1
    name = f"a.tar.{mode[2:]}"
    stored, failed = from_tar(front, tmp_path, name, flipped)
    assert stored.items() <= set(NUMBERED) and name in failed
    assert from_tar(front, tmp_path, name, whole) == (dict(NUMBERED), set())
    assert len(from_tar(front, tmp_path, name, flipped)[0]) >= 19


def test_media_that_cannot_be_read_are_failures_and_other_files_are_not(front, tmp_path, out):
    media = {"a.tga": saved(picture(0), "TGA"), "nameless": saved(picture(0), "QOI"), "raw.CR3": b"?", "b.7z": b"7z"}
    for name, data in (media | {"a.json": b"{}", "a.npy": b"\x93NUMPY\x01\0" + bytes(99), "notes": b"text"}).items():
        (tmp_path / name).write_bytes(data)
    shutil.make_archive(tmp_path / "photos", "zip", tmp_path, "a.tga")
    assert mmproj.embed(front(SMALL), tmp_path, out).passed_over == 3
    assert {Path(key).name for key in mmproj.open_store(out).failures} == {*media, "photos.zip"}


@pytest.mark.parametrize("storage", ["exact", "int8"])
def test_a_store_of_format_1_resumes(tiny, out, storage):
    old = mmproj.open_store(GOLDEN / "version-1" / storage)
    shutil.copytree(old.folder, out)
    assert mmproj.embed(tiny("qwen3_vl"), {"new": picture(50)}, out, storage=storage, dtype="bfloat16").encoded == 1
    store = mmproj.open_store(out)
    assert json.loads((out / "store.json").read_bytes())["version"] == 2 and not store.verify().damaged
    assert set(store) == {*old, "new"} and all(store[key].tensor.equal(old[key].tensor) for key in old)
    shards(out)[0].unlink()
    (out / "index.sqlite").unlink()
    assert mmproj.open_store(out).verify().damaged


@pytest.mark.parametrize(
    ("name", "inputs", "options"),
    [
        ("whisper", {"clip": (voice(2000), 16_000)}, {"trim_padding": True}),
        ("qwen2_vl-video", {"film": (numbered_frames(6, 30, 30), 30)}, {"video_do_sample_frames": False}),
        ("qwen2_vl-pictures", {"picture": picture(0)}, {}),
    ],
)
def test_a_store_whose_rows_a_new_default_would_change_names_the_option_that_continues_it(
    tiny, out, name, inputs, options
):
    """These were written by release 0.1.0 under its defaults, and must never be written again."""
    shutil.copytree(GOLDEN / "version-1-defaults" / name, out)
    model, before = tiny(name.partition("-")[0]), dict(mmproj.open_store(out))
    for option, value in options.items():
        with pytest.raises(StoreError, match=f"pass {option}={value} to go on"):
            mmproj.embed(model, inputs, out, device="cpu")
    ((key, source),), ours = inputs.items(), mmproj.load(model, device="cpu", **options)
    assert error(ours.encode(before[key].modality, source).tensor, before[key].tensor) < 1e-4
    assert mmproj.embed(ours, inputs, out).unchanged == 1 and not mmproj.open_store(out).verify().damaged
