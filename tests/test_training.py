"""Trainers, fed from a store, against the stock pipeline fed from pixels."""

import copy
import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers as tf
from peft import LoraConfig, get_peft_model
from torch.utils.data._utils.pin_memory import pin_memory

import mmproj
from tests.samples import error, voice
from tests.stock import conversations
from tests.trainers import STEPS, answered, record, trained

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


# One for each way in which a hand-off differs: by its channels, token types, positions or levels.
FAMILIES = ["gemma4", "gemma4_unified-odd", "gemma3-odd", "idefics3", "llava-odd", "llava_onevision-odd"]
FAMILIES += ["qwen2_5_vl-odd", "qwen3_vl", "glm4v", "qwen2_audio", "voxtral", "qwen2_5_omni"]


def in_two_processes(script, folder, *models):
    """What that function of tests/trainers.py gives for each model, under torchrun."""
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    command = [sys.executable, *torchrun, "-m", "tests.trainers", script, folder, *models]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])
    assert done.returncode == 0, done.stderr[-6000:]
    return torch.load(folder / "results.pt")


def assert_alike(ours, theirs, jittered=None):
    assert ours["losses"] == pytest.approx(theirs["losses"], rel=1e-4) and ours["gradients"]
    for step, (a, b) in enumerate(zip(ours["gradients"], theirs["gradients"], strict=True)):
        assert error(a, b) < (error(jittered["gradients"][step], b) if jittered else 1e-4)


TRAINED = FAMILIES[::2]
"""Those that also run under torchrun, which is slow."""


@pytest.fixture(scope="module")
def steps(tiny, tmp_path_factory):
    models = [f"{name}={tiny(name)}" for name in TRAINED]
    return dict(zip(TRAINED, in_two_processes("with_trainer", tmp_path_factory.mktemp("steps"), *models), strict=True))


@pytest.mark.parametrize("name", TRAINED)
def test_trainer_takes_the_stock_steps(steps, name):
    assert_alike(*steps[name])


@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in ("qwen2_audio", "qwen2_5_omni")])
def test_short_logits_leave_the_loss_as_it_is(front, lm, name):
    model = copy.deepcopy(lm(name))
    whole, short = (
        model(**front(name).collator(model=model, answers_only=True, short_logits=each)(answered(name)))
        for each in (False, True)
    )
    assert short.logits.shape[1] < whole.logits.shape[1] and short.loss.item() == pytest.approx(
        whole.loss.item(), rel=1e-5
    )


def test_a_head_that_cannot_shorten_its_logits_is_refused(front, lm):
    model = copy.deepcopy(lm("qwen2_audio"))
    with pytest.raises(mmproj.PromptError, match="leave short_logits out"):
        model(**front("qwen2_audio").collator(model=model, short_logits=True)(answered("qwen2_audio")))


@pytest.mark.parametrize("name", ["idefics3", "gemma4", "qwen3_vl", "glmasr"])
def test_short_logits_leave_sft_trainers_steps_as_they_are(front, stock, lm, tmp_path, name):
    from trl import SFTConfig, SFTTrainer

    rows = mmproj.precompute(front(name), [{"messages": each} for each in answered(name)] * 2, tmp_path / "store")

    def steps(**options):
        model = copy.deepcopy(lm(name))
        collate = front(name).collator(store=tmp_path / "store", model=model, answers_only=True, **options)
        args = SFTConfig(str(tmp_path), **STEPS, max_length=None)
        return record(SFTTrainer(model, args, collate, rows, processing_class=stock(name).processor))

    assert_alike(steps(short_logits=True), steps())


@pytest.mark.slow
@pytest.mark.hub
def test_smolvlm_takes_the_stock_steps_under_sft_trainer_with_peft(tmp_path):
    ((ours, theirs),) = in_two_processes("with_sft_trainer", tmp_path, SMOLVLM)
    assert_alike(ours, theirs)
    assert (
        mmproj.load_prompter(tmp_path / "0/adapter").fingerprint
        == mmproj.open_store(tmp_path / "0/store").manifest.fingerprint
    )


@pytest.fixture
def ready(tiny, front, stock, out):
    """Rows, a whole model, and its collator."""
    rows = mmproj.precompute(front("qwen3_vl"), [{"messages": each} for each in answered("qwen3_vl")] * 4, out)
    model = copy.deepcopy(stock("qwen3_vl").model)
    return rows, model, mmproj.load_prompter(tiny("qwen3_vl")).collator(store=out, model=model)


def test_batches_are_grouped_by_length(ready, tmp_path):
    rows, model, collate = ready
    args = tf.TrainingArguments(
        tmp_path,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        remove_unused_columns=False,
        train_sampling_strategy="group_by_length",
        use_cpu=True,
    )
    assert all(batch["attention_mask"].all() for batch in tf.Trainer(model, args, collate, rows).get_train_dataloader())


def test_a_batch_can_be_pinned_and_a_collator_travels_without_its_model(ready, monkeypatch):
    rows, model, collate = ready
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    pickled = pickle.dumps(collate)
    assert b"Qwen3VLTextModel" not in pickled
    batch = pin_memory(pickle.loads(pickle.dumps(pickle.loads(pickled)([rows[0], rows[1]]))))
    assert model(**batch).loss == model(**collate([rows[0], rows[1]])).loss


def test_what_a_trainer_would_get_wrong_is_refused(ready, tmp_path):
    rows, model, collate = ready
    for data in (rows, rows.add_column("label", [0] * 8)):
        with pytest.raises((ValueError, mmproj.PromptError), match="remove_unused_columns=False"):
            trained(model, collate, data, tmp_path, remove_unused_columns=True)
    with pytest.raises(mmproj.PromptError, match="adapter on its tower"):
        trained(get_peft_model(copy.deepcopy(model), LoraConfig(target_modules="all-linear")), collate, rows, tmp_path)
    model.base_model._is_replica = True  # as DataParallel marks it
    with pytest.raises(mmproj.PromptError, match="start the script with torchrun"):
        model(**collate([rows[0]]))


@pytest.mark.parametrize("name", ["qwen3_vl", "llava_next-odd", "qwen2_audio"])
def test_a_streamed_batch_whose_media_the_trainer_has_cut_is_refused(front, lm, out, tmp_path, name):
    rows = mmproj.precompute(front(name), [{"messages": each} for each in answered(name)] * 2, out)

    def losses(data, **settings):
        model = copy.deepcopy(lm(name))
        return trained(model, front(name).collator(store=out, model=model), data, tmp_path, **settings)["losses"]

    with pytest.raises(mmproj.PromptError, match="dispatch_batches"):
        losses(rows.to_iterable_dataset())
    streamed = losses(rows.to_iterable_dataset(), accelerator_config={"dispatch_batches": False})
    assert streamed == pytest.approx(losses(rows, train_sampling_strategy="sequential"), rel=1e-5)


def with_adapter(model, folder, **config):
    torch.manual_seed(0)
    adapted = get_peft_model(copy.deepcopy(model), LoraConfig(**{"r": 4, "lora_alpha": 12} | config))
    for parameter in filter(lambda each: each.requires_grad, adapted.parameters()):
        parameter.data += 0.1 * torch.randn_like(parameter)
    adapted.save_pretrained(folder)
    return adapted.eval()


@pytest.mark.parametrize(
    ("name", "config"),
    [
        *((name, {"target_modules": "all-linear"}) for name in [*FAMILIES, "paddleocr_vl"]),
        (
            "llava-odd",
            {"target_modules": ["q_proj", "fc1"], "use_dora": True, "modules_to_save": ["multi_modal_projector"]},
        ),
        (
            "llava-odd",
            {
                "target_modules": ["q_proj", "v_proj"],
                "use_rslora": True,
                "bias": "all",
                "rank_pattern": {"v_proj": 2},
                "alpha_pattern": {"layers.1.self_attn.q_proj": 3},
            },
        ),
        ("idefics3", {"target_modules": ["patch_embedding", "position_embedding", "embed_tokens"]}),
        ("idefics3", {"target_modules": ["fc2"], "lora_bias": True}),
    ],
)
def test_an_adapter_is_merged_into_its_bases_front_end(front, stock, tmp_path, name, config):
    adapted, messages = with_adapter(stock(name).model, tmp_path, **config), conversations(name)[1]
    ours = mmproj.load(tmp_path, device="cpu")
    prompt = ours.prepare(messages)
    assert ours.fingerprint == mmproj.load_prompter(tmp_path).fingerprint != front(name).fingerprint
    with torch.no_grad():
        wanted = adapted(**stock(name).inputs([messages])).logits
        assert error(adapted(**prompt.for_transformers(adapted)).logits, wanted) < 1e-4
        if name == "idefics3":
            assert error(adapted(inputs_embeds=prompt.embedded().inputs_embeds[None]).logits, wanted) < 1e-4
            mmproj.extract(tmp_path, tmp_path / "bundle")
            assert mmproj.load(tmp_path / "bundle").fingerprint == ours.fingerprint


def test_an_adapter_on_the_lm_alone_keeps_the_front_end_and_brings_its_template(front, stock, tmp_path):
    with_adapter(
        stock("llava-odd").model, tmp_path, target_modules=r".*language_model.*q_proj", init_lora_weights="pissa"
    )
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}")
    ours = pickle.loads(pickle.dumps(mmproj.load(tmp_path, device="cpu")))
    assert (
        ours.fingerprint == front("llava-odd").fingerprint
        and len(ours.prepare([{"role": "user", "content": "x"}])) == 2
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"init_lora_weights": "pissa"}, "init_lora_weights is 'pissa'"),
        ({"peft_type": "ADALORA"}, "peft_type is 'ADALORA'"),
        ({"base_model_name_or_path": None}, "see base_model_name_or_path"),
        ({"base_model_name_or_path": "other"}, "belongs to no tensor"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(tiny, stock, tmp_path, change, message):
    with_adapter(stock("llava-odd").model, tmp_path, target_modules=["fc1"])
    change = {key: str(tiny("qwen2_vl")) if value == "other" else value for key, value in change.items()}
    (file := tmp_path / "adapter_config.json").write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(mmproj.CheckpointError, match=message):
        mmproj.load(tmp_path)


def test_whispers_decoder_takes_clips_of_any_length(tiny, front, stock):
    model = tf.WhisperForConditionalGeneration.from_pretrained(tiny("whisper")).eval()
    clips, labels = [voice(1_000_000), voice(9000, 1)], torch.tensor([[5, 6, 7]] * 4)
    windows = [clip[start : start + 480_000] for clip in clips for start in range(0, len(clip), 480_000)]
    features = tf.WhisperFeatureExtractor()(windows, sampling_rate=16_000, return_tensors="pt").input_features
    embeddings = front("whisper").encode_audio([(clip, 16_000) for clip in clips])
    with torch.no_grad():
        ours = model(**mmproj.load_prompter(tiny("whisper")).for_decoder(embeddings, model), labels=labels)
        assert error(ours.logits, model(features, labels=labels).logits) < 1e-4
    trimmed = mmproj.load(tiny("whisper"), trim_padding=True).encode_audio((clips[1], 16_000))
    with pytest.raises(mmproj.PromptError, match="without trim_padding"):
        front("whisper").for_decoder(trimmed, model)
    with pytest.raises(mmproj.PromptError, match="use prepare"):
        front("whisper").for_decoder(embeddings, stock("qwen2_audio").model)
    with pytest.raises(mmproj.PromptError, match="without its encoder"):
        mmproj.drop_tower(model)


@pytest.mark.hub
def test_whisper_transcribes_as_the_stock_pipeline_does():
    name, clip = "openai/whisper-tiny", voice(700_001)
    ours, model = mmproj.load(name, dtype="float32"), tf.WhisperForConditionalGeneration.from_pretrained(name)
    windows = [clip[:480_000], clip[480_000:]]
    features = tf.AutoFeatureExtractor.from_pretrained(name)(
        windows, sampling_rate=16_000, return_tensors="pt", return_attention_mask=True
    )
    keywords = ours.for_decoder(ours.encode_audio((clip, 16_000)), model)
    given, wanted = (model.generate(**x, max_new_tokens=12, return_token_timestamps=True) for x in (keywords, features))
    assert keywords["attention_mask"].equal(features.attention_mask)
    assert all(given[name].equal(wanted[name]) for name in ("sequences", "token_timestamps"))

    # Two times in a row say that a segment was cut at 2 s. Stock would encode on from there, and we would repeat it.
    start = model.generation_config.no_timestamps_token_id + 1
    script = [start, 400, start + 100, start + 100, model.config.eos_token_id]
    how = {
        "return_timestamps": True,
        "language": "en",
        "prefix_allowed_tokens_fn": lambda _, ids: [script[len(ids) - 3]],
    }
    with pytest.raises(mmproj.PromptError, match=r"window 0 end at 2\.00 s"):
        model.generate(**keywords, **how)
    assert model.generate(**keywords, **how, force_unique_generate_call=True)[0, 3:].tolist() == script
