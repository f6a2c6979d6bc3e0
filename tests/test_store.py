"""Bulk jobs, and the stores that they write."""

import json
import os
import pickle
import shutil
import sqlite3
import subprocess
import sys
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch.utils.data import DataLoader

import mmproj
from mmproj import StoreError
from mmproj.jobs import job
from mmproj.store.index import checksum_of
from mmproj.store.manifest import Manifest
from tests.datasets import SMALL, assert_holds, flip, picture, shards, write_pictures
from tests.samples import chord, encoded_video, error, numbered_frames, saved, voice
from tests.test_audio import written


def test_a_mixed_folder(front, tmp_path, out):
    ours, folder = front("gemma4_unified"), tmp_path / "in"
    film = encoded_video(numbered_frames(6), sound=chord(48_000))
    good = {
        "a.jpg": ("image", saved(picture(1), "PNG")),
        "deep/er/clip": ("audio", written(voice(5000), 16_000)),
        "film.mp4": ("video", film),
    }
    others = {"a.txt": b"a caption", ".hidden.png": b"x", "._a.jpg": b"x", "Thumbs.db": b"x", "__MACOSX/b.png": b"x"}
    bad = {"empty.png": b"", "page.jpg": b"<html>", "cut.png": good["a.jpg"][1][:200]}
    for name, data in ({name: data for name, (_, data) in good.items()} | others | bad).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    os.mkfifo(folder / "pipe.wav")
    (folder / "loop").symlink_to(folder)

    summary, store = mmproj.embed(ours, [folder, folder / "a.jpg", tmp_path / "gone.png"], out), mmproj.open_store(out)
    assert (summary.encoded, summary.failed, summary.passed_over) == (3, 4, 1)
    assert list(store) == sorted(str(folder / name) for name in good)
    for name, (modality, data) in good.items():
        stored, wanted = store[folder / name], ours.encode(modality, data)
        assert torch.equal(stored.tensor, wanted.tensor) and vars(stored) | {"tensor": 0} == vars(wanted) | {
            "tensor": 0
        }
    causes = {Path(key).name: cause.split(":")[0].split(",")[0] for key, cause in store.failures.items()}
    assert causes == {
        "empty.png": "empty file",
        "page.jpg": "not an image",
        "cut.png": "truncated",
        "gone.png": "missing",
    }
    estimate = mmproj.estimate(ours.checkpoint.files.name, folder, device="cpu")
    tokens = summary.tokens + len(store[folder / "a.jpg"])  # the cut file's header is whole
    assert estimate == (4, tokens, tokens * 48 * 4, 2)

    assert mmproj.embed(ours, folder / "film.mp4", out, only="audio").encoded == 1
    assert store[folder / "film.mp4"].modality == "audio"


def test_pairs_from_python(front, tmp_path, out):
    ours, clip = front("gemma4_unified"), voice(3000)
    (tmp_path / "a").write_bytes(png := saved(picture(0), "PNG"))
    pairs = {0: picture(0), "path": tmp_path / "a", "row": {"bytes": png, "path": "x.png"}, "none": None}
    pairs |= {
        "clip": (clip, 16_000),
        "decoded": {"array": clip, "sampling_rate": 16_000},
        "film": (numbered_frames(2), 5),
    }
    summary = mmproj.embed(ours, iter([*pairs.items(), (0, picture(1))]), out)
    store = mmproj.open_store(out)
    assert {key: store[key].modality[0] for key in store} == {
        "0": "i",
        "path": "i",
        "row": "i",
        "clip": "a",
        "decoded": "a",
        "film": "v",
    }
    assert (summary.encoded, summary.duplicates, set(store.failures)) == (4, 2, {"none", "0 (again)"})
    assert torch.equal(store[0].tensor, store["path"].tensor)
    assert mmproj.embed(ours, pairs, out).unchanged == 6


def test_a_key_can_be_found_again(front, out):
    mmproj.embed(front("llava-odd"), zip(torch.arange(2), map(picture, range(2)), strict=True), out)
    assert list(store := mmproj.open_store(out)) == ["0", "1"] and torch.tensor(1) in store
    with pytest.raises(mmproj.MediaError, match="a key and then its media"):
        mmproj.embed(front("llava-odd"), [(Image.fromarray(picture(0)), "cat")], out)


@pytest.mark.parametrize(
    "spell",
    [
        lambda lines: "\n".join(lines).encode(),
        lambda lines: ("\r\n".join(lines) + "\r\n\r\n").encode("utf-8-sig"),
        lambda lines: "\r\n".join(f'"{line}" '.replace("/", "\\") for line in lines).encode("utf-16"),
        lambda lines: "\r".join(f"./{line}" for line in lines).encode(),
    ],
)
def test_a_list_of_paths(front, tmp_path, out, monkeypatch, spell):
    monkeypatch.chdir(tmp_path)
    pictures = write_pictures(Path("été 写真"), 3)
    Path("list.txt").write_bytes(spell(list(pictures)))
    mmproj.embed(front(SMALL), "list.txt", out)
    assert_holds(out, front(SMALL), pictures)


def test_keys_do_not_depend_on_the_locale(tiny, front, tmp_path, out):
    pictures = write_pictures(tmp_path / "été 写真", 2)
    (tmp_path / "list.txt").write_text("\n".join(pictures), "utf-8")
    job = "import sys, mmproj; mmproj.embed(mmproj.load(sys.argv[1], device='cpu', dtype='float32'), *sys.argv[2:])"
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    subprocess.run([sys.executable, "-c", job, tiny(SMALL), tmp_path / "list.txt", out], env=ascii_only, check=True)
    assert_holds(out, front(SMALL), pictures)


@pytest.mark.parametrize("suffix", ["tar", "tar.gz"])
def test_webdataset_shards(front, tmp_path, out, suffix):
    pictures, path = write_pictures(tmp_path / "in", 40), tmp_path / f"000.{suffix}"
    (tmp_path / "in/0.json").write_text("{}")
    with tarfile.open(path, "w:gz" if "gz" in suffix else "w") as archive:
        archive.add(tmp_path / "in", ".")
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) // 2 + 700])
    first = mmproj.embed(front(SMALL), path, out)
    assert first.encoded > 5 and "to its end" in mmproj.open_store(out).failures[str(path)]
    path.write_bytes(whole)
    assert mmproj.embed(front(SMALL), path, out)[:5] == (40 - first.encoded, 0, first.encoded, 0, 1)
    assert_holds(out, front(SMALL), {f"{path}/{Path(key).name}": value for key, value in pictures.items()})
    assert mmproj.open_store(out).failures == {}


def test_inputs_are_streamed(front, out, monkeypatch):
    taken, recorded, record = [], [], job.Job._record
    monkeypatch.setattr(job.Job, "_record", lambda self, task: recorded.append(len(taken)) or record(self, task))
    mmproj.embed(front(SMALL), (taken.append(n) or (n, picture(n)) for n in range(300)), out, batch_tokens=50)
    assert max(ahead - done for done, ahead in enumerate(recorded)) < 60


def test_a_rerun_does_only_what_is_missing_failed_or_changed(front, filled, tmp_path, out):
    ours, folder, before = front(SMALL), tmp_path / "in", shards(out)
    assert mmproj.embed(ours, folder, out).unchanged == 12 and shards(out) == before

    times = (folder / "0.png").stat()
    (folder / "0.png").write_bytes(saved(picture(70), "PNG"))
    os.utime(folder / "0.png", ns=(times.st_atime_ns, times.st_mtime_ns))
    (folder / "1.png").touch()
    shutil.copy(folder / "2.png", folder / "copy.png")
    (folder / "3.png").write_bytes(b"broken")
    assert mmproj.embed(ours, folder, out)[:4] == (1, 1, 10, 1)
    filled |= {str(folder / "0.png"): picture(70), str(folder / "copy.png"): picture(2)}
    with pytest.raises(KeyError, match="failed: not an image"):
        mmproj.open_store(out)[folder / "3.png"]

    (folder / "3.png").write_bytes(saved(picture(3), "BMP"))
    assert mmproj.embed(ours, folder, out)[:4] == (1, 0, 12, 0)
    assert_holds(out, ours, filled)
    (out / "index.sqlite").unlink()
    assert_holds(out, ours, filled)


def test_identical_content_is_encoded_and_stored_once(front, out):
    assert mmproj.embed(front(SMALL), [(n, picture(n % 2)) for n in range(50)], out)[:2] == (2, 48)
    assert sum(len(load_file(shard).get("image", ())) for shard in shards(out)) == 2 * 25
    assert_holds(out, front(SMALL), {str(n): picture(n % 2) for n in range(50)})


def test_a_result_that_is_not_finite_fails_alone_with_its_twins(front, out, monkeypatch):
    pipeline = front(SMALL).pipeline("image")
    run = pipeline.run

    def poisoned(items, budget):
        return (
            e.map(lambda t: t / 0) if not i.cut.read()[0].any() else e
            for i, e in zip(items, run(items, budget), strict=True)
        )

    monkeypatch.setattr(pipeline, "run", poisoned)
    mmproj.embed(front(SMALL), enumerate([picture(0), picture(0) * 0, picture(2), picture(0) * 0]), out)
    monkeypatch.undo()
    assert set(mmproj.open_store(out).failures) == {"1", "3"}
    assert_holds(out, front(SMALL), {"0": picture(0), "2": picture(2)})


@pytest.mark.parametrize(("name", "room", "failed"), [(SMALL, 3, 0), ("idefics3", 1, 0), (SMALL, 0, 20)])
def test_running_out_of_memory_shrinks_the_batch(front, out, monkeypatch, name, room, failed):
    plan, batches = front(name).pipeline("image").plan, []
    outputs = plan.outputs

    def cramped(media, sizes):
        batches.append(len(sizes))
        if len(sizes) > room:
            raise torch.OutOfMemoryError
        return outputs(media, sizes)

    monkeypatch.setattr(plan, "outputs", cramped)
    assert mmproj.embed(front(name), [(n, picture(n)) for n in range(20)], out).failed == failed
    monkeypatch.undo()
    assert max(batches) > room
    assert_holds(out, front(name), {str(n): picture(n) for n in range(20 - failed)})


@pytest.mark.parametrize(
    ("name", "options", "difference"),
    [
        ("qwen2_5_vl", {}, "made with the weights and settings of .*qwen2_vl"),
        ("qwen2_vl", {"max_pixels": 5000}, "image.max_pixels is 150000 there and 5000 here"),
        ("qwen2_vl", {"dtype": "bfloat16"}, "dtype is 'float32' there and 'bfloat16' here"),
        ("qwen2_vl", {"storage": "int8"}, "storage is 'exact' there and 'int8' here"),
    ],
)
def test_another_model_or_other_settings_are_refused(tiny, out, tmp_path, name, options, difference):
    mmproj.embed(tiny("qwen2_vl"), [(0, picture(0))], out)
    with pytest.raises(StoreError, match=difference):
        mmproj.embed(tiny(name), [(1, picture(1))], out, **options)
    assert mmproj.embed(shutil.copytree(tiny("qwen2_vl"), tmp_path / "moved"), [(1, picture(1))], out).encoded == 1


@pytest.mark.parametrize("file", ["notes.txt", "store.json"])
def test_a_folder_that_is_not_a_store_is_left_alone(front, out, file):
    out.mkdir()
    (out / file).write_text("{}")
    with pytest.raises(StoreError, match="not a store"):
        mmproj.embed(front(SMALL), [(0, picture(0))], out)
    assert [(path.name, path.read_text()) for path in out.iterdir()] == [(file, "{}")]


def test_a_later_format_is_refused(filled, out):
    (out / "store.json").write_text(json.dumps(json.loads((out / "store.json").read_text()) | {"version": 3}))
    with pytest.raises(StoreError, match="format version 3; upgrade mmproj"):
        mmproj.open_store(out)


def test_the_store_may_lie_among_its_inputs(front, tmp_path):
    pictures = write_pictures(tmp_path, 3)
    for _ in range(2):
        assert mmproj.embed(front(SMALL), tmp_path, tmp_path / "out").passed_over == 0
    assert_holds(tmp_path / "out", front(SMALL), pictures)


def test_the_documented_format_needs_only_safetensors(filled, out):
    tensors = load_file(shards(out)[0])
    records = json.loads(bytes(tensors["records"].numpy()))
    entry, contents = records["entries"][1], {content["id"]: content for content in records["contents"]}
    content = contents[entry["content"]]
    assert tensors[content["modality"]][content["start"] :][: content["tokens"]].equal(
        mmproj.open_store(out)[entry["key"]].tensor
    )


@pytest.mark.parametrize("storage", ["exact", "int8"])
def test_stored_embeddings_go_straight_into_prompts(front, out, storage):
    ours, film = front("qwen3_vl", "bfloat16"), (numbered_frames(5), 2)
    mmproj.embed(ours, [("film", film)], out, storage=storage)
    stored, wanted = mmproj.open_store(out)["film"], ours.encode_video(film)
    errors = list(map(error, (stored.tensor, *stored.deepstack), (wanted.tensor, *wanted.deepstack)))
    assert (stored.tensor.dtype, len(errors)) == (torch.bfloat16, 3) and max(errors) <= (
        1e-2 if storage == "int8" else 0
    )
    assert load_file(shards(out)[0])["video"].itemsize == (1 if storage == "int8" else 2)
    prompts = (ours.prepare([{"role": "user", "content": [each]}]) for each in (stored, wanted))
    assert torch.equal(*(prompt.input_ids for prompt in prompts))


@pytest.mark.parametrize(
    ("damage", "lost"),
    [
        (lambda path: flip(path, 5000), 1),
        (lambda path: flip(path, -30), 1),
        (lambda path: flip(path, 12), 0),
        (lambda path: flip(path, 600), 0),
        (lambda path: os.truncate(path, path.stat().st_size - 6000), 2),
        (lambda path: os.truncate(path, 900), 4),
        (Path.unlink, 4),
    ],
)
def test_a_damaged_shard_is_named_and_only_its_damaged_items_are_redone(front, filled, tmp_path, out, damage, lost):
    damage(shard := shards(out)[1])
    assert list(mmproj.open_store(out).verify().damaged) == [shard.name]
    summary = mmproj.embed(front(SMALL), tmp_path / "in", out)
    assert (summary.encoded, summary.unchanged, summary.damaged_shards) == (lost, 12 - lost, [shard.name])
    assert_holds(out, front(SMALL), filled)


def test_damaged_rows_are_never_returned(filled, out):
    flip(shard := shards(out)[0], 5000)
    with pytest.raises(StoreError, match=f"shard {shard.name} is damaged"):
        list(mmproj.open_store(out).values())


def test_rot_that_verify_found_is_redone_though_the_file_looks_untouched(front, filled, tmp_path, out):
    flip(shard := shards(out)[0], 5000)
    with sqlite3.connect(out / "index.sqlite") as index:
        index.execute(
            "UPDATE shards SET verified = ? WHERE name = ?", (mmproj.plumbing.files.stamp_of(shard), shard.name)
        )
    replace(Manifest.read(out), index=checksum_of(out / "index.sqlite")).write(out)
    assert mmproj.embed(front(SMALL), tmp_path / "in", out).encoded == 0
    mmproj.open_store(out).verify()
    assert mmproj.embed(front(SMALL), tmp_path / "in", out).encoded == 1


def test_an_old_version_never_returns_when_the_new_one_is_lost(front, out):
    for number in (0, 1):
        mmproj.embed(front(SMALL), [("key", picture(number))], out)
    shards(out)[1].unlink()
    mmproj.embed(front(SMALL), [], out)
    (out / "index.sqlite").unlink()
    assert "was damaged" in mmproj.open_store(out).failures["key"]


@pytest.mark.parametrize("lose", [Path.unlink, lambda path: path.write_bytes(b"junk" * 999)])
def test_the_index_is_rebuilt_from_the_shards(front, filled, tmp_path, out, lose):
    lose(out / "index.sqlite")
    assert_holds(out, front(SMALL), filled)
    assert mmproj.embed(front(SMALL), tmp_path / "in", out).unchanged == 12


def test_reading_writes_nothing_and_changing_a_result_harms_nothing(filled, out):
    def state():
        return {path: mmproj.plumbing.files.stamp_of(path) for path in (out, *out.rglob("*"))}

    before, store, key = state(), mmproj.open_store(out), next(iter(filled))
    store[key].tensor.zero_()
    assert store[key].tensor.any() and key in store and "other" not in store and store.get("other") is None
    assert state() == before


def test_it_works_in_dataloader_workers(filled, out):
    store = pickle.loads(pickle.dumps(mmproj.open_store(out)))
    loaded = DataLoader(store, batch_size=None, sampler=list(store), num_workers=2)
    assert all(each.tensor.equal(store[key].tensor) for key, each in zip(store, loaded, strict=True))


@pytest.mark.parametrize("storage", ["exact", "int8"])
def test_a_store_of_format_1_opens(storage):
    """These stores were written once and must never be written again. expected.json has their values."""
    folder = Path(__file__).parent / "stores/version-1"
    store, expected = mmproj.open_store(folder / storage), json.loads((folder / "expected.json").read_bytes())
    assert (
        not store.verify().damaged
        and store.failures == expected["failures"]
        and list(store) == sorted(expected["items"])
    )
    for key, item in expected["items"].items():
        levels = torch.stack([store[key].tensor, *store[key].deepstack])
        assert error(levels[:, -1], torch.tensor(item.pop("last rows"))) <= (1e-2 if storage == "int8" else 0)
        assert json.loads(json.dumps({name: getattr(store[key], name) for name in item})) == item
