"""For each kind of model, a small one from the settings in which its variants differ."""

from tests.tiny.writing import Tiny
from tests.vocabulary import IDS

HALF = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
LM = {"vocab_size": 512, "hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 2, "pad_token_id": IDS["pad"]}
LM |= {"num_attention_heads": 2, "num_key_value_heads": 1, "bos_token_id": IDS["bos"], "eos_token_id": IDS["eos"]}
VIT = {"hidden_size": 32, "intermediate_size": 56, "num_hidden_layers": 2, "num_attention_heads": 2}
SPEECH = {"d_model": 32, "encoder_ffn_dim": 128, "encoder_layers": 2, "encoder_attention_heads": 2}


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


def granite_speech(encoder, projector, group=15, rate=5):
    config = {
        "text_config": LM | {"model_type": "granite", "embedding_multiplier": 3.0},
        "encoder_config": {"hidden_dim": 32, "num_layers": 2, "num_heads": 2} | encoder,
        "projector_config": VIT | {"encoder_hidden_size": 32} | projector,
    }
    config |= {"audio_token_index": IDS["audio"], "window_size": group, "downsample_rate": rate}
    sizes = {"projector_window_size": group, "projector_downsample_rate": rate}
    parts = {"audio_processor": ("GraniteSpeechFeatureExtractor", sizes)}
    return Tiny("GraniteSpeechForConditionalGeneration", config, "GraniteSpeechProcessor", parts)


def seeing(kind, text, vision, processor, parts, extras=None, **config):
    """`parts` has the class and the settings of the image processor, and then of any for video."""
    config = {"text_config": LM | text, "vision_config": vision, "image_token_id": IDS["image"]} | config
    named = dict(zip(["image_processor", "video_processor"], parts, strict=False))
    return Tiny(f"{kind}ForConditionalGeneration", config, f"{processor}Processor", named, extras or {})


def pixtral(kind, text_type, patch, merge, edge, processor="Pixtral", **config):
    vision = VIT | {"model_type": "pixtral", "patch_size": patch, "hidden_act": "silu", "rope_theta": 100.0 * patch}
    # LightOnOCR's processor does not tell this part of it to resize to whole tokens, as Pixtral's does.
    image = {"size": {"longest_edge": edge}, "patch_size": patch * (1 if processor == "Pixtral" else merge)}
    config |= {"vision_feature_layer": -1} if kind == "Llava" else {"spatial_merge_size": merge}
    extras = {"patch_size": patch, "spatial_merge_size": merge}
    text = {"model_type": text_type, "head_dim": 24, "rms_norm_eps": 0.01}
    return seeing(kind, text, vision, processor, [("PixtralImageProcessor", image)], extras, **config)


def internvl(side, patch, vision, **config):
    size = {"size": {"height": side, "width": side}}
    parts = [("GotOcr2ImageProcessor", size | {"max_patches": 6}), ("InternVLVideoProcessor", size)]
    vision = VIT | {"image_size": side, "patch_size": patch} | vision
    extras = {"image_seq_length": int(side // patch * config.get("downsample_ratio", 0.5)) ** 2}
    return seeing("InternVL", {"model_type": "qwen2"}, vision, "InternVL", parts, extras, **config)


def glm(kind, processor, text, vision, image, video):
    ends = {"image_start": "boi", "image_end": "eoi", "video_start": "boa", "video_end": "eoa", "video": "video"}
    ids = {f"{name}_token_id": IDS[role] for name, role in ends.items()}
    vision = {"depth": 2, "num_heads": 2, "hidden_size": 32, "intermediate_size": 52, "out_hidden_size": 48} | vision
    parts = [(f"{processor}ImageProcessor", image), (f"{processor}VideoProcessor", video)]
    return seeing(kind, text, vision, processor, parts, **ids)


def area(least, most):
    return {"size": {"shortest_edge": least, "longest_edge": most}}


def minicpm(kind, text, **config):
    vision = VIT | {"num_hidden_layers": 3, "image_size": 980, "patch_size": 14}
    parts = [
        (f"MiniCPMV4_6{each}Processor", {"scale_resolution": side}) for each, side in (("Image", 140), ("Video", 70))
    ]
    config |= {"video_token_id": IDS["video"], "insert_layer_id": 1}
    return seeing(kind, text | {"model_type": "qwen3_5_text"}, vision, kind, parts, **config)


def omni(kind, vision, text, audio, grid, **config):
    """The thinker alone."""
    seer = qwen(kind, vision, text, **grid)
    ids = {"audio_token_id": IDS["audio"], "audio_start_token_id": IDS["boa"], "audio_end_token_id": IDS["eoa"]}
    config |= seer.config | ids | {"audio_config": SPEECH | {"output_dim": 48} | audio}
    parts = seer.parts | {"feature_extractor": ("WhisperFeatureExtractor", {"feature_size": 128, "chunk_length": 10})}
    return Tiny(f"{kind}ThinkerForConditionalGeneration", config, f"{kind}Processor", parts)
