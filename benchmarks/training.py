"""Three epochs of LoRA on SmolVLM, from the data file to the last step: the stock script against ours."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import datasets
import torch
import transformers as tf
from peft import LoraConfig, get_peft_model
from PIL import Image

import mmproj
from benchmarks.media import write_photo
from benchmarks.timing import header, memory, row

MODEL, PHOTOS = "HuggingFaceTB/SmolVLM-256M-Instruct", 4


def from_pixels(model):
    processor = tf.AutoProcessor.from_pretrained(MODEL)

    def collate(rows):
        texts = [processor.apply_chat_template(each["messages"]) for each in rows]
        images = [[Image.open(name) for name in each["images"]] for each in rows]
        inputs = processor(text=texts, images=images, padding=True, add_special_tokens=False, return_tensors="pt")
        labels = torch.full_like(inputs.input_ids, -100)
        for number, each in enumerate(texts):
            answer = len(processor.tokenizer.encode(each.rpartition("Assistant:")[2], add_special_tokens=False))
            labels[number, -answer:] = inputs.input_ids[number, -answer:]
        return {**inputs, "labels": labels}

    return datasets.Dataset.from_json("train.jsonl", cache_dir="cache"), collate


def from_a_store(model, **options):
    mmproj.drop_tower(model)
    rows = mmproj.precompute(MODEL, "train.jsonl", "store", **options)
    return rows, mmproj.load_prompter(MODEL).collator(store="store", model=model, answers_only=True, short_logits=True)


def train(contender, device):
    started = time.perf_counter()
    model = tf.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.bfloat16)
    rows, collate = from_pixels(model) if contender == "stock" else from_a_store(model, device=device, dtype="bfloat16")
    tf.set_seed(0)
    model = get_peft_model(model, LoraConfig(target_modules=r".*text_model.*[qv]_proj"))
    how = {"num_train_epochs": 3, "per_device_train_batch_size": 1, "use_cpu": device == "cpu", "save_strategy": "no"}
    prepared = time.perf_counter() - started
    done = tf.Trainer(model, tf.TrainingArguments("out", remove_unused_columns=False, **how), collate, rows).train()
    peak = torch.cuda.max_memory_allocated() >> 20 if device == "cuda" else memory()
    return time.perf_counter() - started, prepared, peak, done.training_loss


def run(args):
    folder = Path(tempfile.mkdtemp(dir=args.scratch if args.scratch.exists() else None))
    with (folder / "train.jsonl").open("w") as lines:
        for number in range(PHOTOS):
            write_photo(folder / f"{number}.jpg", 1200, 1600, number)
            question = [{"type": "image"}, {"type": "text", "text": "What is in this photo?"}]
            answer = [{"type": "text", "text": f"It is photo number {number} of the set."}]
            messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
            print(json.dumps({"messages": messages, "images": [f"{number}.jpg"]}), file=lines)
    header("Script", "Seconds", "Of them before the first step", "Peak MB", "Mean loss", "Speed-up")
    stock = None
    for contender in ("stock", "mmproj"):  # a process each, so that the peak is its own
        command = [sys.executable, "-m", "benchmarks.training", folder, contender, args.device]
        seconds, prepared, peak, loss = json.loads(
            subprocess.check_output(command, stderr=subprocess.DEVNULL).splitlines()[-1]
        )
        stock = stock or seconds
        row(contender, f"{seconds:.0f}", f"{prepared:.0f}", peak, f"{loss:.3f}", f"{stock / seconds:.2f}x")
    shutil.rmtree(folder)


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    print(json.dumps(train(*sys.argv[2:])))
