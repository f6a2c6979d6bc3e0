"""Splitting a job, joining stores, taking keys out, and exporting."""

import io
import json
import pickle
import random
import shutil
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import torch
from PIL import Image

import mmproj
from mmproj import StoreError
from mmproj.jobs import job
from tests.datasets import SMALL, assert_holds, flip, picture, shards, write_pictures
from tests.inputs import sources
from tests.samples import error, pdf, saved
from tests.test_crashes import exit_code, killed

GOLDEN = Path(__file__).parent / "stores"


@pytest.fixture
def parts(front, tmp_path):
    """Three stores that share thirty pictures and a bad file between them."""
    pictures = write_pictures(tmp_path / "in", 30)
    (tmp_path / "in/bad.png").write_bytes(b"")
    for rank in range(3):
        assert mmproj.embed(front(SMALL), tmp_path / "in", tmp_path / f"part{rank}", shard=(rank, 3)).encoded
    return [tmp_path / f"part{rank}" for rank in range(3)], pictures


def test_shards_merge_into_the_whole_without_a_copy(front, parts, tmp_path, out):
    folders, pictures = parts
    assert sum(len(mmproj.open_store(each)) for each in folders) == 30
    assert list(mmproj.merge(folders, out).failures) == [str(tmp_path / "in/bad.png")]
    assert {path.stat().st_ino for each in folders for path in shards(each)} < {
        path.stat().st_ino for path in shards(out)
    }
    for folder in folders:
        assert not mmproj.open_store(folder).verify().damaged
        shutil.rmtree(folder)
    assert_holds(out, front(SMALL), pictures)
    for lost in ("index.sqlite", "store.json"):
        (out / lost).unlink()
        assert mmproj.embed(front(SMALL), tmp_path / "in", out)[:4] == (0, 0, 30, 1)
    assert_holds(out, front(SMALL), pictures)


def test_shards_may_take_turns_on_one_store(front, parts, tmp_path, out):
    for rank in range(3):
        mmproj.embed(front(SMALL), tmp_path / "in", out, shard=f"{rank}/3")
    assert len(assert_holds(out, front(SMALL), parts[1])) == 30 and len(mmproj.open_store(out).failures) == 1


@pytest.mark.parametrize("shard", ["3/3", "1", "-1/2", "a/b", (0, 0), (0.5, 2), 1])
def test_a_wrong_shard_is_refused(front, out, shard):
    with pytest.raises(mmproj.ConfigError, match="a shard is I/N"):
        mmproj.embed(front(SMALL), [], out, shard=shard)


def test_several_stores_read_as_one(front, parts):
    folders, pictures = parts
    for store in (mmproj.open_store(folders), pickle.loads(pickle.dumps(mmproj.open_store(*folders, folders[0])))):
        assert list(store) == sorted(pictures) and len(store) == 30 and "other" not in store
        assert all(error(store[key].tensor, front(SMALL).encode_image(pictures[key]).tensor) < 1e-4 for key in store)
        with pytest.raises(KeyError, match="failed: empty file"):
            store[next(iter(store.failures))]


def test_rows_in_one_store_go_before_a_failure_or_a_removal_in_another(front, tmp_path, out):
    a, b = tmp_path / "a", tmp_path / "b"
    mmproj.embed(front(SMALL), {"x": picture(0), "y": picture(1), "both": picture(2)}, a)
    for _ in range(2):
        mmproj.embed(front(SMALL), {"x": b"junk", "y": picture(3), "both": picture(2)}, b)
        mmproj.open_store(b).remove("y")
    assert mmproj.open_store(b, a).failures == mmproj.merge([a, b], out).failures == {}
    mmproj.open_store(out).reclaim()
    (out / "index.sqlite").unlink()
    assert_holds(out, front(SMALL), {"x": picture(0), "y": picture(1), "both": picture(2)})


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("llava", {}, "different models"),
        (SMALL, {"storage": "int8"}, "storage is 'exact' in one"),
        (SMALL, {}, "'x' has different"),
    ],
)
def test_stores_that_disagree_are_refused(front, tmp_path, out, model, options, message):
    mmproj.embed(front(SMALL), {"x": picture(0)}, tmp_path / "a")
    mmproj.embed(front(model), {"x": picture(1)}, tmp_path / "b", **options)
    with pytest.raises(StoreError, match=message):
        mmproj.merge([tmp_path / "a", tmp_path / "b"], out)
    with pytest.raises(StoreError, match=message):
        mmproj.open_store(tmp_path / "a", tmp_path / "b")["x"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]


def test_a_damaged_store_or_a_used_folder_is_not_merged(parts, out):
    folders, _ = parts
    with pytest.raises(StoreError, match="is not empty"):
        mmproj.merge(folders[1:], folders[0])
    flip(shards(folders[0])[0], -5)
    with pytest.raises(StoreError, match="is damaged"):
        mmproj.merge(folders, out)
    assert not out.exists()


def test_a_store_of_version_1_can_be_merged_and_kept(tiny, tmp_path, out):
    old = mmproj.open_store(shutil.copytree(GOLDEN / "version-1/exact", tmp_path / "old"))
    store, (first, *others) = mmproj.merge(old.folder, out), old
    store.remove(first)
    assert store.reclaim() > 0 and list(store) == others and not store.verify().damaged
    assert all(torch.equal(store[key].tensor, old[key].tensor) for key in store) and old.manifest.version == 1
    assert mmproj.load_prompter(tiny("qwen3_vl")).prepare([{"role": "user", "content": [store[others[0]]]}]).items


def test_removing_and_reclaiming(front, filled, tmp_path, out):
    store, reader, (first, second, *_) = mmproj.open_store(out), mmproj.open_store(out), filled
    mmproj.embed(front(SMALL), {"twin": Path(first)}, out)
    assert store.reclaim() == 0 and len(reader[second]) == 25
    with pytest.raises(StoreError, match="has no key 'typo'; nothing was removed"):
        store.remove([first, "typo"])
    store.remove([first, Path(second)])
    assert first not in reader and 25 * 48 * 4 <= store.reclaim() < 2 * 25 * 48 * 4
    kept = {"twin": filled[first]} | {key: filled[key] for key in list(filled)[2:]}
    assert all(len(reader[key]) == 25 for key in kept)
    for _ in range(2):
        assert_holds(out, front(SMALL), kept)
        (out / "index.sqlite").unlink(missing_ok=True)
    assert mmproj.embed(front(SMALL), tmp_path / "in", out)[:3] == (1, 1, 10)


def test_a_removed_key_stays_away_if_the_record_of_that_is_lost(filled, out):
    mmproj.open_store(out).remove(key := next(iter(filled)))
    for lost in (shards(out)[-1], out / "index.sqlite"):
        lost.unlink()
    assert key not in mmproj.open_store(out)


def test_pruning_takes_only_what_is_known_to_be_gone(front, tmp_path, out, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_pictures(Path("in"), 4)
    for name in ("kept", "gone"):
        Path(f"in/{name}.pdf").write_bytes(pdf([(0, 0, 0)]))
    shutil.make_archive("in/shard", "tar", "in", "0.png")
    mmproj.embed(front(SMALL), ["in", ("in/named.png", "in/2.png"), ("in/array.png", picture(9))], out)
    store = mmproj.open_store(out)
    assert store.prune() == []
    for name in ("1.png", "gone.pdf"):
        Path("in", name).unlink()
    monkeypatch.chdir("in")
    with pytest.raises(StoreError, match="is this the folder that the job ran in"):
        store.prune()
    monkeypatch.chdir(tmp_path)
    assert store.prune(dry_run=True) == ["in/1.png", "in/gone.pdf#page=1"] and len(store) == 9
    assert len(store.prune()) == 2 and len(store) == 7


@pytest.mark.skipif(sys.platform != "linux", reason="it uses signals as Linux has them")
@pytest.mark.parametrize("command", ["remove", "reclaim", "merge"])
def test_a_kill_at_any_moment_loses_nothing(front, filled, tmp_path, out, command):
    gone, codes, moments = list(filled)[::3], set(), random.Random(0)
    kept = {key: value for key, value in filled.items() if key not in gone}
    if command != "remove":
        mmproj.open_store(out).remove(gone)
    for moment in range(0, 900 if command != "remove" else 360, 60):
        copy, merged = shutil.copytree(out, tmp_path / f"copy{moment}"), tmp_path / f"merged{moment}"
        rest = {"remove": gone, "reclaim": [], "merge": ["--out", merged]}[command]
        codes.add(exit_code(killed, moment + moments.randrange(60), command, copy, *rest))
        for folder in (copy, merged)[: 1 + merged.exists()]:
            assert set(assert_holds(folder, front(SMALL), filled, all_of_them=False)) in (
                {*kept},
                {*filled} if command == "remove" else None,
            )
            mmproj.open_store(folder).reclaim()
            assert {path.name for path in shards(folder)} == set(
                json.loads((folder / "store.json").read_text())["shards"]
            )
            assert_holds(folder, front(SMALL), filled, all_of_them=False)
    assert codes == {-9, 0}


def test_each_page_is_an_item_and_a_document_may_change(front, tmp_path, out, monkeypatch):
    monkeypatch.setattr(job, "SHARD_ENTRIES", 2)
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    Path("in/a.pdf").write_bytes(pdf([(200, 0, 0), (0, 200, 0), (0, 0, 200)]))
    Path("in/b.tif").write_bytes(saved(picture(0), "TIFF", save_all=True, append_images=[Image.fromarray(picture(1))]))
    Path("in/c.tif").write_bytes(saved(picture(2), "TIFF"))
    pages = {f"in/a.pdf#page={each.number}": each for each in mmproj.pages_of(Path("in/a.pdf").read_bytes())}
    others = {"in/b.tif#page=1": picture(0), "in/b.tif#page=2": picture(1), "in/c.tif": picture(2)}
    assert (
        mmproj.estimate(front(SMALL).checkpoint.files.name, "in").items
        == 6
        == mmproj.embed(front(SMALL), "in", out).encoded
    )
    assert_holds(out, front(SMALL), pages | others)
    assert mmproj.embed(front(SMALL), "in", out).unchanged == 6
    Path("in/a.pdf").write_bytes(pdf([(0, 0, 200)]))
    mmproj.embed(front(SMALL), "in", out)
    assert_holds(out, front(SMALL), others | {"in/a.pdf#page=1": pages["in/a.pdf#page=3"]})
    Path("in/a.pdf").write_bytes(b"%PDF-1.4 cut short")
    mmproj.embed(front(SMALL), "in", out)
    assert_holds(out, front(SMALL), others)
    assert list(mmproj.open_store(out).failures) == ["in/a.pdf"]
    assert mmproj.embed(front("whisper"), [Path("in/a.pdf").parent], tmp_path / "clips").passed_over == 1


def test_a_dry_run_counts_what_is_left(tiny, filled, tmp_path, out):
    write_pictures(tmp_path / "in", 15)  # the first twelve are only touched
    assert mmproj.estimate(tiny(SMALL), tmp_path / "in")[:2] == (15, 15 * 25)
    assert mmproj.estimate(tiny(SMALL), tmp_path / "in", out)[:2] == (3, 3 * 25)
    with pytest.raises(StoreError, match="holds other embeddings"):
        mmproj.estimate(tiny("llava"), tmp_path / "in", out)


@pytest.mark.parametrize("pooled", [False, True])
def test_exports_hold_the_stores_values(front, tmp_path, out, pooled):
    mmproj.embed(
        front("qwen3_vl", "bfloat16"), {"b": picture(0), "é": sources("video")[0], "a": sources("image")[0]}, out
    )
    store = mmproj.open_store(out)
    assert store.export(tmp_path / "x.parquet", pooled=pooled) == store.export(tmp_path / "x.npz", pooled=pooled) == 3
    table, arrays = pyarrow.parquet.read_table(tmp_path / "x.parquet").to_pylist(), np.load(tmp_path / "x.npz")
    assert [row["key"] for row in table] == arrays["key"].tolist() == ["a", "b", "é"]
    for at, (row, embedding) in enumerate(zip(table, store.values(), strict=True)):
        wanted = {"embedding": np.asarray(embedding), "deepstack_1": embedding.deepstack[1].float().numpy()}
        for name, values in ({"embedding": wanted["embedding"].mean(0)} if pooled else wanted).items():
            ours = arrays[name][at] if pooled else arrays[name][slice(*arrays["offsets"][at : at + 2])]
            assert np.allclose(ours, values, atol=1e-6) and np.array_equal(ours, np.float32(row[name]))
    assert store.export(tmp_path / "x.npz", only="video") == 1
    for name, only, message in (("x.csv", None, "must end in .parquet or .npz"), ("y.npz", "audio", "no embedding")):
        with pytest.raises(StoreError, match=message):
            store.export(tmp_path / name, only=only)
        assert not (tmp_path / name).exists()


@pytest.mark.parametrize(("name", "modality"), [("qwen3_vl", "video"), ("lfm2_vl-odd", "image"), ("whisper", "audio")])
def test_an_embedding_saves_and_loads(front, tmp_path, name, modality):
    embedding = front(name, "bfloat16").encode(modality, sources(modality)[0])
    embedding.save(tmp_path / "a.safetensors")
    embedding.save(file := io.BytesIO())
    for loaded in map(mmproj.load_embedding, (tmp_path / "a.safetensors", io.BytesIO(file.getvalue()))):
        assert all(
            a.dtype == torch.bfloat16 and torch.equal(a, b)
            for a, b in zip(loaded.levels, embedding.levels, strict=True)
        )
        assert {**vars(loaded), "tensor": 0, "deepstack": 0} == {**vars(embedding), "tensor": 0, "deepstack": 0}
    assert {level.dtype for level in embedding.to("cpu", torch.float16).levels} == {torch.float16}
    assert np.asarray(embedding).tolist() == embedding.numpy().tolist() == embedding.tensor.tolist()
    assert (np.asarray(embedding).dtype, np.array(embedding, np.float64).dtype) == (np.float32, np.float64)
    flip(tmp_path / "a.safetensors", -1)
    for bad, message in (
        (tmp_path / "a.safetensors", "damaged"),
        (tmp_path / "b", "cannot be read"),
        (io.BytesIO(b"junk"), "is not what"),
    ):
        with pytest.raises(StoreError, match=message):
            mmproj.load_embedding(bad)
