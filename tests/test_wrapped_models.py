"""Prompts for models as trainers and servers hold them: adapted, replicated, offloaded, and generating in every way."""

import copy
import json
import shutil
from unittest.mock import Mock

import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file
from torch import distributed, nn
from torch.distributed import fsdp
from transformers.integrations import deepspeed

import mmproj
from mmproj import PromptError
from tests.samples import error
from tests.stock import DIALECTS, conversations
from tests.test_handoff import GREEDY, alone, logits
from tests.tiny import TINY

LISTENERS = ["qwen2_audio", "voxtral", "qwen3_asr"]
SOME = pytest.mark.parametrize("name", ["qwen2_audio", "qwen3_vl", "gemma4"])
LM_LAYERS = r".*language_model.*\.(q_proj|embed_tokens)"


def prompt_of(front, name):
    return front(name).prepare(conversations(name)[1])


@pytest.mark.parametrize("name", [*LISTENERS, "llava-odd"])
@pytest.mark.parametrize(
    "how",
    [{"prompt_lookup_num_tokens": 3}, {"use_cache": False}, {"num_beams": 2}, {"prefill_chunk_size": 16}],
    ids=str,
)
def test_every_way_of_generating_gives_the_stock_logits(front, stock, lm, name, how):
    (message,) = conversations(name)[1]
    messages = [{**message, "content": [*message["content"], {"type": "text", "text": " Is it? Is it? Is"}]}]
    common = GREEDY | {"output_logits": True, "return_dict_in_generate": True}
    ours = lm(name).generate(**front(name).prepare(messages).for_transformers(lm(name)), **common, **how)
    stock_way = {} if "prefill_chunk_size" in how else how  # it cannot cut raw media into chunks
    theirs = stock(name).model.generate(**stock(name).inputs([messages]), **common, **stock_way)
    assert ours.sequences.tolist() == theirs.sequences.tolist()
    assert error(torch.stack(ours.logits), torch.stack(theirs.logits)) < 1e-4


@pytest.mark.parametrize("name", ["qwen2_audio", "voxtral"])
def test_a_later_turn_goes_on_from_the_cache_with_its_own_clip(front, lm, name):
    model, messages = lm(name), conversations(name)[0]
    first, whole = (front(name).prepare(each) for each in (messages[:1], messages))
    common = {"max_new_tokens": 1, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    cache = model.generate(**first.for_transformers(model), **common).cache
    resumed, wanted = (model.generate(**whole.for_transformers(model), **common, **x) for x in ({"cache": cache}, {}))
    assert len(whole.items) == 2 and error(resumed.logits[0], wanted.logits[0]) < 1e-4
    with pytest.raises(PromptError, match="placeholders for"):
        model(**whole.for_transformers(model) | {"input_ids": first.input_ids[None], "attention_mask": None})


@pytest.mark.parametrize("name", LISTENERS)
def test_an_audio_lm_takes_the_texts_embeddings_in_the_place_of_its_ids(front, lm, name):
    inputs = prompt_of(front, name).for_transformers(model := lm(name))
    embedded = inputs | {"input_ids": None, "inputs_embeds": model.get_input_embeddings()(inputs["input_ids"])}
    assert error(logits(model, embedded), logits(model, inputs)) < 1e-6


def test_beams_over_a_batch_of_clips(front, lm):
    model, texts = lm("qwen2_audio"), [*conversations("qwen2_audio"), [{"role": "user", "content": "No media."}]]
    prompts = list(map(front("qwen2_audio").prepare, texts))
    together = model.generate(**mmproj.Batch(prompts).for_transformers(model), num_beams=2, **GREEDY)[:, -6:]
    singly = [
        model.generate(**each.for_transformers(model), num_beams=2, **GREEDY)[0, -6:].tolist() for each in prompts
    ]
    assert together.tolist() == singly


@pytest.mark.parametrize("name", DIALECTS)
def test_every_weight_of_a_tower_is_recognised_in_any_dtype_and_a_changed_one_is_refused(front, stock, name):
    prompt, model = prompt_of(front, name), copy.deepcopy(stock(name).model)
    plans = [plan for modality in front(name).modalities for plan in front(name).pipeline(modality).plans]
    names = {weight for plan in plans for weight in plan.hir.weights if "wqkv" not in weight}  # Kimi's is split
    for each in (model, copy.deepcopy(model).half(), mmproj.drop_tower(copy.deepcopy(model).bfloat16().float())):
        assert prompt.lm.tower.check(each) == len(names)
    key, weight = next((key, p) for key, p in model.named_parameters() if "language" not in key and "text" not in key)
    weight.data *= 1.001
    for each in (model, mmproj.drop_tower(copy.deepcopy(model))):
        with pytest.raises(PromptError, match=f"other weights .*{key} differs"):
            prompt.for_transformers(each)


@pytest.mark.parametrize(
    "config",
    [{"target_modules": ["q_proj"]}, {"target_modules": LM_LAYERS, "modules_to_save": ["multi_modal_projector"]}],
)
def test_an_adapter_on_the_tower_is_refused(front, stock, config):
    model = peft.get_peft_model(copy.deepcopy(stock("llava-odd").model), peft.LoraConfig(**config))
    with pytest.raises(PromptError, match=r"adapter on its tower or projector .* Keep it to the LM"):
        prompt_of(front, "llava-odd").for_transformers(model)


@SOME
def test_a_lora_over_the_token_table(front, stock, name):
    config = peft.LoraConfig(target_modules=LM_LAYERS, init_lora_weights=False)
    model, messages = peft.get_peft_model(copy.deepcopy(stock(name).model), config).eval(), conversations(name)[1]
    wanted = logits(model, stock(name).inputs([messages]))
    assert error(logits(model, prompt_of(front, name).for_transformers(model)), wanted) < 1e-4
    assert error(wanted, alone(stock(name), messages)) > 1e-2


@SOME
def test_a_token_table_that_is_offloaded(tiny, front, stock, tmp_path, name):
    places = {f"model.{child}": "cpu" for child, _ in stock(name).model.model.named_children()}
    places |= {"model.language_model": "disk", "lm_head": "disk"}
    model = getattr(tf, TINY[name].model).from_pretrained(tiny(name), device_map=places, offload_folder=tmp_path)
    assert model.get_input_embeddings().weight.is_meta
    wanted = alone(stock(name), conversations(name)[1])
    assert error(logits(model, prompt_of(front, name).for_transformers(model)), wanted) < 1e-4


@SOME
def test_data_parallel_gives_each_replica_its_own_media(front, lm, name):
    batch = mmproj.Batch([front(name).prepare(messages) for messages in conversations(name)], "right")
    model = nn.DataParallel(copy.deepcopy(lm(name)))
    wanted = logits(lm(name), batch.for_transformers(lm(name)))
    assert error(logits(model, batch.for_transformers(model)), wanted) < 1e-4
    model.device_ids = [0, 1]
    inputs = batch.for_transformers(model)
    shares = [{key: x[row : row + 1] if torch.is_tensor(x) else x for key, x in inputs.items()} for row in range(2)]
    assert error(torch.cat([logits(model.module, share) for share in shares]), wanted) < 1e-4


@pytest.fixture
def mesh(tmp_path):
    distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    yield distributed.init_device_mesh("cpu", (1,))
    distributed.destroy_process_group()


@SOME
def test_ddp_gives_the_same_gradients(front, lm, mesh, name):
    batch, plain = front(name).collator()([conversations(name)[0]]), copy.deepcopy(lm(name))
    wrapped = nn.parallel.DistributedDataParallel(copy.deepcopy(lm(name)))
    for model in (plain, wrapped) * 2:  # a second step fails if some parameter's gradient went unseen
        model(**batch.for_transformers(model)).loss.backward()
    assert error(*(torch.cat([p.grad.flatten() for p in model.parameters()]) for model in (plain, wrapped))) < 1e-5


@SOME
def test_fsdp_may_cast_a_collators_batch(front, lm, mesh, name):
    model = copy.deepcopy(lm(name))
    batch = front(name).collator(model=model)([conversations(name)[0]])
    wanted = model(**batch).loss.item()
    fsdp.fully_shard(model, mesh=mesh, mp_policy=fsdp.MixedPrecisionPolicy(param_dtype=torch.float32))
    assert model(**batch).loss.item() == pytest.approx(wanted, rel=1e-6)


def test_one_ranks_share_of_a_tower_is_not_taken_for_other_weights(front, stock):
    """With one rank the first FSDP does not shard, so this does to a tensor what it would."""
    model = copy.deepcopy(stock("gemma4").model)
    largest = max(model.model.vision_tower.parameters(), key=torch.numel)
    whole = front("gemma4").tower.check(model)
    largest.data = largest.data.flatten().roll(1)
    fsdp._common_utils._set_fsdp_flattened(largest)
    assert front("gemma4").tower.check(model) == whole - 1


@pytest.mark.parametrize("name", ["llava-odd", "smolvlm", "gemma4", "qwen3_vl", "voxtral", "llama4"])
def test_a_model_without_its_tower_saves_a_whole_checkpoint(tiny, lm, tmp_path, name):
    model, wanted = copy.deepcopy(lm(name)), load_file(tiny(name) / "model.safetensors")
    for folder, state in ((tmp_path / "own", None), (tmp_path / "gathered", model.state_dict())):
        model.save_pretrained(folder, state_dict=state)
        saved = load_file(folder / "model.safetensors")
        assert saved.keys() == wanted.keys() and all(saved[key].equal(wanted[key]) for key in wanted)
    assert model.state_dict().keys() == lm(name).state_dict().keys()


def test_saving_goes_on_once_the_first_checkpoint_is_deleted(tiny, tmp_path):
    first = shutil.copytree(tiny("llava-odd"), tmp_path / "0")
    model, wanted = (
        mmproj.drop_tower(tf.AutoModelForImageTextToText.from_pretrained(first)),
        load_file(first / "model.safetensors"),
    )
    for step in (1, 2, 3):
        model.save_pretrained(tmp_path / str(step))
        shutil.rmtree(tmp_path / str(step - 1))
    saved = load_file(tmp_path / "3/model.safetensors")
    assert saved.keys() == wanted.keys() and all(saved[key].equal(wanted[key]) for key in wanted)


def test_a_quantised_model_is_saved_with_its_tower_listed_as_floats(lm, tmp_path):
    model = copy.deepcopy(lm("llava-odd"))
    model.config.quantization_config = given = tf.BitsAndBytesConfig(
        load_in_4bit=True, llm_int8_skip_modules=["lm_head"]
    )
    model.save_pretrained(tmp_path)
    spared = json.loads((tmp_path / "config.json").read_text())["quantization_config"]["llm_int8_skip_modules"]
    assert spared == ["lm_head", "model.multi_modal_projector", "model.vision_tower"]
    assert given.llm_int8_skip_modules == ["lm_head"]


def test_a_classifier_with_a_new_head_saves_without_its_tower(tiny, tmp_path):
    whole = tf.AutoModelForSequenceClassification.from_pretrained(tiny("gemma3-odd"))
    mmproj.drop_tower(copy.deepcopy(whole)).save_pretrained(tmp_path)
    saved = tf.AutoModelForSequenceClassification.from_pretrained(tmp_path).state_dict()
    assert all(saved[key].equal(wanted) for key, wanted in whole.state_dict().items())


def test_under_zero_3_one_rank_reads_the_tower_alone(tiny, lm, tmp_path):
    """If transformers tried to shard the tower, it would miss DeepSpeed here, and with it wait for the other ranks."""
    model, settings = copy.deepcopy(lm("llava-odd")), Mock(is_zero3=lambda: True)
    deepspeed.set_hf_deepspeed_config(settings)
    try:
        model.save_pretrained(tmp_path)
        assert deepspeed.is_deepspeed_zero3_enabled()
    finally:
        deepspeed.unset_hf_deepspeed_config()
    assert load_file(tmp_path / "model.safetensors").keys() == load_file(tiny("llava-odd") / "model.safetensors").keys()


def test_a_tower_is_restored_only_from_its_own_weights(tiny, stock, lm, tmp_path):
    model, other = copy.deepcopy(lm("llava-odd")), copy.deepcopy(stock("llava-odd").model)
    model.name_or_path = str(tmp_path / "moved")
    with pytest.raises(mmproj.CheckpointError, match="restore_tower"):
        model.save_pretrained(tmp_path / "broken")
    other.model.multi_modal_projector.linear_1.weight.data *= 2
    other.save_pretrained(tmp_path / "other")
    with pytest.raises(mmproj.CheckpointError, match="does not hold the tower that was dropped"):
        mmproj.restore_tower(model, tmp_path / "other")
    messages, restored = conversations("llava-odd")[1], mmproj.restore_tower(model, tiny("llava-odd"))
    assert logits(restored, stock("llava-odd").inputs([messages])).equal(alone(stock("llava-odd"), messages))
    assert not (tmp_path / "broken").exists()
