"""Models at their real sizes: published weights where they are small and open, and random ones elsewhere."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

from mmproj.plumbing.threads import ahead
from tests.manifests import MANIFESTS, shapes

REAL = {"SmolVLM-256M-Instruct", "SmolVLM2-256M-Video-Instruct", "whisper-tiny", "whisper-base", "whisper-small"}

_QWEN2, _QWEN3 = (
    ("Qwen2VLImageProcessor", "Qwen2VLVideoProcessor", None),
    ("Qwen2VLImageProcessor", "Qwen3VLVideoProcessor", None),
)
_WHISPER = None, None, "WhisperFeatureExtractor"
_PROCESSORS = {
    "gemma4_unified": (
        "Gemma4UnifiedImageProcessor",
        "Gemma4UnifiedVideoProcessor",
        "Gemma4UnifiedAudioFeatureExtractor",
    ),
    "gemma4": ("Gemma4ImageProcessor", "Gemma4VideoProcessor", "Gemma4AudioFeatureExtractor"),
    "gemma3": ("Gemma3ImageProcessor", None, None),
    "idefics3": ("Idefics3ImageProcessor", None, None),
    "smolvlm": ("SmolVLMImageProcessor", "SmolVLMVideoProcessor", None),
    "llava": ("CLIPImageProcessor", None, None),
    "llava_next": ("LlavaNextImageProcessor", None, None),
    "llava_onevision": ("LlavaOnevisionImageProcessor", "LlavaOnevisionVideoProcessor", None),
    "lfm2_vl": ("Lfm2VlImageProcessor", None, None),
    "mistral3": ("PixtralImageProcessor", None, None),
    "pixtral": ("PixtralImageProcessor", None, None),
    "internvl": ("GotOcr2ImageProcessor", "InternVLVideoProcessor", None),
    "paligemma": ("SiglipImageProcessor", None, None),
    "glm4v": ("Glm4vImageProcessor", "Glm4vVideoProcessor", None),
    "glm_ocr": ("Glm46VImageProcessor", "Glm46VVideoProcessor", None),
    "glm5_next": ("Glm5NextImageProcessor", "Glm5NextVideoProcessor", None),
    "paddleocr_vl": ("PaddleOCRVLImageProcessor", None, None),
    "minicpmv4_6": ("MiniCPMV4_6ImageProcessor", "MiniCPMV4_6VideoProcessor", None),
    "cohere2_vision": ("Cohere2VisionImageProcessor", None, None),
    "llama4": ("Llama4ImageProcessor", None, None),
    "kimi_k25": ("Kimi_K25ImageProcessor", "Kimi_K25VideoProcessor", None),
    "muse_glimmer": ("MuseGlimmerImageProcessor", "MuseGlimmerVideoProcessor", None),
    **dict.fromkeys(["qwen2_5_omni", "qwen3_omni_moe"], (*_QWEN2[:2], "WhisperFeatureExtractor")),
    "granite_speech": (None, None, "GraniteSpeechFeatureExtractor"),
    "qwen3_asr": (None, None, "Qwen3ASRFeatureExtractor"),
    **dict.fromkeys(["qwen2_vl", "qwen2_5_vl", "exaone4_5"], _QWEN2),
    **dict.fromkeys(["qwen3_vl", "qwen3_5", "qwen4_exp"], _QWEN3),
    **dict.fromkeys(["whisper", "qwen2_audio", "voxtral", "glmasr", "audioflamingo3"], _WHISPER),
}

# Rows for `encoding.CPU_CASES`: a model, an input, and options.
MORE_CASES = [
    ("Devstral-Small-2-24B-Instruct-2512", "web photo", {}),
    ("pixtral-12b", "web photo", {}),
    ("LightOnOCR-0.9B-16k-1025", "web photo", {}),
    ("Qwen3.8-Flash-Next", "web photo", {}),
    ("InternVL3-2B-hf", "web photo", {"max_patches": 2}),
    ("InternVL3-2B-hf", "2 s small video", {"video_num_frames": 2}),
    ("paligemma2-3b-mix-224", "web photo", {}),
    ("GLM-4.1V-9B-Thinking", "web photo", {}),
    ("GLM-4.1V-9B-Thinking", "2 s small video", {}),
    ("GLM-OCR", "web photo", {}),
    ("GLM-5.3-Flash", "web photo", {}),
    ("GLM-5.3-Flash", "2 s small video", {}),
    ("PaddleOCR-VL", "web photo", {}),
    ("Qwen2.5-Omni-7B", "5 s clip", {}),
    ("Qwen2.5-Omni-7B", "6 thumbnails", {}),
    ("Qwen3-Omni-30B-A3B-Instruct", "28 s clip", {}),
    ("Qwen3-Omni-30B-A3B-Instruct", "6 thumbnails", {}),
    ("Qwen3-Omni-30B-A3B-Instruct", "2 s small video", {"video_do_sample_frames": True, "video_fps": 2}),
    ("EXAONE-4.5-33B", "web photo", {}),
    ("MiniCPM-V-4.6", "web photo", {}),
    ("MiniCPM-V-4.6", "2 s small video", {}),
    ("command-a-vision-07-2025", "web photo", {"crop_to_patches": False}),
    ("Llama-4-Scout-17B-16E-Instruct", "web photo", {"max_patches": 2}),
    ("Kimi-K2.5", "web photo", {}),
    ("Kimi-K2.5", "2 s small video", {}),
    ("Muse-Glimmer-30B", "web photo", {"max_image_tokens": 128}),
    ("GLM-ASR-Nano-2512", "28 s clip", {}),
    ("audio-flamingo-3-hf", "5 s clip", {}),
    ("granite-4.0-1b-speech", "28 s clip", {}),
]


def checkpoints(names, scratch: Path, offline=False):
    """Several at once, since drawing random weights takes one core."""
    names = list(dict.fromkeys(names))
    return dict(zip(names, ahead(lambda name: checkpoint(name, scratch, offline), names), strict=True))


def checkpoint(name, scratch: Path, offline=False):
    manifest, folder = MANIFESTS[name], scratch / name
    if name in REAL and not offline:
        return manifest["model"]
    if not (folder / "config.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        tensors = shapes(manifest) | shapes({"tensors": manifest.get("unused", {})})
        save_file({key: _random(key, shape) for key, shape in tensors.items()}, folder / "model.safetensors")
        (folder / "processor_config.json").write_text(json.dumps(_processors(manifest)))
        config = manifest["config"] | {"dtype": "bfloat16"}
        if config["model_type"] == "whisper":  # transformers builds its decoder too, which manifests leave out
            config["decoder_attention_heads"] = config["encoder_attention_heads"]
        (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def _random(name, shape):
    """Scaled as trained weights are, so that values and attention scores stay in their usual range."""
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(sum(name.encode())))
    if name.endswith(("_min", "_max")):
        return torch.tensor(12.0 if name.endswith("_max") else -12.0, dtype=torch.bfloat16)
    if len(shape) < 2:
        gain = 0.4 if name.endswith(("q_norm.weight", "k_norm.weight")) else not name.endswith("bias")
        return (0.02 * noise + gain).bfloat16()
    return (noise * 0.7 * noise[0].numel() ** -0.5).bfloat16()


def _processors(manifest):
    given = {"video": manifest["preprocessing"].get("image", {})} | manifest["preprocessing"]
    blocks = {"image": "image_processor", "video": "video_processor", "audio": "feature_extractor"}
    config = manifest["config"]
    classes = _PROCESSORS.get(config.get("vision_config", {}).get("model_type"), _PROCESSORS[config["model_type"]])
    return {
        block: given.get(modality, {}) | {f"{block}_type": kind}
        for (modality, block), kind in zip(blocks.items(), classes, strict=True)
        if kind
    }
