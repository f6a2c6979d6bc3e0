"""Two steps of transformers' Trainer or TRL's SFTTrainer, with the losses and gradients that they saw."""

import os
import sys
from pathlib import Path

import torch
import transformers as tf
from PIL import Image

import mmproj
from tests.samples import photo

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


def sft(name, folder, stored, count=8, **options):
    """TRL's usual script, and with `stored` the same with its four other lines."""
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
            for number in range(count)
        ]
    )
    model, collate = tf.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32), None
    if stored:
        rows = mmproj.precompute(name, rows, folder / "store", dtype="float32", **options)
        collate = mmproj.load_prompter(name).collator(store=folder / "store", model=mmproj.drop_tower(model))
    lora = LoraConfig(target_modules=r".*text_model.*[qv]_proj", init_lora_weights=False)
    args = SFTConfig(str(folder), **STEPS, max_length=None, dataloader_num_workers=1)
    processor = tf.AutoProcessor.from_pretrained(name, **options)
    trainer = SFTTrainer(model, args, collate, rows, processing_class=processor, peft_config=lora)
    results = record(trainer)
    trainer.save_model(str(folder / f"adapter-{stored}"))
    return results


if __name__ == "__main__":
    results = [sft(sys.argv[1], Path(sys.argv[2]), stored) for stored in (True, False)]
    if os.environ["RANK"] == "0":
        torch.save(results, Path(sys.argv[2], "results.pt"))
