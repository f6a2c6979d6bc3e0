"""Two steps of transformers' Trainer or TRL's SFTTrainer, with the losses and gradients that they saw."""

import copy
import multiprocessing
import os
import sys
from pathlib import Path

import torch
import transformers as tf
from PIL import Image

import mmproj
from tests.samples import photo
from tests.stock import Stock, conversations, text
from tests.tiny import TINY

STEPS = {"max_steps": 2, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 1, "optim": "sgd"}
STEPS |= {"use_cpu": True, "bf16": False, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
STEPS |= {"remove_unused_columns": False, "learning_rate": 1e-2}


class Gradients(tf.TrainerCallback, list):
    def on_pre_optimizer_step(self, *args, model, **named):
        trained = [each for _, each in sorted(model.named_parameters()) if each.requires_grad]
        self.append(torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in trained]))


def record(trainer):
    trainer.add_callback(gradients := Gradients())
    trainer.train()
    return {"losses": [log["loss"] for log in trainer.state.log_history if "loss" in log], "gradients": list(gradients)}


def trained(model, collate, rows, folder, **settings):
    return record(tf.Trainer(model, tf.TrainingArguments(folder, **STEPS | settings), collate, rows))


def answered(name):
    return [[*each, {"role": "assistant", "content": [text("Yes, the one.")]}] for each in conversations(name)]


def with_trainer(model, folder):
    """Ours and the stock steps. Each row is a batch, since padded clips change some of the stock towers."""
    name, _, checkpoint = model.partition("=")
    # Mistral's library takes no conversation that ends with an answer.
    data = [{"messages": each} for each in (conversations if name == "voxtral" else answered)(name)] * 4
    stock = Stock(checkpoint, getattr(tf, TINY[name].model))
    placeholders = torch.tensor([getattr(stock.model.config, f"{kind}_token_id", -1) for kind in TINY[name].modalities])

    rows, lm = mmproj.precompute(checkpoint, data, folder / "store"), mmproj.drop_tower(copy.deepcopy(stock.model))
    collate = mmproj.load_prompter(checkpoint).collator(store=folder / "store", model=lm)
    own = {key for key, each in lm.named_parameters() if each.requires_grad}

    def from_pixels(rows):
        inputs = stock.inputs([row["messages"] for row in rows], "right", add_generation_prompt=False)
        return inputs | {"labels": inputs["input_ids"].masked_fill(torch.isin(inputs["input_ids"], placeholders), -100)}

    def stock_steps(jitter):
        theirs = copy.deepcopy(stock.model)
        for key, each in theirs.named_parameters():
            each.requires_grad_(key in own)
            each.data *= 1 + (key not in own) * jitter * torch.randn(each.shape, generator=torch.manual_seed(0))
        return trained(theirs, from_pixels, data, folder)

    # One random LM magnifies float32's rounding past 1e-4. Its measure is the stock pipeline's own change when the
    # tower's weights move by a millionth.
    jitters = [0, 1e-6] if name == "qwen3_5_moe" else [0]
    return trained(lm, collate, rows, folder, dataloader_num_workers=1), *map(stock_steps, jitters)


def with_sft_trainer(model, folder):
    return [_sft(model, folder, stored, do_image_splitting=False) for stored in (True, False)]


def _sft(name, folder, stored, **options):
    """TRL's usual script, and with `stored` the same with the lines that change."""
    import datasets
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    rows = datasets.Dataset.from_list(
        [
            {
                "image": Image.fromarray(photo(60 + 50 * number, 300, ["chelsea", "coffee"][number % 2])),
                "prompt": [
                    {"role": "user", "content": [{"type": "image", "text": None}, {"type": "text", "text": "What?"}]}
                ],
                "completion": [
                    {"role": "assistant", "content": [{"type": "text", "text": "A photo. " * number + "Yes."}]}
                ],
            }
            for number in range(4)
        ]
    )
    model, collate = tf.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32), None
    if stored:
        rows = mmproj.precompute(name, rows, folder / "store", dtype="float32", **options)
        collate = mmproj.load_prompter(name).collator(store=folder / "store", model=mmproj.drop_tower(model))
    lora = LoraConfig(target_modules=r".*text_model.*[qv]_proj", init_lora_weights=False)
    args = SFTConfig(str(folder), **STEPS | {"max_steps": 1}, max_length=None, dataloader_num_workers=1)
    processor = tf.AutoProcessor.from_pretrained(name, **options)
    trainer = SFTTrainer(model, args, collate, rows, processing_class=processor, peft_config=lora)
    results = record(trainer)
    trainer.save_model(str(folder / "adapter"))
    return results


if __name__ == "__main__":
    multiprocessing.set_forkserver_preload(["tests.trainers"])  # or each epoch's worker imports transformers anew
    script, folder, *models = sys.argv[1:]
    results = [globals()[script](model, Path(folder, str(number))) for number, model in enumerate(models)]
    if os.environ["RANK"] == "0":
        torch.save(results, Path(folder, "results.pt"))
