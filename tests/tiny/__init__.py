"""Small checkpoints of every family, written by transformers with every tensor randomised.

Widths and depths are small. Everything else is as published, except in the variants named `odd`.
"""

from tests.tiny.recipes import SPEECH, VIT, any_resolution, gemma3, gemma4, idefics, lfm2, listener, llava, qwen
from tests.tiny.writing import Tiny
from tests.vocabulary import IDS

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
