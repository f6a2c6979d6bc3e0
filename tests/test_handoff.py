"""Prompts handed to transformers' LMs, against the stock pipeline."""

import copy
import json
import shutil

import pytest
import torch
from num2words import num2words
from peft import LoraConfig
from PIL import Image
from safetensors.torch import save_file

import mmproj
from mmproj.builders.families.idefics3 import _in_words
from mmproj.tools.reference import Reference
from tests.samples import error, photo, voice
from tests.stock import DIALECTS, WITH_LM, Stock, conversations, film, part, text
from tests.tiny import TINY

GREEDY = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "suppress_tokens": list(range(265, 512))}


@torch.no_grad()
def logits(model, inputs):
    return model(**inputs).logits[inputs["attention_mask"].bool()]


def alone(stock, messages):
    return logits(stock.model, stock.inputs([messages]))


@pytest.mark.parametrize("name", WITH_LM)
def test_ids_logits_and_greedy_tokens_equal_the_stock_pipelines(front, stock, lm, name):
    for messages in conversations(name):
        prompt, theirs = front(name).prepare(messages), stock(name).inputs([messages])
        assert prompt.input_ids.tolist() == theirs["input_ids"][0].tolist()
        assert error(logits(lm(name), prompt.for_transformers(lm(name))), alone(stock(name), messages)) < 1e-4
        answer = lm(name).generate(**prompt.for_transformers(lm(name)), **GREEDY)[:, len(prompt) :]
        assert answer.tolist() == stock(name).model.generate(**theirs, **GREEDY)[:, len(prompt) :].tolist()


@pytest.mark.parametrize(
    ("name", "side"),
    [(name, "left") for name in DIALECTS]
    + [(name, "right") for name in ("gemma4", "gemma3-odd", "paligemma", "qwen3_vl", "qwen2_audio", "qwen2_5_omni")],
)
def test_a_batch_equals_the_stock_pipelines(front, stock, lm, name, side):
    """Each row is held against the stock pipeline's for it alone: padded clips change some of its own towers."""
    batch = [*conversations(name), [{"role": "user", "content": [text("No media.")]}]]
    ours = mmproj.Batch([front(name).prepare(messages) for messages in batch], side)
    inputs = ours.for_transformers(lm(name))
    assert inputs["attention_mask"][-1, -1] == (side == "left")
    ids = ours.prompts[2].input_ids[None]
    texts = [stock(name).inputs([messages]) for messages in batch[:2]]
    texts.append({"input_ids": ids} | ({"token_type_ids": 0 * ids} if name == "paligemma" else {}))
    with torch.no_grad():
        wanted = torch.cat([stock(name).model(**each).logits[0] for each in texts])
    assert error(logits(lm(name), inputs), wanted) < 1e-4
    if side == "left":
        answers = lm(name).generate(**ours.for_transformers(lm(name)), **GREEDY)[:, -6:]
        assert answers.tolist() == [stock(name).model.generate(**each, **GREEDY)[0, -6:].tolist() for each in texts]


@pytest.mark.parametrize(
    "name",
    ["qwen3_vl", "gemma4_unified", "smolvlm", "qwen2_audio", "glm4v", "minicpmv4_7", "qwen2_5_omni", "granite_speech"],
)
def test_beam_search_equals_the_stock_pipelines(front, stock, lm, name):
    messages = conversations(name)[1]
    ours = lm(name).generate(**front(name).prepare(messages).for_transformers(lm(name)), num_beams=2, **GREEDY)
    assert ours.tolist() == stock(name).model.generate(**stock(name).inputs([messages]), num_beams=2, **GREEDY).tolist()


@pytest.mark.parametrize(
    ("name", "dropped"),
    [
        ("qwen2_vl", ["image_grid_thw", "video_grid_thw"]),
        ("qwen2_5_vl", ["second_per_grid_ts"]),
        ("qwen3_vl", ["image_grid_thw", "video_grid_thw"]),
        ("gemma3-odd", ["token_type_ids"]),
        ("gemma4_unified", ["mm_token_type_ids"]),
        ("gemma4-large", ["mm_token_type_ids"]),
    ],
)
def test_without_positions_or_token_types_the_comparison_fails(front, stock, lm, name, dropped):
    messages = conversations(name)[0]
    inputs = front(name).prepare(messages).for_transformers(lm(name))
    lacking = {key: value for key, value in inputs.items() if key not in dropped}
    assert len(lacking) == len(inputs) - len(dropped)
    assert error(logits(lm(name), lacking), alone(stock(name), messages)) > 1e-3


def test_smolvlm_video(front, stock, lm):
    messages = [{"role": "user", "content": [text("Watch."), part("video", 1), text("What moves?")]}]
    prompt = front("smolvlm").prepare(messages)
    wanted = stock("smolvlm").processor.chat_template
    rendered = stock("smolvlm").processor.apply_chat_template
    stock("smolvlm").processor.apply_chat_template = lambda *args, **how: rendered(*args, chat_template=wanted, **how)
    assert prompt.input_ids.tolist() == stock("smolvlm").inputs([messages])["input_ids"][0].tolist()
    assert (
        error(logits(lm("smolvlm"), prompt.for_transformers(lm("smolvlm"))), alone(stock("smolvlm"), messages)) < 1e-4
    )
    assert [_in_words(count) for count in range(1, 2300)] == [num2words(count) for count in range(1, 2300)]


def test_onevision_takes_videos_of_different_lengths(front, lm):
    ours, model = front("llava_onevision-odd"), lm("llava_onevision-odd")
    prompt = ours.prepare([{"role": "user", "content": [part("video"), part("video", 1), text("Which?")]}])
    with torch.no_grad():
        wanted = model(inputs_embeds=prompt.embedded().inputs_embeds[None]).logits[0]
    assert error(logits(model, prompt.for_transformers(model)), wanted) < 1e-5


@pytest.mark.parametrize("name", ["glm4v", "glm_ocr"])
def test_glm_takes_pictures_beside_video(front, lm, name):
    prompt, model = (
        front(name).prepare([{"role": "user", "content": [part("video"), part("image"), part("video", 1)]}]),
        lm(name),
    )
    embedded = prompt.embedded()
    with torch.no_grad():
        wanted = model(inputs_embeds=embedded.inputs_embeds[None], position_ids=embedded.position_ids[:, None])
    assert error(logits(model, prompt.for_transformers(model)), wanted.logits[0]) < 1e-5


def test_paligemma_learns_its_answers_without_seeing_them(front, stock, lm):
    ours, model = front("paligemma"), lm("paligemma")
    batch = [[*each, {"role": "assistant", "content": [text("Yes, the one.")]}] for each in conversations("paligemma")]
    rows, theirs = [{"messages": each} for each in batch], stock("paligemma").inputs(batch, "right")
    inputs = ours.collator(model=model, answers_only=True)(rows)
    assert all(torch.equal(inputs[key], theirs[key]) for key in ("input_ids", "token_type_ids", "labels"))
    assert model(**inputs).loss.item() == pytest.approx(stock("paligemma").model(**theirs).loss.item(), rel=1e-5)
    with pytest.raises(mmproj.PromptError, match="train it with answers_only=True"):
        ours.collator(model=model)(rows)
    with pytest.raises(mmproj.PromptError, match="one user message and at most one answer"):
        ours.prepare(batch[0] + batch[1])


def test_lighton_is_known_under_mistrals_model_type(tiny, stock, tmp_path):
    folder, messages = shutil.copytree(tiny("lighton_ocr"), tmp_path / "model"), conversations("lighton_ocr")[0]
    config = json.loads((folder / "config.json").read_bytes())
    config |= {"model_type": "mistral3", "architectures": ["LightOnOCRForConditionalGeneration"]}
    (folder / "config.json").write_text(json.dumps(config))
    prompt = mmproj.load(folder, device="cpu").prepare(messages)
    model = type(stock("lighton_ocr").model).from_pretrained(folder)
    assert error(logits(model, prompt.for_transformers(model)), alone(stock("lighton_ocr"), messages)) < 1e-4


@pytest.mark.parametrize("name", ["qwen2_5_omni", "qwen3_omni_moe"])
def test_a_video_is_woven_with_its_sound(tiny, stock, lm, name):
    ours = mmproj.load(tiny(name), device="cpu", use_audio_in_video=True)
    video, sound = film(20, 4.0), {"type": "audio", "audio": (voice(70_000), 16_000)}
    prompt = ours.prepare([{"role": "user", "content": [part("image"), video, sound, text("What is said?")]}])
    assert [len(item.runs) > 2 for item in prompt.items] == [False, True, True]
    assert not prompt.truncated(len(prompt) - 40).items[1:]

    silent = [{"role": "user", "content": [part("image"), video, text("What is said?")]}]
    how = {"audio": [sound["audio"][0]], "load_audio_from_video": True, "audio_from_video_indices": [0]}
    theirs = Stock(tiny(name), type(stock(name).model), **how).inputs([silent]) | {"use_audio_in_video": True}
    assert prompt.input_ids.tolist() == theirs["input_ids"][0].tolist()
    assert error(logits(lm(name), prompt.for_transformers(lm(name))), logits(stock(name).model, theirs)) < 1e-4
    answer = lm(name).generate(**prompt.for_transformers(lm(name)), **GREEDY)
    assert answer.tolist() == stock(name).model.generate(**theirs, **GREEDY).tolist()
    beams = lm(name).generate(**prompt.for_transformers(lm(name)), num_beams=2, **GREEDY)
    assert beams.tolist() == stock(name).model.generate(**theirs, num_beams=2, **GREEDY).tolist()
    with pytest.raises(mmproj.PromptError, match="each video needs its sound as the very next part"):
        ours.prepare(silent)


@pytest.mark.parametrize("name", ["qwen2_5_omni", "qwen3_omni_moe"])
def test_a_thinker_is_found_in_the_whole_model_as_it_is_published(tiny, stock, lm, tmp_path, name):
    folder, messages = shutil.copytree(tiny(name), tmp_path / "model"), conversations(name)[0]
    config = json.loads((folder / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps({"model_type": name, "thinker_config": config}))
    held = {key.removeprefix("model.").replace("language_", ""): x for key, x in stock(name).model.state_dict().items()}
    save_file({f"thinker.{key}": tensor for key, tensor in held.items()}, folder / "model.safetensors")
    prompt = mmproj.load(folder, device="cpu").prepare(messages)
    assert error(logits(lm(name), prompt.for_transformers(lm(name))), alone(stock(name), messages)) < 1e-4
    assert error(prompt.items[0].embedding.tensor, Reference(folder).encode("image", part("image")["image"])[0]) < 1e-4


def test_an_adapter_for_speech_is_published_beside_its_model_and_stays_on(tiny, stock, tmp_path):
    folder, kind = shutil.copytree(tiny("granite_speech"), tmp_path / "model"), type(stock("granite_speech").model)
    model = kind.from_pretrained(folder)
    model.add_adapter(LoraConfig(target_modules=["q_proj", "v_proj"], lora_alpha=64, init_lora_weights=False))
    model.save_pretrained(str(folder))
    theirs, messages = Stock(folder, kind), conversations("granite_speech")[0]
    prompt, inputs = mmproj.load(folder, device="cpu").prepare(messages), theirs.inputs([messages])
    wanted = theirs.model.generate(**inputs, **GREEDY).tolist()
    assert wanted != stock("granite_speech").model.generate(**inputs, **GREEDY).tolist()
    lm = mmproj.drop_tower(theirs.model)
    assert lm.generate(**prompt.for_transformers(lm), **GREEDY).tolist() == wanted


def test_pan_and_scan(tiny, lm):
    options = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 40}
    messages, theirs = conversations("gemma3-odd")[0], Stock(tiny("gemma3-odd"), **options)
    prompt = mmproj.load(tiny("gemma3-odd"), device="cpu", **options).prepare(messages)
    assert [len(item.runs) for item in prompt.items] == [4, 3]
    assert error(logits(lm("gemma3-odd"), prompt.for_transformers(lm("gemma3-odd"))), alone(theirs, messages)) < 1e-4


@pytest.mark.parametrize("name", DIALECTS)
def test_embedded_is_what_the_stock_pipeline_feeds_its_lm(front, stock, name):
    messages, seen, model = conversations(name)[0], {}, stock(name).model
    prompt = front(name).prepare(messages)
    if name.startswith(("qwen3_vl", "qwen3_omni", "minicpmv4_7")):
        with pytest.raises(mmproj.PromptError, match=r"cannot carry this model's deepstack|positions from the prompt"):
            prompt.embedded()
        return
    inner = getattr(model.base_model, "language_model", None) or model.base_model.text_model
    with inner.register_forward_pre_hook(lambda _, args, given: seen.update(given), with_kwargs=True):
        alone(stock(name), messages)
    ours = prompt.embedded()
    assert error(ours.inputs_embeds, seen["inputs_embeds"][0]) < 1e-4
    positions = torch.arange(len(prompt)) if seen.get("position_ids") is None else seen["position_ids"].squeeze(-2)
    assert ours.position_ids.tolist() == positions.tolist()
    assert (ours.per_layer_inputs is None) == (name != "gemma4")
    assert name != "gemma4" or torch.equal(ours.per_layer_inputs, seen["per_layer_inputs"][0])
    if name.startswith(("gemma", "qwen2_vl", "qwen2_5_vl", "qwen3_5")):
        theirs = stock(name).inputs([messages])
        assert ours.token_types.tolist() == theirs.get("mm_token_type_ids", theirs.get("token_type_ids"))[0].tolist()


@pytest.mark.parametrize(
    "name", ["idefics3", "llava-odd", "gemma4", "gemma3-odd", "qwen3_vl", "qwen2_audio", "granite_speech"]
)
def test_a_training_step_from_stored_embeddings(tiny, front, stock, lm, name):
    batch = [[*messages, {"role": "assistant", "content": [text("Yes, the one.")]}] for messages in conversations(name)]
    if name == "granite_speech":  # a clip's padding changes the stock tower's rows
        batch = batch[:1]
    theirs = stock(name).inputs(batch, "right", add_generation_prompt=False)
    placeholders = torch.tensor([getattr(lm(name).config, f"{kind}_token_id") for kind in TINY[name].modalities])
    theirs["labels"] = theirs["input_ids"].masked_fill(
        torch.isin(theirs["input_ids"], placeholders) | (theirs["attention_mask"] == 0), -100
    )

    def stored(part):
        return part if part["type"] == "text" else front(name).encode(part["type"], part[part["type"]])

    rows = [{"messages": [{**m, "content": list(map(stored, m["content"]))} for m in messages]} for messages in batch]
    ours = mmproj.load_prompter(tiny(name)).collator()(rows).for_transformers(lm(name))
    assert torch.equal(ours["labels"], theirs["labels"])
    losses = [model(**inputs).loss for model, inputs in ((lm(name), ours), (stock(name).model, theirs))]
    names = [key for key, _ in lm(name).named_parameters()]
    gradients = (
        torch.autograd.grad(loss, [model.get_parameter(key) for key in names], materialize_grads=True)
        for loss, model in zip(losses, (lm(name), stock(name).model), strict=True)
    )
    assert error(*(loss.detach() for loss in losses)) < 1e-5
    assert error(*(torch.cat([each.flatten() for each in side]) for side in gradients)) < 1e-4


def test_a_prompt_for_another_model_is_refused(front, lm):
    with pytest.raises(mmproj.PromptError, match="a llava model, and not for this idefics3 model"):
        front("llava-odd").prepare(conversations("llava-odd")[1]).for_transformers(lm("idefics3"))


@pytest.mark.hub
def test_smolvlm_answers_as_the_stock_pipeline_does(tmp_path):
    model, size = "HuggingFaceTB/SmolVLM-256M-Instruct", {"longest_edge": 1024}
    ours, theirs = mmproj.load(model, device="cpu", dtype="float32", size=size), Stock(model, size=size)
    lm = mmproj.drop_tower(copy.deepcopy(theirs.model))
    cat, coffee = ({"type": "image", "image": str(tmp_path / f"{name}.jpg")} for name in ("cat", "coffee"))
    Image.fromarray(photo(220, 451, "chelsea")).save(cat["image"])
    Image.fromarray(photo(290, 600, "coffee")).save(coffee["image"])

    messages = [
        {"role": "user", "content": [coffee, text("Describe:\n\n1. the drink,  2. the table.")]},
        {"role": "assistant", "content": [text("Coffee, on wood.")]},
        {"role": "user", "content": [cat, text("What animal is this?")]},
    ]
    prompt, inputs = ours.prepare(messages, files=tmp_path), theirs.inputs([messages])
    assert prompt.input_ids.tolist() == inputs["input_ids"][0].tolist()
    tokens = lm.generate(**prompt.for_transformers(lm), max_new_tokens=12, do_sample=False)
    assert tokens.tolist() == theirs.model.generate(**inputs, max_new_tokens=12, do_sample=False).tolist()
    assert "cat" in theirs.processor.decode(tokens[0, len(prompt) :]).lower()
