"""Data sets as people lay them out and save them."""

import gzip
import io
import json
import math
import pickle
import shutil
import tarfile
import warnings
from itertools import product
from pathlib import Path

import datasets
import numpy as np
import pyarrow.parquet
import pytest
from PIL import Image

import mmproj
from mmproj import ConfigError, MediaError, PromptError, plots, projectors
from mmproj.jobs import json_files
from tests.datasets import SMALL, picture, write_pictures
from tests.samples import encoded_video, error, numbered_frames, pdf, saved, voice
from tests.test_audio import written

IMAGE = {"type": "image"}


def text(words):
    return {"type": "text", "text": words}


def chat(question, answer="A cat."):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def sharegpt(question, answer="A cat."):
    return [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def same(a, b):
    pairs = zip(a.items, b.items, strict=True)
    return a.input_ids.equal(b.input_ids) and all(
        error(x.embedding.tensor, y.embedding.tensor) < 1e-4 for x, y in pairs
    )


@pytest.fixture
def folder(tmp_path):
    write_pictures(tmp_path / "data/photos", 4)
    return tmp_path / "data"


@pytest.fixture
def precompute(front, folder, out):
    """From rows, which are saved as JSON Lines, to their prompts and the failures."""

    def precompute(data, name=SMALL, **options):
        if isinstance(data, list) and isinstance(data[0], dict):
            (folder / "train.jsonl").write_text(lines(data), "utf-8")
            data = folder / "train.jsonl"
        failures = {}
        rows = mmproj.precompute(front(name), data, out, on_failure=failures.__setitem__, **options)
        prompts = front(name).collator(store=out)(list(rows)).prompts
        assert list(rows["length"]) == list(map(len, prompts))
        return rows, prompts, failures

    return precompute


@pytest.mark.parametrize(
    "row",
    [
        {"messages": chat([IMAGE, text("Café?")], [text("A cat.")]), "images": ["photos/1.png"]},
        {"messages": chat("Café?"), "image": "photos/1.png"},
        {"prompt": chat([IMAGE, text("Café?")])[:1], "completion": chat("")[1:], "image": "./photos/1.png"},
        {"prompt": "<image>Café?", "completion": "A cat.", "image_path": "photos\\1.png"},
        {"id": 7, "conversations": sharegpt("<image>\nCafé?"), "image": "photos/1.png"},
        {"conversations": sharegpt("<image>Café?"), "images": ["photos/1.png"], "videos": []},
        {"conversations": sharegpt("<image>Café?"), "image": "photos/1.png", "video": math.nan, "system": math.nan},
        {
            "messages": [{"role": "Human", "content": "<image>Café?"}, {"role": "gpt", "content": "A cat."}],
            "img": "photos/1.png",
        },
        {"messages": chat("<image>Café?"), "images": [{"bytes": None, "path": "photos/1.png"}], "image_url": "x"},
        {"messages": chat([{"type": "image", "image": "photos/1.png"}, text("Café?")])},
        {"messages": chat([{"type": "image_url", "image_url": {"url": "photos/1.png"}}, text("Café?")])},
    ],
)
def test_every_layout_gives_the_same_prompt(front, precompute, folder, out, row):
    rows, (prompt,), failures = precompute([row])
    assert same(prompt, front(SMALL).prepare(chat([Image.fromarray(picture(1)), "Café?"]), add_generation_prompt=False))
    assert rows[0]["images"] == list(mmproj.open_store(out)) == [str(folder / "photos/1.png")] and not failures
    assert rows[0].get("id") == row.get("id")


ROWS = [
    {"id": "123", "conversations": sharegpt("No picture.", "2020-01-01")},
    {"id": 5, "conversations": sharegpt("Café\u2028?\n<image>"), "image": "photos/1.png", "length": 0.5},
    {"conversations": sharegpt("<image> or <image>", "<video> is a tag."), "image": ["photos/2.png", "photos/1.png"]},
]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", b"\xef\xbb\xbf" + lines(ROWS).replace("\n", "\r\n").encode()),
        ("a.JSONL", ("\n" + lines(ROWS).replace("\n", "\n \n\n")).encode()),
        ("a.json", lines(ROWS).strip().encode("utf-16")),
        ("a[1].json", b"\xef\xbb\xbf\r\n " + json.dumps(ROWS, indent=2).replace("\n", "\r\n").encode()),
        ("a.json", json.dumps(ROWS, ensure_ascii=False).encode("utf-16")),
        ("a.jsonl.gz", gzip.compress(lines(ROWS).encode())),
        ("a.json", "\n".join(json.dumps(row, indent=2) for row in ROWS).encode()),
        ("a.json", (json.dumps(ROWS[:1]) + "\n" + json.dumps(ROWS[1:])[:-1] + ",\n]").encode()),
        (
            "a.json",
            json.dumps([{"id": math.nan} | row | {"image": row.get("image", math.nan)} for row in ROWS]).encode(),
        ),
    ],
    ids=range(9),
)
def test_a_file_as_it_is_really_saved_gives_the_same_rows(precompute, folder, out, name, content):
    clean, prompts, _ = precompute(ROWS)
    assert (list(clean["id"]), list(clean["original_length"])) == (["123", 5, None], [None, 0.5, None])
    assert [len(each.items) for each in prompts] == [0, 1, 2] and len(mmproj.open_store(out)) == 2
    (folder / name).write_bytes(content)
    rows, _, failures = precompute(folder / name)
    assert list(rows) == list(clean) and not failures and len(list(out.glob("rows/*"))) == 1


@pytest.mark.parametrize("chunk", range(1, 12))
def test_an_array_is_read_alike_wherever_its_chunks_end(tmp_path, monkeypatch, chunk):
    monkeypatch.setattr(json_files, "_CHUNK", chunk)
    rows = [{"a": -math.inf, "b" * size: ['"],\\', "😀" * size, 2**70, -1.5e-7, None, False]} for size in range(25)]
    for indent in (None, 1):
        (tmp_path / "a.json").write_text(json.dumps(rows, indent=indent))
        assert list(json_files.json_rows(tmp_path / "a.json")) == rows


def test_a_broken_array_says_where(tmp_path):
    whole = json.dumps([{"a": 1}] * 3, indent=1)
    for content, message in (
        (whole[:-1], "line 11 is not JSON, at its end"),
        (whole.replace("1\n }\n]", "None\n }\n]"), "line 9 is not JSON, at 'None"),
        ("[" * 1_000_000, "line 1 is nested too deeply"),
    ):
        (tmp_path / "a.json").write_text(content)
        with pytest.raises(ValueError, match=message):
            list(json_files.json_rows(tmp_path / "a.json"))


def test_other_columns_keep_their_values(front, folder, out):
    columns = {
        "box": [[0, 0.57], [0.3, 1], []],
        "score": [1, 0.3, None],
        "about": [{"id": 1, "at": [0.57]}, {"id": "a", "at": [0.3]}, None],
        "mixed": [2**63 + 1, {"a": ["b"]}, "1"],
        "ids": [1, 2**62 + 1, None],
        "numbers": [0.5, 2**62 + 1, 1],
        "named": [{"a\0": 1}] * 3,
        "content": [b"\xff", b"", None],
    }
    changed = {"cut": ["a\ud83d", math.nan, "b"], "long": [2**64, None, None], 0: [np.arange(2), (2,), math.nan]}
    data = [
        {"image": "photos/0.png"} | {name: values[at] for name, values in (columns | changed).items()}
        for at in range(3)
    ]
    rows = mmproj.precompute(front(SMALL), data, out, root=folder)
    wanted = columns | {"cut": ["a\\ud83d", None, "b"], "long": [str(2**64), None, None], "0": [[0, 1], [2], None]}
    assert {name: [row[name] for row in rows] for name in wanted} == wanted


def test_floats_in_a_column_of_no_one_type_are_exact(front, folder, out):
    random = np.random.default_rng(0)
    floats = [0.57, -0.3, 1e22, 0.0, *(random.normal(size=500) * 10 ** random.uniform(-30, 30, 500)).tolist()]
    values = [{"at": floats, '"0.3\\': "0.57"}, 0.3, "text"]
    rows = mmproj.precompute(
        front(SMALL), [{"image": "photos/0.png", "any": each} for each in values], out, root=folder
    )
    assert list(rows["any"]) == values


def test_numbers_in_tools_reach_the_prompt_as_they_were_written(front, folder, out, tmp_path):
    template = (
        "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{{ m.get('tool_calls') | tojson }}{% endfor %}"
    )
    model = shutil.copytree(front(SMALL).checkpoint.files.name, tmp_path / "model")
    (model / "chat_template.jinja").write_text(template)
    data = [
        {
            "messages": [chat("Where?")[0], {"role": "assistant", "tool_calls": [{"arguments": {"x": x}}]}],
            "tools": [{"name": "click", "default": x}],
        }
        for x in (0.57, 1, 1e-12, 48.858370123456)
    ]
    rows, prompter = mmproj.precompute(model, data, out), mmproj.load_prompter(model)
    for row, prompt in zip(data, prompter.collator(store=out)(list(rows)).prompts, strict=True):
        assert same(prompt, prompter.prepare(row["messages"], tools=row["tools"], add_generation_prompt=False))
    assert rows[1]["tools"] == data[1]["tools"]


@pytest.mark.parametrize("form", ["dataset", "shuffled", "streaming", "unknown features", "transformed", "parquet"])
def test_the_librarys_data_sets(front, precompute, tmp_path, out, form):
    pictures = [Image.fromarray(picture(number % 2)) for number in range(40)]
    plain = [
        {"pics": [each], "messages": chat([IMAGE, text(f"{n}?")], [text("Yes.")]), "kind": n % 2}
        for n, each in enumerate(pictures)
    ]
    data = datasets.Dataset.from_list(plain).cast_column("kind", datasets.ClassLabel(names=["even", "odd"]))
    data.to_parquet(tmp_path / "a.parquet")
    data = {
        "dataset": data,
        "shuffled": data.select(range(39, -1, -1)).select(range(39, -1, -1)).with_format("torch"),
        "streaming": datasets.IterableDataset.from_parquet(str(tmp_path / "a.parquet")),
        "unknown features": datasets.IterableDataset.from_generator(lambda: iter(plain)),
        "transformed": data.with_transform(lambda batch: batch),
        "parquet": tmp_path / "a.parquet",
    }[form]
    rows, prompts, failures = precompute(data)
    assert len(mmproj.open_store(out)) == 2 and not failures and list(rows["kind"]) == [0, 1] * 20
    assert form in ("unknown features", "transformed") or rows.features["kind"].names == ["even", "odd"]
    for number in (0, 39):
        messages = chat([pictures[number], f"{number}?"], "Yes.")
        assert same(prompts[number], front(SMALL).prepare(messages, add_generation_prompt=False))
    assert mmproj.embed(front(SMALL), data, out)[:3] == (0, 0, 2) and "pics" not in rows.column_names


@pytest.mark.parametrize("form", ["filtered", "mapped", "tar", "grey"])
def test_a_streamed_jpeg_has_the_pixels_that_the_library_shows(front, precompute, tmp_path, form):
    """As Arrow, it would be compressed a second time."""
    jpeg = saved(picture(0), "JPEG", quality=95)
    rows = [{"jpg": {"bytes": jpeg, "path": None}, "messages": chat([IMAGE, text("What?")])}] * 20
    features = datasets.Features({"jpg": datasets.Image(), "messages": datasets.List(datasets.Json())})
    stream = datasets.Dataset.from_list(rows, features).to_iterable_dataset()
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        for number, (suffix, content) in product(range(20), {"jpg": jpeg, "txt": b"A cat."}.items()):
            (tmp_path / "member").write_bytes(content)
            tar.add(tmp_path / "member", f"{number}.{suffix}")
    data = {
        "filtered": lambda: stream.filter(bool),
        "mapped": lambda: stream.map(dict, features=features),
        "tar": lambda: datasets.load_dataset(str(tmp_path), data_files="a.tar", split="train", streaming=True),
        "grey": lambda: stream.cast_column("jpg", datasets.Image(mode="L")),
    }[form]()
    rows = mmproj.precompute(front(SMALL), data, tmp_path / "store")
    (stored,) = mmproj.open_store(tmp_path / "store").values()
    shown = Image.open(io.BytesIO(jpeg)).convert("L" if form == "grey" else "RGB")
    assert len(rows) == 20 and error(stored.tensor, front(SMALL).encode_image(shown).tensor) < 1e-4


@pytest.mark.parametrize("as_data", [lambda rows: rows(), datasets.IterableDataset.from_generator])
@pytest.mark.parametrize("kind", ["array", "picture", "file"])
def test_a_generator_may_fill_the_same_row_again(front, precompute, as_data, kind):
    def rows():
        array, image, file = picture(0).copy(), Image.fromarray(picture(0)), io.BytesIO()
        row = {"messages": chat("What?"), "image": {"array": array, "picture": image, "file": file}[kind]}
        for number in range(12):
            array[:] = np.roll(picture(0), number, 0)
            image.paste(Image.fromarray(array))
            file.seek(0)
            image.save(file, "BMP")
            row["messages"][1]["content"] = str(number)
            yield row

    _, prompts, _ = precompute(as_data(rows))
    wanted = [chat([Image.fromarray(np.roll(picture(0), n, 0)), "What?"], str(n)) for n in range(12)]
    pairs = zip(prompts, wanted, strict=True)
    assert all(same(prompt, front(SMALL).prepare(each, add_generation_prompt=False)) for prompt, each in pairs)


def test_rows_are_left_out_if_their_file_is_written_again_between_them(precompute, folder):
    def rows():
        for number in range(2):
            Image.fromarray(picture(number)).save(folder / "latest.png")
            (folder / "photos/0.png").chmod(0o600 + 0o40 * number)
            yield {"messages": chat("What?"), "image": folder / "latest.png"}
            yield {"messages": chat("What?"), "image": folder / "photos/0.png"}
            for other in range(99):  # enough for the job to be done with the file
                yield {"messages": chat("What?"), "image": np.full((8, 8, 3), other, np.uint8)}
        yield "no row"

    _, _, failures = precompute(rows())
    assert list(failures) == [0, 101, 202] and "changed" in failures[0] and "must be a dict" in failures[202]


def test_rows_may_hold_arrays_for_lists_as_pandas_reads_them(front, precompute, folder, out):
    row = {"messages": chat([IMAGE, text("What?")], [text("A cat.")]), "images": [str(folder / "photos/1.png")]}
    datasets.Dataset.from_list([row | {"audios": []}]).to_parquet(folder / "a.parquet")
    (read,) = pyarrow.parquet.read_table(folder / "a.parquet").to_pandas().to_dict("records")
    rows, (prompt,), _ = precompute((read,))
    assert isinstance(read["messages"], np.ndarray) and same(prompt, precompute([row])[1][0])
    assert same(prompt, front(SMALL).collator(store=out)(list(rows.with_format("numpy"))).prompts[0])
    assert same(
        prompt, front(SMALL).prepare(read["messages"], images=read["images"], files=True, add_generation_prompt=False)
    )


def test_a_prompt_without_a_completion_is_taken_once_it_is_named(precompute):
    row = {
        "prompt": chat("What?")[:1],
        "chosen": chat("")[1:],
        "rejected": chat("", "No.")[1:],
        "image": "photos/0.png",
    }
    with pytest.raises(MediaError, match="'messages': 'prompt'"):
        precompute([row])
    rows, (prompt,), _ = precompute([row], columns={"messages": "prompt"})
    assert len(prompt.items) == 1 and rows[0]["rejected"] == row["rejected"]


def test_bad_rows_are_reported_by_number_and_left_out(front, precompute, folder, out):
    (folder / "cut.png").write_bytes(saved(picture(0), "PNG")[:200])
    good = {"conversations": sharegpt("<image>What?"), "image": "photos/0.png"}
    bad = {
        "missing": good | {"image": "photos/gone.png"},
        "truncated": good | {"image": "cut.png"},
        "1 <image> in its text, for 0 images": good | {"image": None},
        "1 <image> in its text, for 2 images": good | {"image": ["photos/0.png"] * 2},
        "no <image>": good | {"conversations": sharegpt("What?")},
        "must give its image": {"messages": chat([IMAGE, text("What?")])},
        "do not match": {"messages": chat([IMAGE, IMAGE]), "images": ["photos/0.png"]},
        "fetch=True": good | {"image": "https://example.invalid/a.png"},
        "this model takes image": {"messages": chat("<audio>"), "audios": ["a.wav"]},
        "its 'pic' seems to hold media": {"messages": chat("What?"), "pic": "photos/0.png"},
        'no "messages"': {"image": "photos/0.png"},
        "is from 'robot'": {"conversations": [{"from": "robot", "value": "What?"}]},
        "must be a list": {"messages": "What?"},
        "the answer in message 1 is missing": good | {"conversations": sharegpt("<image>What?", None)},
        "would be only text": {"conversations": sharegpt("Picture 1: <img>photos/0.png</img>")},
    }
    (folder / "a.jsonl").write_text(lines([good, *bad.values()]) + '\n{"cut": \n[1]\n' + lines([good]))
    rows, _, failures = precompute(folder / "a.jsonl")
    assert list(rows["row_number"]) == [0, 18] and list(failures) == list(range(1, 18))
    for cause, found in zip([*bad, "line 18 is not JSON", "not a JSON object"], failures.values(), strict=True):
        assert cause in found
    with pytest.warns(UserWarning, match=r"17 of 19 rows are left out:\nrow 1: .*gone\.png: missing"):
        mmproj.precompute(front(SMALL), folder / "a.jsonl", out)
    (folder / "a.jsonl").write_text(lines([good]))
    with warnings.catch_warnings(action="error"):
        mmproj.precompute(front(SMALL), folder / "a.jsonl", out)
    assert not any("#row=" in key for key in mmproj.open_store(out).failures)


def test_columns_and_a_root_can_be_named(front, precompute, folder, out):
    row = {"q": "<image><image>Same?", "a": "No.", "left": "0.png", "right": "1.png", "system": "Be brief."}
    row |= {"messages": chat("Not these."), "image": "2.png"}
    columns = {"prompt": "q", "completion": "a", "images": ["left", "right"]}
    _, (prompt,), _ = precompute([row], columns=columns, root=folder / "photos")
    messages = [
        {"role": "system", "content": "Be brief."},
        *chat([folder / "photos/0.png", folder / "photos/1.png", "Same?"], "No."),
    ]
    assert prompt.labels.equal(front(SMALL).prepare(messages, add_generation_prompt=False, answers_only=True).labels)
    with pytest.raises(MediaError, match=r"no row is left of 1:\nrow 0: .*missing"):
        precompute([row], columns=columns)


def test_a_row_without_its_completion_spoils_no_other(precompute):
    asked = {"prompt": "<image>What?", "image": "photos/0.png"}
    rows, _, failures = precompute([asked, *(asked | {"completion": each} for each in (None, math.nan, "", "A cat."))])
    assert list(rows["row_number"]) == [3, 4] and all("completion" in cause for cause in failures.values())


def test_a_system_prompt_that_is_given_twice_stands_once(precompute):
    messages = [{"role": "system", "content": "Be brief."}, *chat("What?")]
    rows, _, _ = precompute([{"system": "Be brief.", "messages": messages}])
    assert rows[0]["messages"] == messages


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (
            [{"messages": chat("x"), "image": "0.png", "images": ["1.png"]}],
            {},
            "'image' and 'images' could each hold the images",
        ),
        ([{"messages": chat("x"), "conversations": sharegpt("x")}], {}, "could each hold the messages"),
        ([{"photo": Image.new("L", (9, 9)), "mask": Image.new("L", (9, 9))}], {}, "'photo' and 'mask' could each"),
        ([{"messages": chat("x")}], {"columns": {"images": "imgs"}}, "has no column 'imgs', only messages"),
        ([{"messages": chat("x")}], {"columns": {"pictures": "x"}}, "columns has 'pictures'"),
        ([{"messages": chat("x")}], {"root": "nowhere"}, "is no folder"),
        ([{"messages": chat("x")}], {"shard": (0, 2)}, "shard is for embed"),
        (datasets.DatasetDict({"train": datasets.Dataset.from_dict({})}), {}, "give one at a time"),
        ("someone/data-set", {}, "call datasets.load_dataset first"),
    ],
)
def test_what_is_unclear_is_refused(front, out, data, options, message):
    with pytest.raises(ConfigError, match=message):
        mmproj.precompute(front(SMALL), data, out, **options)


@pytest.mark.parametrize("name", ["a.json", "a.parquet", "a.jsonl.gz"])
def test_a_damaged_file_is_named(front, folder, out, name):
    (folder / name).write_text(json.dumps(ROWS)[:-30])
    with pytest.raises(MediaError, match=f"{name} cannot be read to its end"):
        mmproj.precompute(front(SMALL), folder / name, out)


def test_audio_video_and_one_file_as_both(front, precompute, folder):
    (folder / "a.wav").write_bytes(written(voice(9000), 16_000))
    (folder / "a.mp4").write_bytes(encoded_video(numbered_frames(6)))
    (folder / "a.gif").write_bytes(saved(picture(0), "GIF"))
    rows = [
        {"messages": chat("<video><image>and<audio>"), "images": ["a.gif"], "audios": ["a.wav"], "videos": ["a.gif"]},
        {"conversations": sharegpt("<image>\nWhat?"), "video": "a.mp4"},
    ]
    _, prompts, _ = precompute(rows, name := "gemma4_unified-odd")
    gif, wav, mp4 = (folder / f"a.{suffix}" for suffix in ("gif", "wav", "mp4"))
    for prompt, parts in zip(
        prompts, ([{"type": "video", "video": gif}, gif, "and", wav], [mp4, "What?"]), strict=True
    ):
        assert same(prompt, front(name).prepare(chat(parts), add_generation_prompt=False))


def test_pages_and_several_pictures_are_cut_as_a_prompt_cuts_them(front, precompute, folder):
    (folder / "a.pdf").write_bytes(pdf([(200, 0, 0), (0, 200, 0)]))
    groups = [["photos/0.png"], ["photos/0.png", "photos/1.png"], ["a.pdf"]]
    _, prompts, _ = precompute(
        [{"messages": chat("What?"), "images": each} for each in groups], name := "llava_onevision-odd"
    )
    for prompt, files in zip(prompts, groups, strict=True):
        assert same(
            prompt, front(name).prepare(chat([*map(folder.joinpath, files), "What?"]), add_generation_prompt=False)
        )
    assert len(prompts[2].items) == 2


def test_a_data_set_without_conversations(front, out):
    clips = [{"bytes": written(voice(9000, seed), 16_000), "path": "a.wav"} for seed in range(2)]
    data = datasets.Dataset.from_dict({"speech": clips, "text": ["one", "two"]}).cast_column("speech", datasets.Audio())
    rows = mmproj.precompute(front("whisper"), data, out)
    assert [(row["text"], row["length"]) for row in rows] == [("one", 1500), ("two", 1500)]
    wanted = front("whisper").encode_audio(io.BytesIO(clips[1]["bytes"]))
    assert np.allclose(mmproj.open_store(out)[rows[1]["audios"][0]], wanted, atol=1e-4)


def decoded_cell(kind, content=None, path=None, stream=0):
    """What `datasets` gives for audio or video. The real decoders need FFmpeg's shared libraries."""
    return type(f"{kind}Decoder", (), {"_hf_encoded": {"bytes": content, "path": path}, "stream_index": stream})()


@pytest.mark.parametrize("modality", ["image", "audio", "video"])
def test_a_cell_of_a_data_set_is_a_source(tiny, front, precompute, tmp_path, modality):
    contents = saved(picture(0), "PNG"), written(voice(9000), 16_000), encoded_video(numbered_frames(6))
    content, ours = contents[["image", "audio", "video"].index(modality)], front(name := "gemma4_unified-odd")
    (path := tmp_path / "file").write_bytes(content)
    cells = [{"bytes": content, "path": "elsewhere"}, {"bytes": None, "path": str(path)}]
    decoders = [decoded_cell(modality.title(), *cell.values()) for cell in cells if modality != "image"]
    wanted, projector = ours.encode(modality, content), projectors.Projector(tiny(name), modality, projectors.linear(8))
    for cell, found in zip(cells + decoders, ours.encode(modality, cells + decoders), strict=True):
        assert error(found.tensor, wanted.tensor) < 1e-4
        assert mmproj.count_tokens(ours.config, **{modality: cell}) == len(wanted)
        assert np.array_equal(*(getattr(mmproj, f"load_{modality}")(each)[0] for each in (cell, content)))
        assert mmproj.graph_inputs(ours.config, modality, cell)[0].equal(
            mmproj.graph_inputs(ours.config, modality, content)[0]
        )
        assert projector(cell).equal(projector(content))
    assert plots.grid(ours, cells[0]).get_suptitle() == f"{len(wanted)} tokens"
    for cell in decoders:
        assert ours.encode(modality, mmproj.TimeRange(cell, 0, 100)).tensor.equal(wanted.tensor)
        _, (prompt,), _ = precompute(({"messages": chat("What?"), "clip": cell},), name)
        assert same(prompt, ours.prepare(chat([cell, "What?"]), add_generation_prompt=False))
        assert error(prompt.items[0].embedding.tensor, wanted.tensor) < 1e-4


def test_another_track_than_the_main_one_is_refused(front, out):
    cells = [decoded_cell("Audio", written(voice(9000), 16_000), stream=stream) for stream in (0, 1)]
    with pytest.raises(MediaError, match="reads stream 1 of its file, and mmproj would read 0"):
        mmproj.load_audio(cells[1])
    good, refused = front("whisper").encode_audio(cells, return_exceptions=True)
    assert len(good) == 1500 and str(refused).startswith("item 1 (<bytes>): a decoder reads stream 1")
    data = datasets.Dataset.from_dict({"audio": ["a.mkv"]}).cast_column("audio", datasets.Audio(stream_index=2))
    with pytest.raises(ConfigError, match="stream_index would be ignored"):
        mmproj.precompute(front("whisper"), data, out)


def test_a_parquet_column_that_the_library_lacks_is_named(front, folder, out):
    tags = pyarrow.array([[("a", 1)]], pyarrow.map_(pyarrow.string(), pyarrow.int8()))
    pyarrow.parquet.write_table(pyarrow.table({"tags": tags}), folder / "a.parquet")
    with pytest.raises(MediaError, match=r"a\.parquet .*'tags'"):
        mmproj.precompute(front(SMALL), folder / "a.parquet", out)


def test_only_the_completion_is_learnt(front):
    row, ours = {"prompt": [*chat("One?", "Yes."), chat("Two?")[0]], "completion": "No."}, front(SMALL)
    learnt = [
        each.input_ids[each.labels != -100].tolist()
        for each in (
            *ours.collator()([row]).prompts,
            ours.prepare(chat("Two?", "No."), add_generation_prompt=False, answers_only=True),
        )
    ]
    assert learnt[0] == learnt[1]
    assert (ours.collator(answers_only=False)([row]).prompts[0].labels != -100).all()


def test_the_collator_names_what_is_missing(front, precompute, out):
    (row,), _, _ = precompute([{"messages": chat("What?"), "image": "photos/0.png"}])
    collate = pickle.loads(pickle.dumps(front(SMALL).collator(store=out)))
    for lacking in ({}, {"messages": row["messages"]}):
        with pytest.raises(PromptError, match="remove_unused_columns=False"):
            collate([lacking])
    with pytest.raises(PromptError, match="row 0: the store has no embedding for other"):
        collate([row | {"images": ["other"]}])
    with pytest.raises(PromptError, match="row 0: the answer in message 1 is missing"):
        collate([{"messages": chat("What?", None)}])
    with pytest.raises(PromptError, match="store="):
        mmproj.load_prompter(Path(front(SMALL).checkpoint.files.name)).collator()([row])
