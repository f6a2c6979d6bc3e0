"""transformers' whole pipeline, from messages to a model's inputs, and conversations to feed it."""

import base64
import io

import soundfile
import torch
import transformers as tf
from PIL import Image
from transformers.video_utils import VideoMetadata

from tests.samples import numbered_frames, photo, voice
from tests.tiny import FAMILIES, TINY

WITH_LM = [name for name in TINY if name != "whisper" and name != "gemma3"]  # gemma3-odd is the same, and smaller
DIALECTS = [name for name in WITH_LM if name in FAMILIES]


def part(modality, number=0):
    media = {
        "image": lambda: photo(60 + 70 * number, 200, ["astronaut", "coffee"][number % 2]),
        "video": lambda: (numbered_frames(9 + 4 * number, 64, 96), 2.5 - number * 2.375),
        "audio": lambda: (voice(9000 + 12_000 * number, number), 16_000),
    }
    return {"type": modality, modality: media[modality]()}


def film(frames, rate):
    return {"type": "video", "video": (numbered_frames(frames, 50, 40), rate)}


def text(words):
    return {"type": "text", "text": words}


def conversations(name):
    """One of several turns, items and modalities, and a short one."""
    modalities = TINY[name].modalities
    if name == "smolvlm":  # its processor takes images or video, never both
        first, second, short = [part("image")], [part("image", 1)], [part("image", 1)]
    else:
        first, second = [part(each) for each in modalities], [part(each, 1) for each in reversed(modalities)]
        short = [part(modalities[0], 1)]
    if name.startswith(("llava_onevision", "internvl")):  # its processor takes videos of one length
        second[0] = {"type": "video", "video": (numbered_frames(9, 50, 40)[::-1].copy(), 1.0)}
    if name.startswith(("glm4v", "glm_ocr")):  # its model takes images or video, never both
        first, second = [part("video")], [part("video", 1)]
    if name.startswith(("kimi", "minicpm")):  # its processor repeats the frames of a slower video, or fails on it
        second[0] = film(13, 3.0)
    if "omni" in name:  # its processor takes the rate that it was asked for to be the true one, and pads clips
        first[1], second = film(8, 2.0), [film(12, 4.0), part("image", 1)]
    if name == "paligemma":  # it takes one question
        return [[{"role": "user", "content": [*each, text("What is the café?")]}] for each in (first + second, short)]
    if name in ("qwen3_asr", "glmasr", "audioflamingo3") or "granite" in name:  # its processor takes one clip, or pads
        second = []
    long = [
        {"role": "user", "content": [text("Look at these.\n"), *first, text("\nWhat is the café there?")]},
        {"role": "assistant", "content": [text("It is the first.")]},
        {"role": "user", "content": [*second, text("And these:")]},
    ]
    return long, [{"role": "user", "content": [*short, text("Is it?")]}]


def sampling_of(model_type, video_processor):
    """What a processor must be told, to sample as a model's makers do."""
    if model_type.startswith(("qwen2", "qwen3_omni", "exaone")) and not (
        video_processor.fps or video_processor.num_frames
    ):
        return {"do_sample_frames": True, "fps": 2}
    return {"do_sample_frames": True} if model_type == "smolvlm" else {}


class Stock:
    def __init__(self, folder, model_class=tf.AutoModelForImageTextToText, **options):
        self.processor, self.options = tf.AutoProcessor.from_pretrained(folder), options
        self.model = model_class.from_pretrained(folder, dtype=torch.float32).eval()

    def inputs(self, batch, padding_side="left", add_generation_prompt=True):
        if self.model.config.model_type == "voxtral":
            return self._mistral(batch, padding_side, add_generation_prompt)
        if self.model.config.model_type == "paligemma":
            return self._prefixed(batch, padding_side)
        chats = map(_as_strings, batch) if self.model.config.model_type == "granite_speech" else batch
        texts = [
            self.processor.apply_chat_template(each, add_generation_prompt=add_generation_prompt) for each in chats
        ]
        images, videos, clips = (_media(batch, kind) for kind in ("image", "video", "audio"))
        media = {}
        if any(images):
            media["images"] = [
                [Image.open(i) if isinstance(i, str) else Image.fromarray(i) for i in row] for row in images
            ]
        if films := [film for row in videos for film in row]:
            metadata = [VideoMetadata(len(frames), rate, duration=len(frames) / rate) for frames, rate in films]
            media |= {"videos": [frames for frames, _ in films], "video_metadata": metadata}
            media |= {"return_metadata": True} if self.model.config.model_type == "muse_glimmer" else {}
            media |= sampling_of(self.model.config.model_type, self.processor.video_processor)
        if any(clips):
            media["audio"] = [samples for row in clips for samples, _ in row]
        starts = bool(self.processor.tokenizer.bos_token) and texts[0].startswith(self.processor.tokenizer.bos_token)
        how = {"padding": True, "padding_side": padding_side, "add_special_tokens": not starts, "return_tensors": "pt"}
        if self.model.config.model_type in ("glmasr", "audioflamingo3"):  # or clips too are padded to the longest
            how["text_kwargs"] = {key: how.pop(key) for key in ("padding", "padding_side", "add_special_tokens")}
        inputs = self.processor(text=texts, **media, **how, **self.options)
        tensors = {key: value for key, value in inputs.items() if isinstance(value, torch.Tensor)}
        return {key: value.float() if value.dtype == torch.bfloat16 else value for key, value in tensors.items()}

    def _prefixed(self, batch, padding_side):
        images = _media(batch, "image")
        questions = [
            "<image>" * len(own) + each[0]["content"][-1]["text"] for own, each in zip(images, batch, strict=True)
        ]
        answers = [each[1]["content"][0]["text"] for each in batch if each[1:]]
        how = {"padding": True, "padding_side": padding_side, "return_tensors": "pt"}
        inputs = self.processor(images=images, text=questions, suffix=answers or None, **how)
        return {key: value for key, value in inputs.items() if answers or key != "labels"}

    def _mistral(self, batch, padding_side, add_generation_prompt):
        def spelled(part):
            if part["type"] != "audio":
                return part
            soundfile.write(file := io.BytesIO(), *part["audio"], "FLOAT", format="WAV")
            return {"type": "audio", "base64": base64.b64encode(file.getvalue()).decode()}

        def content(message):
            return (
                message["content"][0]["text"]
                if message["role"] == "assistant"
                else list(map(spelled, message["content"]))
            )

        self.processor.tokenizer.padding_side = padding_side
        return dict(
            self.processor.apply_chat_template(
                [[{**m, "content": content(m)} for m in each] for each in batch],
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
            )
        )


def _as_strings(messages):
    return [{**m, "content": "".join(part.get("text", "<|audio|>") for part in m["content"])} for m in messages]


def _media(batch, kind):
    return [
        [part[kind] for m in each if isinstance(m["content"], list) for part in m["content"] if part["type"] == kind]
        for each in batch
    ]
