"""Small checkpoints of every family, written by transformers with every tensor randomised.

Widths and depths are small. Everything else is as published, except in the variants named `odd`.
"""

from tests.tiny.recipes import (
    HALF,
    SPEECH,
    VIT,
    any_resolution,
    area,
    gemma3,
    gemma4,
    glm,
    granite_speech,
    idefics,
    internvl,
    lfm2,
    listener,
    llava,
    minicpm,
    omni,
    pixtral,
    qwen,
    seeing,
)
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
INDEXED = HYBRID | {"hc_count": 2, "hc_lowrank": 8, "indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 96}
INDEXED |= {"indexer_budget": 2048, "indexer_compress_ratio": 4}
N_GRAMS = INDEXED | EXPERTS | {"shared_expert_intermediate_size": 16, "ple_layer_ids": [1], "heads_per_ngram": 2}
N_GRAMS |= {"ngram_vocab_size_base": 100, "split_ngram_parts": 2}
M_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 4, 4]}, "head_dim": 24}
HALF_M_ROPE = {"head_dim": 24, "rope_parameters": M_ROPE["rope_parameters"] | {"mrope_section": [2, 2, 2]}}
HALF_M_ROPE["rope_parameters"]["partial_rotary_factor"] = 0.5
ROUTED = {"n_routed_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
GLM5 = ROUTED | {"num_key_value_heads": 2, "layer_types": ["linear_attention", "full_attention"], "hc_mult": 2}
GLM5 |= dict.fromkeys(["kv_lora_rank", "q_lora_rank", "v_head_dim", "qk_nope_head_dim", "index_head_dim"], 16)
GLM5 |= {"linear_head_dim": 16, "linear_num_heads": 2, "index_n_heads": 2, "hc_sinkhorn_iters": 2}
LATENT = ROUTED | {"num_key_value_heads": 2, "first_k_dense_replace": 2, "kv_lora_rank": 16, "q_lora_rank": 16}
LATENT |= dict.fromkeys(["v_head_dim", "qk_nope_head_dim", "qk_rope_head_dim"], 8)
LLAMA_WIDTHS = ["projector_input_dim", "projector_output_dim", "vision_output_dim"]
CANVAS = {"image_start_id": IDS["boi"], "image_end_id": IDS["eoi"], "newline_id": IDS["newline"]}
CANVAS |= {"slice_start_id": IDS["boa"], "slice_end_id": IDS["eoa"]}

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
    "qwen4": qwen("Qwen4", QWEN3 | {"depth": 1}, INDEXED, "Qwen3VL"),
    "qwen4_moe": qwen("Qwen4Moe", QWEN3 | {"depth": 1}, N_GRAMS, "Qwen3VL"),
    "qwen4_exp": qwen("Qwen4Exp", QWEN3 | {"depth": 1}, N_GRAMS, "Qwen3VL"),
    "llava-pixtral": pixtral("Llava", "mistral", 16, 1, 160, vision_feature_select_strategy="full"),
    "mistral3": pixtral("Mistral3", "mistral", 14, 2, 280),
    "mistral3-odd": pixtral(
        "Mistral3", "ministral3", 5, 3, 101, vision_feature_layer=-2, multimodal_projector_bias=True
    ),
    "lighton_ocr": pixtral("LightOnOcr", "qwen3", 14, 2, 280, "LightOnOcr"),
    "internvl": internvl(112, 14, {"attention_bias": True}),
    "internvl-odd": internvl(
        40, 5, {"norm_type": "rms_norm", "use_qk_norm": True, "layer_norm_eps": 0.1}, downsample_ratio=0.25
    ),
    "paligemma": seeing(
        "PaliGemma",
        {"model_type": "gemma2", "head_dim": 16},
        VIT | SIGLIP | {"image_size": 72, "patch_size": 14},
        "PaliGemma",
        [("SiglipImageProcessor", {"size": {"height": 72, "width": 72}, "image_seq_length": 25})],
        projection_dim=48,
    ),
    "glm4v": glm("Glm4v", "Glm4v", HALF_M_ROPE, {}, area(12_544, 200_000), area(12_544, 100_000)),
    "glm4v_moe": glm(
        "Glm4vMoe",
        "Glm4v",
        HALF_M_ROPE | ROUTED,
        {"image_size": 35, "patch_size": 7, "spatial_merge_size": 3, "attention_bias": True, "rms_norm_eps": 0.1},
        area(4000, 50_000) | {"patch_size": 7, "merge_size": 3},
        area(4000, 50_000) | {"patch_size": 7, "merge_size": 3, "max_duration": 4},
    ),
    "glm_ocr": glm("GlmOcr", "Glm46V", M_ROPE, {}, area(12_544, 200_000), area(12_544, 100_000)),
    "glm5_next": glm(
        "Glm5Next",
        "Glm5Next",
        GLM5,
        {"swiglu_limit": 1.0, "projection_intermediate_size": 40},
        {"max_image_tokens": 100},
        {"max_image_tokens": 70},
    ),
    "paddleocr_vl": seeing(
        "PaddleOCRVL",
        M_ROPE,
        VIT,
        "PaddleOCRVL",
        [("PaddleOCRVLImageProcessor", HALF | area(4096, 100_000))],
        vision_start_token_id=IDS["boi"],
        vision_end_token_id=IDS["eoi"],
    ),
    "exaone4_5": seeing(
        "Exaone4_5_",
        {"model_type": "exaone4", "layer_types": ["sliding_attention", "full_attention"]},
        QWEN2_5 | {"depth": 2, "hidden_size": 48, "num_heads": 6, "num_key_value_heads": 2},
        "Exaone4_5_",
        [("Qwen2VLImageProcessor", area(4096, 100_000)), ("Qwen2VLVideoProcessor", area(8192, 60_000))],
        video_token_id=IDS["video"],
    ),
    "minicpmv4_6": minicpm("MiniCPMV4_6", HYBRID),
    "minicpmv4_7": minicpm("MiniCPMV4_7", HYBRID | {"rope_parameters": M_ROPE["rope_parameters"]}, **CANVAS),
    "cohere2_vision": seeing(
        "Cohere2Vision",
        {"model_type": "cohere2"},
        VIT | SIGLIP | {"image_size": 96},
        "Cohere2Vision",
        [("Cohere2VisionImageProcessor", {"size": {"height": 96, "width": 96}, "patch_size": 3})],
        alignment_intermediate_size=80,
    ),
    "llama4": seeing(
        "Llama4",
        {"head_dim": 24, "num_local_experts": 2, "intermediate_size_mlp": 64},
        VIT | {"image_size": 84, "intermediate_size": 128} | dict.fromkeys(LLAMA_WIDTHS, 40),
        "Llama4",
        [("Llama4ImageProcessor", {"size": {"height": 84, "width": 84}})],
    ),
    "kimi_k25": seeing(
        "Kimi_K25",
        LATENT,
        VIT | {"pos_emb_height": 9, "pos_emb_width": 9},
        "Kimi_K25",
        [("Kimi_K25ImageProcessor", {"max_patches": 300}), ("Kimi_K25VideoProcessor", {"max_patches": 30})],
        projection_hidden_size=32,
        video_token_id=IDS["video"],
    ),
    "muse_glimmer": seeing(
        "MuseGlimmer",
        {"head_dim": 24},
        VIT | {"pos_emb_height": 6, "pos_emb_width": 6},
        "MuseGlimmer",
        [("MuseGlimmerImageProcessor", {"max_image_tokens": 90}), ("MuseGlimmerVideoProcessor", {})],
        video_token_id=IDS["video"],
        out_hidden_size=128,
        projector_hidden_size=40,
    ),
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
    "glmasr": listener("GlmAsr", VIT | {"intermediate_size": 128}, "llama", audio_token_id=IDS["audio"]),
    "audioflamingo3": listener("AudioFlamingo3", VIT, "qwen2", audio_token_id=IDS["audio"]),
    "granite_speech": granite_speech({}, {"cross_attention_frequency": 1}),
    "granite_speech-odd": granite_speech(
        {"context_size": 9, "max_pos_emb": 9, "conv_kernel_size": 6, "dim_head": 10, "num_layers": 3},
        {"hidden_size": 24, "layer_norm_eps": 0.1, "hidden_act": "silu"},
        group=12,
        rate=3,
    ),
    "qwen2_5_omni": omni("Qwen2_5Omni", QWEN2_5 | {"depth": 2}, {}, {}, {}),
    "qwen3_omni_moe": omni(
        "Qwen3OmniMoe",
        DEEPSTACK | {"depth": 2},
        EXPERTS | {"head_dim": 24},
        {"downsample_hidden_size": 6},
        HALF | {"patch_size": 16},
        position_id_per_seconds=13,
    ),
}

CASES = [(name, modality) for name, tiny in TINY.items() for modality in tiny.modalities]

# Tests that do not compare with transformers take one of the shorter lists below, to keep the suite quick.

_ALIKE = ["gemma4-large", "qwen3_vl_moe", "qwen3_5_moe", "qwen4", "qwen4_moe", "glm4v_moe"]
FAMILIES = [name for name in TINY if f"{name}-odd" not in TINY and name not in _ALIKE]
"""One checkpoint for each family's code. Of two variants it is the odd one, which is the smaller."""

_BORROWED = {(name, "image") for name in ("smolvlm", "qwen3_5", "qwen4_exp", "lighton_ocr", "llava-pixtral", "glm_ocr")}
_BORROWED |= {("minicpmv4_7", "image"), ("qwen3_omni_moe", "image"), ("audioflamingo3", "audio")}
TOWERS = [
    (name, modality)
    for name, modality in CASES
    if name in FAMILIES
    and (name, modality) not in _BORROWED
    and (modality != "video" or name in ("qwen2_vl", "kimi_k25"))
]
"""One case for each kind of graph. Most graphs for video are those for pictures."""

FEW = [("gemma4", "image"), ("gemma4", "audio"), ("qwen2_5_vl-odd", "image"), ("kimi_k25", "video")]
FEW += [("qwen2_vl", "video"), ("qwen3_asr", "audio"), ("granite_speech", "audio")]
"""Cases whose graphs hold between them every op that any family's does."""
