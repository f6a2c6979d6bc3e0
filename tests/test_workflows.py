"""Every family, from files on disk through what users run: `check`, `extract` and `precompute`."""

import json

import pytest

import mmproj
from mmproj import cli
from tests.samples import encoded_video, error, numbered_frames, photo, saved, voice
from tests.stock import text
from tests.test_audio import written
from tests.tiny import FAMILIES, TINY


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("media")


@pytest.fixture(scope="module")
def files(folder):
    files = {"image": folder / "a.jpg", "video": folder / "b.mp4", "audio": folder / "c.wav"}
    files["image"].write_bytes(saved(photo(90, 140), "JPEG"))
    files["video"].write_bytes(encoded_video(numbered_frames(25)))
    files["audio"].write_bytes(written(voice(9000), 22_050))
    return {modality: str(file) for modality, file in files.items()}


@pytest.mark.parametrize("name", FAMILIES)
def test_check_passes(tiny, files, capsys, name):
    own = [files[modality] for modality in TINY[name].modalities]
    assert cli.main(["check", str(tiny(name)), *own, "--dtype", "float32", "--device", "cpu"]) == 0
    assert capsys.readouterr().out.count("ok   error") == len(own)


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "whisper"])
def test_an_extracted_front_end_precomputes_the_models_own_prompts(tiny, front, folder, files, tmp_path, out, name):
    assert cli.main(["extract", str(tiny(name)), "--out", str(tmp_path / "front")]) == 0
    extracted = mmproj.load(tmp_path / "front", device="cpu")
    assert extracted.fingerprint == front(name).fingerprint
    assert not [key for key in extracted.checkpoint if "language_model" in key or "embed_tokens" in key]

    question = [*({"type": kind, kind: files[kind]} for kind in TINY[name].modalities), text("What is it?")]
    messages = [{"role": "user", "content": question}]
    (tmp_path / "rows.jsonl").write_text(json.dumps({"messages": messages}))
    rows = mmproj.precompute(extracted, tmp_path / "rows.jsonl", out, root=folder)
    (ours,) = mmproj.load_prompter(tiny(name)).collator(store=out)(list(rows)).prompts
    wanted = front(name).prepare(messages, files=folder, add_generation_prompt=False)
    assert ours.input_ids.equal(wanted.input_ids) and list(rows["length"]) == [len(wanted)]
    for a, b in zip(ours.items, wanted.items, strict=True):
        assert max(map(error, a.embedding.levels, b.embedding.levels)) < 1e-4
