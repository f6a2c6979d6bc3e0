"""What makes two embeddings those of one model, and of one store."""

import json
import pickle
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import mmproj
from mmproj import builders
from mmproj.builders import table
from mmproj.encoding.identity import declared_settings, sizing_settings
from mmproj.encoding.recipe import recipes_of
from mmproj.encoding.version1 import settings_read
from mmproj.spec.geometry import View
from mmproj.store.manifest import Manifest
from tests.datasets import picture
from tests.inputs import sources
from tests.tiny import FAMILIES, TINY

GOLDEN = Path(__file__).parent / "stores"
PINNED = json.loads((GOLDEN / "identities.json").read_bytes())
OF_VERSION_1 = json.loads((GOLDEN / "version-1-identities.json").read_bytes())


def asking(embedding):
    return [{"role": "user", "content": [embedding, "What is it?"]}]


def resaved(source, folder, dtype=None, change=lambda files: None):
    shutil.copytree(source, folder)
    tensors = load_file(source / "model.safetensors")
    save_file({name: tensor.to(dtype) for name, tensor in tensors.items()}, folder / "model.safetensors")
    files = {name: json.loads((folder / name).read_bytes()) for name in ("config.json", "processor_config.json")}
    change(files)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize("name", TINY)
def test_an_identity_never_changes(front, name):
    """Users' stores hold these. An entry changes only when its family's revision is raised."""
    assert {"fingerprint": front(name).fingerprint, "settings": front(name).settings} == PINNED[name]


@pytest.mark.parametrize("name", [name for name in FAMILIES if TINY[name].processor])
def test_a_store_outlives_a_fine_tune_of_the_lm(tiny, tmp_path, out, name):
    kind, modality = getattr(transformers, TINY[name].model), TINY[name].modalities[0]
    base, tuned = tmp_path / "base", tmp_path / "tuned"
    shutil.copytree(tiny(name), base)
    kind.from_pretrained(tiny(name), dtype=torch.bfloat16).save_pretrained(base)
    mmproj.embed(base, {"first": sources(modality)[0]}, out, device="cpu", dtype="bfloat16")

    model = kind.from_pretrained(base, dtype=torch.float32)
    model.get_input_embeddings().weight.data += 0.01
    model.save_pretrained(tuned)
    transformers.AutoProcessor.from_pretrained(base).save_pretrained(tuned)
    assert mmproj.load_prompter(tuned).prepare(asking(mmproj.open_store(out)["first"])).items
    assert mmproj.embed(tuned, {"second": sources(modality)[1]}, out, device="cpu").encoded == 1
    assert mmproj.open_store(out)["second"].tensor.dtype == torch.bfloat16


@pytest.mark.parametrize(
    "change",
    [
        lambda files: files["processor_config.json"]["image_processor"].update(image_mean=[0.4, 0.5, 0.5]),
        lambda files: files["config.json"]["vision_config"].update(window_size=56),
        lambda files: files["config.json"]["vision_config"].update(fullatt_block_indexes=[0]),
    ],
)
def test_other_normalisation_or_windows_are_another_model(tiny, front, tmp_path, out, change):
    other = resaved(tiny("qwen2_5_vl"), tmp_path / "other", change=change)
    mmproj.embed(front("qwen2_5_vl"), {"a": picture(0)}, out)
    with pytest.raises(mmproj.StoreError, match="made with the weights and settings of"):
        mmproj.embed(other, {"b": picture(1)}, out, device="cpu")
    with pytest.raises(mmproj.PromptError, match="made by another model"):
        mmproj.load_prompter(other).prepare(asking(mmproj.open_store(out)["a"]))


def test_sizing_separates_stores_and_leaves_the_model_the_same(tiny, front, tmp_path, out):
    def bilinear(files):
        files["processor_config.json"]["image_processor"].update(resample=2)

    other = mmproj.load(resaved(tiny("qwen2_vl"), tmp_path / "other", change=bilinear), device="cpu")
    mmproj.embed(front("qwen2_vl"), {"a": picture(0)}, out)
    with pytest.raises(mmproj.StoreError, match=r"image\.filter is 'bicubic' there and 'bilinear' here"):
        mmproj.embed(other, {"b": picture(1)}, out)
    assert other.prepare(asking(mmproj.open_store(out)["a"])).items
    assert mmproj.embed(tiny("qwen2_vl"), {"b": picture(1)}, out, device="cpu", video_fps=1).encoded == 1


def test_a_new_revision_is_another_model(tiny, front, monkeypatch):
    before = front("llava-odd").fingerprint
    monkeypatch.setattr(table, "FAMILIES", [replace(family, revision=2) for family in table.FAMILIES])
    assert mmproj.load_prompter(tiny("llava-odd")).fingerprint != before


def others(value):
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int | float):
        return [value * 2, value + 1, value // 2]
    if isinstance(value, list):
        return [value[::-1], value[:1], [*others(value[0])[:1], *value[1:]]] if value else []
    return ["relu", "anyres_max_2"]


def with_setting(config, key, value):
    part, _, rest = key.partition(".")
    part, path = (part, rest) if part in ("image", "video", "audio") else ("model", key)
    place = values = json.loads(json.dumps(getattr(config, part).values))
    *sections, last = path.split(".")
    for section in sections:
        place[section] = place = place.get(section) or {}
    place[last] = value
    return replace(config, **{part: replace(getattr(config, part), values=values)})


def cuts(recipe):
    geometry, pictures = recipe.geometry, [View(427, 640), View(1301, 97), View(20, 20), View(3000, 4000)]
    if recipe.modality == "image":
        return list(map(geometry.cut, pictures))
    if recipe.modality == "audio":
        return geometry.rate
    return [list(geometry.pick(frames, 0.1 * frames)) for frames in (3, 40, 9000)], [
        geometry.view(p, 4) for p in pictures
    ]


@pytest.mark.parametrize("name", FAMILIES)
def test_every_setting_that_changes_a_result_is_declared(tiny, name):
    def described(config):
        recipes = recipes_of(config)
        modules = [module for recipe in recipes.values() for module in recipe.modules]
        model = declared_settings(recipes), [module.weights for module in modules]
        return modules, model, [cuts(recipe) for recipe in recipes.values()], sizing_settings(recipes)

    config, changes = mmproj.load_config(tiny(name)), 0
    graphs, model, geometry, sizing = described(config)
    for key, value in settings_read(config, recipes_of).items():
        for other in others(value):
            try:
                new_graphs, new_model, new_geometry, new_sizing = described(with_setting(config, key, other))
            except mmproj.MmprojError:
                continue
            assert new_graphs == graphs or new_model != model or key == "audio.trim_padding", (key, other)
            assert new_geometry == geometry or (new_model, new_sizing) != (model, sizing), (key, other)
            changes += new_model != model
            break
    assert changes


@pytest.mark.parametrize("old", OF_VERSION_1, ids=lambda old: f"{old['model']}-{'-'.join(old['options'])}")
def test_every_family_resumes_what_release_0_1_0_recorded(tiny, out, old):
    """The records were written by that release, and must never be written again."""
    options = dict(old["options"])
    if old["model"] == "whisper":
        options["trim_padding"] = True
    if old["settings"].get("video.do_sample_frames") is False:
        options["video_do_sample_frames"] = False
    ours = mmproj.load(tiny(old["model"]), device="cpu", **options)
    inputs = {modality: sources(modality)[0] for modality in ours.modalities}
    mmproj.embed(ours, inputs | {"bad": b"junk"}, out)
    recorded = replace(Manifest.read(out), fingerprint=old["fingerprint"], settings=old["settings"])

    for key in old["settings"].keys() - {"features"}:
        replace(recorded, settings=old["settings"] | {key: "other"}).write(out)
        with pytest.raises(mmproj.StoreError, match=f"{key} is 'other' there"):
            mmproj.embed(ours, {}, out)
    recorded.write(out)
    if builders.dialect_of(ours.config):
        assert ours.prepare(asking(mmproj.open_store(out)[ours.modalities[0]])).items
    assert mmproj.embed(ours, inputs, out).unchanged == len(inputs)
    assert Manifest.read(out).fingerprint == ours.fingerprint and list(mmproj.open_store(out).failures) == ["bad"]


def test_a_store_of_version_1_goes_into_its_own_models_prompts_alone(tiny, tmp_path):
    def other_mean(files):
        files["processor_config.json"]["image_processor"].update(image_mean=[0.4, 0.5, 0.5])

    store, prompter = mmproj.open_store(GOLDEN / "version-1/exact"), mmproj.load_prompter(tiny("qwen3_vl"))
    for each in (prompter, pickle.loads(pickle.dumps(prompter)), mmproj.load(tiny("qwen3_vl"), max_pixels=9000)):
        assert all(each.prepare(asking(embedding)).items for embedding in store.values())
    wider = resaved(tiny("qwen3_vl"), tmp_path / "wider", torch.float64)
    assert mmproj.load_prompter(wider).prepare(asking(next(iter(store.values())))).items
    others = resaved(tiny("qwen3_vl"), tmp_path / "mean", change=other_mean), tiny("qwen3_vl_moe")
    for other in (*others, resaved(tiny("qwen3_vl"), tmp_path / "rounded", torch.bfloat16)):
        with pytest.raises(mmproj.PromptError, match="made by another model"):
            mmproj.load_prompter(other).prepare(asking(next(iter(store.values()))))
