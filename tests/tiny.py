"""Small checkpoints of every family, written by transformers with every tensor randomised.

Widths and depths are small. Everything else is as published, except in the variants named `odd`.
"""

import json
from dataclasses import dataclass, field
from typing import Any

import torch

from tests import vocabulary
from tests.vocabulary import IDS

HALF = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
LM = {"vocab_size": 512, "hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 2, "pad_token_id": IDS["pad"]}
LM |= {"num_attention_heads": 2, "num_key_value_heads": 1, "bos_token_id": IDS["bos"], "eos_token_id": IDS["eos"]}
VIT = {"hidden_size": 32, "intermediate_size": 56, "num_hidden_layers": 2, "num_attention_heads": 2}
SPEECH = {"d_model": 32, "encoder_ffn_dim": 128, "encoder_layers": 2, "encoder_attention_heads": 2}


@dataclass
class Tiny:
    model: str
    config: dict[str, Any]
    processor: str | None = None
    parts: dict[str, tuple[str, dict[str, Any]]] = field(default_factory=dict)
    extras: dict[str, Any] = field(default_factory=dict)

    @property
    def modalities(self):
        names = {"image_processor": "image", "video_processor": "video", "feature_extractor": "audio"}
        return [
            names[part]
            for part in self.parts
            if names[part] != "audio" or self.config.get("audio_config", {}) is not None
        ]

    def write(self, folder, **saving):
        import transformers as tf  # the table below is also read where it is not installed

        tf.logging.disable_progress_bar()
        kind = getattr(tf, self.model)
        randomised(kind(kind.config_class(**json.loads(json.dumps(self.config))))).save_pretrained(folder, **saving)
        parts = {name: getattr(tf, part)(**settings) for name, (part, settings) in self.parts.items()}
        if self.processor is None:
            parts["feature_extractor"].save_pretrained(folder)
            if "Voxtral" in self.model:
                (folder / "tekken.json").write_text(json.dumps(vocabulary.tekken()))
        else:
            tokenizer, template = vocabulary.for_processor(self.processor)
            processor = getattr(tf, self.processor)(**parts, tokenizer=tokenizer, chat_template=template, **self.extras)
            processor.save_pretrained(folder)
        return folder


def randomised(model):
    """Defaults hide faults: norms start at one, biases and some projectors at zero, and clip bounds at infinity."""
    random = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=random)
        if name.endswith(("_min", "_max")):
            tensor.copy_((1.5 + noise.abs()) * (1 if name.endswith("_max") else -1))
        elif tensor.ndim < 2:
            tensor.copy_(0.25 * noise + (not name.endswith("bias")))
        else:
            tensor.copy_(noise * (0.5 if "pos" in name and "post" not in name else tensor[0].numel() ** -0.5))
    return model


def gemma4(name, vision, audio, text, grid=None):
    kind, grid = "Gemma4Unified" if name == "unified" else "Gemma4", grid or {}
    text = LM | {"head_dim": 16, "global_head_dim": 16, "layer_types": ["sliding_attention", "full_attention"]} | text
    ids = {f"{token}_token_id": IDS[token] for token in ("image", "video", "audio", "boi", "eoi", "boa")}
    frame = {"feature_size": audio["audio_embed_dim"]} if audio and "audio_embed_dim" in audio else {}
    parts = {
        "image_processor": (f"{kind}ImageProcessor", grid | {"max_soft_tokens": 280 if name == "unified" else 70}),
        "video_processor": (f"{kind}VideoProcessor", grid | {"num_frames": 4}),
        "feature_extractor": (f"{kind}AudioFeatureExtractor", frame and frame | {"audio_samples_per_token": 200}),
    }
    config = {"text_config": text, "vision_config": vision, "audio_config": audio, "eoa_token_index": IDS["eoa"], **ids}
    return Tiny(f"{kind}ForConditionalGeneration", config, f"{kind}Processor", parts)


def idefics(kind, image, patch, scale, edge):
    sizes = {"max_image_size": {"longest_edge": image}, "size": {"longest_edge": edge}}
    parts = {"image_processor": (f"{kind}ImageProcessor", sizes)}
    if kind == "SmolVLM":
        sampling = {"fps": 1, "max_frames": 4, "video_size": {"longest_edge": image}}
        parts["video_processor"] = (
            "SmolVLMVideoProcessor",
            {"max_image_size": {"longest_edge": image}, "video_sampling": sampling},
        )
    config = {
        "text_config": LM | {"model_type": "llama"},
        "vision_config": VIT | {"image_size": image, "patch_size": patch},
    }
    config |= {"scale_factor": scale, "image_token_id": IDS["image"]}
    extras = {"image_seq_len": (image // patch // scale) ** 2}
    return Tiny(f"{kind}ForConditionalGeneration", config, f"{kind}Processor", parts, extras)


def qwen(kind, vision, text=None, generation="Qwen2VL", processor=None, **grid):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 4, 4]}
    config = {
        "text_config": LM | {"rope_parameters": rope} | (text or {}),
        "vision_config": {"depth": 3, "num_heads": 2} | vision,
    }
    config |= {"image_token_id": IDS["image"], "video_token_id": IDS["video"]}
    config |= {"vision_start_token_id": IDS["boi"], "vision_end_token_id": IDS["eoi"]}
    grid = (HALF | {"patch_size": 16} if generation == "Qwen3VL" else {}) | grid
    parts = {
        "image_processor": ("Qwen2VLImageProcessor", grid | {"size": {"shortest_edge": 4096, "longest_edge": 150_000}}),
        "video_processor": (
            f"{generation}VideoProcessor",
            grid | {"size": {"shortest_edge": 8192, "longest_edge": 60_000}},
        ),
    }
    return Tiny(f"{kind}ForConditionalGeneration", config, f"{processor or generation}Processor", parts)


def llava(vision, **config):
    side = vision["image_size"]
    config |= {"text_config": LM | {"model_type": "llama"}, "vision_config": VIT | {"num_hidden_layers": 3} | vision}
    parts = {"image_processor": ("CLIPImageProcessor", {"size": {"shortest_edge": side}, "crop_size": side})}
    extras = {
        "patch_size": vision["patch_size"],
        "num_additional_image_tokens": 1,
        "vision_feature_select_strategy": "default",
    }
    return Tiny(
        "LlavaForConditionalGeneration", config | {"image_token_index": IDS["image"]}, "LlavaProcessor", parts, extras
    )


def any_resolution(kind, vision, canvases, **config):
    side, is_clip = vision["image_size"], vision["model_type"] == "clip_vision_model"
    canvases = {"image_grid_pinpoints": [[rows * side, columns * side] for rows, columns in canvases]}
    config |= {"text_config": LM | {"model_type": "qwen2"}, "vision_config": VIT | {"num_hidden_layers": 3} | vision}
    config |= canvases | {"image_token_index": IDS["image"]}
    extras = {
        "vision_feature_select_strategy": config.setdefault(
            "vision_feature_select_strategy", "default" if is_clip else "full"
        )
    }
    if kind == "LlavaNext":
        parts = {
            "image_processor": (
                "LlavaNextImageProcessor",
                canvases | {"size": {"shortest_edge": side}, "crop_size": side},
            )
        }
        extras |= {"patch_size": vision["patch_size"], "num_additional_image_tokens": int(is_clip)}
    else:
        size = HALF | {"size": {"height": side, "width": side}}
        parts = {
            "image_processor": (f"{kind}ImageProcessor", canvases | size),
            "video_processor": (f"{kind}VideoProcessor", size),
        }
        config |= {"video_token_index": IDS["video"]}
        extras |= {"num_image_tokens": (side // vision["patch_size"]) ** 2}
        extras |= {"vision_aspect_ratio": config.get("vision_aspect_ratio", "anyres_max_9")}
    return Tiny(f"{kind}ForConditionalGeneration", config, f"{kind}Processor", parts, extras)


def lfm2(vision, image, **config):
    text = LM | {"model_type": "lfm2", "layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}
    config |= {"text_config": text, "vision_config": VIT | {"vision_use_head": False} | vision}
    config |= {"image_token_id": IDS["image"], "projector_hidden_size": 40}
    return Tiny(
        "Lfm2VlForConditionalGeneration",
        config,
        "Lfm2VlProcessor",
        {"image_processor": ("Lfm2VlImageProcessor", image)},
    )


def gemma3(image, tokens):
    text = LM | {"head_dim": 16, "sliding_window": 64, "layer_types": ["sliding_attention", "full_attention"]}
    config = {
        "text_config": text,
        "vision_config": VIT | {"image_size": image, "patch_size": 14, "vision_use_head": False},
    }
    config |= {
        "mm_tokens_per_image": tokens,
        **{f"{token}_token_index": IDS[token] for token in ("image", "boi", "eoi")},
    }
    parts = {"image_processor": ("Gemma3ImageProcessor", {"size": {"height": image, "width": image}})}
    return Tiny("Gemma3ForConditionalGeneration", config, "Gemma3Processor", parts, {"image_seq_length": tokens})


def listener(kind, audio, text_type, processor=True, extractor="Whisper", **config):
    config |= {"text_config": LM | {"model_type": text_type, "head_dim": 24}, "audio_config": audio}
    parts = {"feature_extractor": (f"{extractor}FeatureExtractor", {"feature_size": 128})}
    return Tiny(f"{kind}ForConditionalGeneration", config, f"{kind}Processor" if processor else None, parts)


CLIP, SIGLIP = {"model_type": "clip_vision_model"}, {"model_type": "siglip_vision_model", "vision_use_head": False}
SIX_BY_SIX = [(rows, columns) for rows in range(1, 7) for columns in range(1, 7)]
TWO_WAY = {"use_bidirectional_attention": "vision", "hidden_size_per_layer_input": 0, "sliding_window": 512}
PER_LAYER = {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 512}
GEMMA_VIT = VIT | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 256}
CONFORMER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "output_proj_dims": 40}
QWEN2_5 = {
    "hidden_size": 32,
    "intermediate_size": 52,
    "out_hidden_size": 48,
    "fullatt_block_indexes": [1],
    "tokens_per_second": 2,
}
QWEN3 = {"hidden_size": 32, "intermediate_size": 52, "out_hidden_size": 48}
DEEPSTACK = QWEN3 | {"deepstack_visual_indexes": [0, 1]}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
HYBRID = {"head_dim": 96, "layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8}
HYBRID |= {"linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
WHISPER = SPEECH | {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 8, "vocab_size": 512}
WHISPER |= dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0)

TINY = {
    "gemma4_unified": gemma4("unified", {"mm_embed_dim": 40, "output_proj_dims": 40}, {}, TWO_WAY),
    "gemma4_unified-odd": gemma4(
        "unified",
        {"mm_embed_dim": 27, "output_proj_dims": 27, "patch_size": 5, "pooling_kernel_size": 2, "rms_norm_eps": 0.1},
        {"audio_embed_dim": 200},
        TWO_WAY,
        {"patch_size": 5, "pooling_kernel_size": 2},
    ),
    "gemma4": gemma4(
        "towers",
        GEMMA_VIT | {"use_clipped_linears": True},
        CONFORMER | {"subsampling_conv_channels": [128, 4]},
        PER_LAYER,
    ),
    "gemma4-large": gemma4("towers", GEMMA_VIT | {"standardize": True, "head_dim": 24}, None, TWO_WAY),
    "gemma3": gemma3(896, 256),
    "gemma3-odd": gemma3(130, 9),
    "idefics3": idefics("Idefics3", 364, 14, 2, 728),
    "smolvlm": idefics("SmolVLM", 384, 14, 3, 1152),  # as SmolVLM2 2.2B, whose patches do not fill a tile
    "llava": llava({"image_size": 336, "patch_size": 14}),
    "llava-odd": llava(
        {"image_size": 35, "patch_size": 7, "hidden_act": "gelu"},
        vision_feature_layer=1,
        multimodal_projector_bias=False,
    ),
    "llava_next": any_resolution(
        "LlavaNext", CLIP | {"image_size": 336, "patch_size": 14}, [(1, 2), (2, 1), (2, 2), (3, 1), (1, 3)]
    ),
    "llava_next-odd": any_resolution(
        "LlavaNext",
        SIGLIP | {"image_size": 38, "patch_size": 7},
        [(1, 1), (2, 3), (4, 1)],
        vision_feature_layer=[-3, -1],
    ),
    "llava_onevision": any_resolution("LlavaOnevision", SIGLIP | {"image_size": 384, "patch_size": 14}, SIX_BY_SIX),
    "llava_onevision-odd": any_resolution(
        "LlavaOnevision", SIGLIP | {"image_size": 30, "patch_size": 7}, SIX_BY_SIX, vision_aspect_ratio="anyres_max_4"
    ),
    "lfm2_vl": lfm2({}, {"resample": 3}),
    "lfm2_vl-odd": lfm2(
        {"patch_size": 5, "num_patches": 25},
        {
            "encoder_patch_size": 5,
            "downsample_factor": 3,
            "tile_size": 45,
            "min_image_tokens": 4,
            "max_image_tokens": 12,
        },
        downsample_factor=3,
        projector_use_layernorm=False,
        projector_bias=False,
    ),
    "qwen2_vl": qwen("Qwen2VL", {"embed_dim": 32, "hidden_size": 48}),
    "qwen2_5_vl": qwen("Qwen2_5_VL", QWEN2_5, processor="Qwen2_5_VL"),
    "qwen2_5_vl-odd": qwen(
        "Qwen2_5_VL",
        QWEN2_5 | {"patch_size": 7, "spatial_merge_size": 3, "window_size": 63},
        processor="Qwen2_5_VL",
        patch_size=7,
        merge_size=3,
    ),
    "qwen3_vl": qwen("Qwen3VL", DEEPSTACK, {"head_dim": 24}, "Qwen3VL"),
    "qwen3_vl_moe": qwen(
        "Qwen3VLMoe", DEEPSTACK | {"num_position_embeddings": 25}, EXPERTS | {"head_dim": 24}, "Qwen3VL"
    ),
    "qwen3_5": qwen("Qwen3_5", QWEN3, HYBRID, "Qwen3VL"),
    "qwen3_5_moe": qwen("Qwen3_5Moe", QWEN3, HYBRID | EXPERTS | {"shared_expert_intermediate_size": 16}, "Qwen3VL"),
    "whisper": Tiny(
        "WhisperForConditionalGeneration", WHISPER, None, {"feature_extractor": ("WhisperFeatureExtractor", {})}
    ),
    "qwen2_audio": listener("Qwen2Audio", SPEECH, "qwen2", audio_token_index=IDS["audio"]),
    "voxtral": listener("Voxtral", VIT | {"intermediate_size": 128}, "llama", processor=False, audio_token_id=24),
    "qwen3_asr": listener(
        "Qwen3ASR",
        SPEECH | {"downsample_hidden_size": 6, "output_dim": 48},
        "qwen3",
        extractor="Qwen3ASR",
        audio_token_id=IDS["audio"],
    ),
}

CASES = [(name, modality) for name, tiny in TINY.items() for modality in tiny.modalities]
