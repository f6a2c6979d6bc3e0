"""The command line."""

import json
from contextlib import suppress
from pathlib import Path

import datasets
import pytest

import mmproj
from mmproj import cli
from mmproj.tools import reference
from tests.datasets import picture, write_pictures
from tests.samples import encoded_video, numbered_frames, saved, voice
from tests.test_audio import written


@pytest.fixture
def run(capsys):
    def run(*args):
        return cli.main(list(map(str, args))), *capsys.readouterr()

    return run


def test_embed_tells_success_from_partial_success_from_failure(run, tiny, tmp_path):
    write_pictures(folder := tmp_path / "in", 3)
    command = "embed", tiny("idefics3"), folder, "--out", tmp_path / "out", "-o", "do_image_splitting=False"
    status, said, complaints = run(*command)
    assert (status, complaints) == (0, "") and said.startswith(
        "3 encoded (507 tokens), 0 duplicate, 0 unchanged, 0 failed"
    )
    (folder / "bad.png").write_bytes(b"")
    status, said, complaints = run(*command)
    assert (status, complaints) == (
        3,
        f"failed: {folder / 'bad.png'}: empty file\n",
    ) and "3 unchanged, 1 failed" in said
    assert run(*command[:2], folder / "bad.png", *command[3:])[0] == 1
    status, said, complaints = run(*command[:-2])
    assert (
        (status, said) == (1, "") and complaints.count("\n") == 1 and "do_image_splitting is False there" in complaints
    )


def test_a_dry_run_writes_nothing(run, tiny, tmp_path):
    write_pictures(tmp_path / "in", 4)
    status, said, _ = run(
        "embed", tiny("llava"), tmp_path / "in", "--out", tmp_path / "a/b", "--dry-run", "--dtype", "bfloat16"
    )
    assert status == 0 and said.startswith("4 items, 2,304 tokens, 221kB of disk") and not (tmp_path / "a").exists()


def test_the_bar_knows_its_end(front, tmp_path, capsys):
    write_pictures(tmp_path / "in", 30)
    mmproj.embed(front("llava"), tmp_path / "in", tmp_path / "out", progress=True)
    assert "30/30 [" in capsys.readouterr().err


def test_verify(run, front, tmp_path):
    mmproj.embed(front("llava-odd"), [(0, picture(0)), (1, b"")], tmp_path)
    status, said, _ = run("verify", tmp_path)
    assert status == 0 and all(fact in said for fact in ("1 image", "25 tokens", "failed: 1: empty file", "all whole"))
    (shard := next(tmp_path.glob("shards/*"))).write_bytes(b"")
    status, said, _ = run("verify", tmp_path)
    assert status == 1 and f"shard {shard.name} is damaged" in said


@pytest.mark.parametrize(("name", "dtype"), [("gemma4", "float32"), ("qwen3_vl", "bfloat16"), ("smolvlm", "float32")])
def test_check_passes_what_is_right_and_fails_what_is_not(run, tiny, front, tmp_path, monkeypatch, name, dtype):
    media = {
        "image": saved(picture(0), "JPEG"),
        "audio": written(voice(9000), 22_050),
        "video": encoded_video(numbered_frames(25)),
    }
    files = [tmp_path / modality for modality in front(name).modalities]
    for file in files:
        file.write_bytes(media[file.name])
    status, said, _ = run("check", tiny(name), *files, "--dtype", dtype, "--device", "cpu")
    assert (status, said.count("ok   error")) == (0, len(files))
    monkeypatch.setattr(reference, "load_image", lambda file: mmproj.load_image(file)[::-1])
    assert run("check", tiny(name), files[0])[0] == 1


def test_a_store_is_kept_from_the_command_line(run, tiny, tmp_path):
    def facts(*command):
        status, said, _ = run(*command, "--json")
        assert status in (0, 3)
        return json.loads(said)

    keys, parts, whole = (
        sorted(write_pictures(tmp_path / "in", 6)),
        [tmp_path / "0", tmp_path / "1"],
        tmp_path / "whole",
    )
    (tmp_path / "in/bad.png").write_bytes(b"")
    job = "embed", tiny("llava-odd"), "--dtype", "bf16", tmp_path / "in"
    assert facts(*job, "--dry-run")["nbytes"] == 6 * 25 * 48 * 2
    assert sum(facts(*job, "--out", part, "--shard", f"{part.name}/2")["encoded"] for part in parts) == 6
    assert (
        facts("merge", *parts, "--out", whole)["items"] == 6 and facts(*job, "--out", whole, "--dry-run")["items"] == 0
    )
    assert facts("keys", *parts) == run("keys", whole)[1].splitlines() == keys
    assert facts("failures", whole) == {str(tmp_path / "in/bad.png"): "empty file"}
    Path(keys[0]).unlink()
    assert facts("prune", whole) == {"gone": keys[:1]} and run("remove", whole, keys[1])[:2] == (0, "1 removed\n")
    assert facts("reclaim", whole)["freed_bytes"] > 0 and facts("verify", whole)["items"] == {"image": 4}
    assert facts("export", whole, "--pooled", "--out", tmp_path / "a.npz")["items"] == 4
    assert facts("models")["smolvlm"]["modalities"] == ["image", "video"]
    assert facts("inspect", tiny("llava-odd"))["modalities"]["image"]["width"] == 48


def test_embed_takes_a_data_set(run, tiny, tmp_path):
    write_pictures(tmp_path / "photos", 2)
    rows = [{"q": "What?", "a": "This.", "pic": name} for name in ("0.png", "gone.png", "1.png", "0.png")]
    (tmp_path / "data").mkdir()
    (file := tmp_path / "data/train.json").write_text(json.dumps(rows))
    how = ["--root", tmp_path / "photos", *(f"--column={each}" for each in ("prompt=q", "completion=a", "image=pic"))]
    assert run("embed", tiny("llava-odd"), file, *how, "--dry-run")[1].startswith("2 items, 50 tokens")
    for data in ([file], ["--dataset", tmp_path / "data"]):
        status, said, complaints = run("embed", tiny("llava-odd"), *data, *how, "--out", tmp_path / "out", "--json")
        assert status == 3 and "left out: row 1: " in complaints and json.loads(said)["left_out"] == [1]
        assert list(datasets.Dataset.from_file(json.loads(said)["rows"])["row_number"]) == [0, 2, 3]


def test_paths_in_a_data_sets_folder_count_from_it(run, tiny, tmp_path, monkeypatch):
    for folder in (tmp_path, tmp_path / "data"):
        write_pictures(folder / "photos", 1)
    (tmp_path / "data/train.jsonl").write_text('{"image": "photos/0.png"}')
    monkeypatch.chdir(tmp_path)
    assert run("embed", tiny("llava-odd"), "--dataset", "data", "--out", "out")[0] == 0
    assert list(mmproj.open_store("out")) == [str(tmp_path / "data/photos/0.png")]


def test_a_subset_is_used_or_refused(run, tiny, tmp_path, capsys):
    for name, count in ("a", 1), ("b", 2):
        write_pictures(tmp_path / name, count)
    job = ["embed", str(tiny("llava-odd")), "--dataset", str(tmp_path), "--dry-run", "--subset", "b"]
    with pytest.raises(SystemExit):
        cli.main(job)
    assert "no subset but default" in capsys.readouterr().err
    subsets = [{"config_name": name, "data_files": f"{name}/*"} for name in "ab"]
    (tmp_path / "README.md").write_text(f"---\nconfigs: {json.dumps(subsets)}\n---\n")
    assert run(*job)[1].startswith("2 items")


def test_a_saved_data_set_gives_its_own_rows_and_not_those_that_map_cached(run, tiny, tmp_path):
    write_pictures(tmp_path, 2)
    rows = datasets.Dataset.from_dict({"image": [str(tmp_path / f"{number}.png") for number in range(2)]})
    datasets.DatasetDict(train=rows, test=rows.select([1])).save_to_disk(saved := tmp_path / "saved")
    datasets.load_from_disk(saved).map(lambda row: row)
    job = "embed", tiny("llava-odd"), "--out", tmp_path / "out", "--json", "--dataset"
    for words, count in ([saved], 2), ([saved, "--split", "test"], 1), ([saved / "test"], 1):
        assert len(datasets.Dataset.from_file(json.loads(run(*job, *words)[1])["rows"])) == count
    assert len(mmproj.precompute(tiny("llava-odd"), saved / "train", tmp_path / "out")) == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--version", "mmproj 0."),
        ("embde", "did you mean embed?"),
        ("embed MODEL x --dryrun", "did you mean --dry-run?"),
        ("embed MODEL x --dtype bfloat", "did you mean bfloat16?"),
        ("embed MODEL x --dry-run -o do_image_spliting=0", "did you mean do_image_splitting?"),
        ("embed MODEL -o size=512 x --dry-run", """-o 'size={"longest_edge": 512}'"""),
        ("embed MODEL --dataset pyproject.toml --dry-run", "give a file as INPUT"),
        ("embed MODEL x", "give --out DIR, or --dry-run"),
        ("embed MODEL x --dry-run --root y", "--root is for a data set"),
    ],
)
def test_a_slip_is_explained(tiny, capsys, words, message):
    with suppress(SystemExit):
        cli.main([str(tiny("idefics3")) if word == "MODEL" else word for word in words.split()])
    assert message in "".join(capsys.readouterr())
