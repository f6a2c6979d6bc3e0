"""Small checkpoints, with the further facts that engines take for granted because published ones have them."""

import json
from copy import deepcopy
from functools import partial

import transformers as tf
from safetensors.torch import load_file, save_file

from tests import vocabulary
from tests.stock import Stock
from tests.tiny import TINY


def as_published(name, folder):
    """Write one, and return transformers' pipeline for it."""
    tiny = deepcopy(TINY[name])
    if "linear_attention" in tiny.config.get("text_config", {}).get("layer_types", ()):  # it has only compiled kernels
        tiny.config["text_config"]["layer_types"] = ["full_attention"] * 2
    if name.startswith("gemma4"):  # the interpreter takes a minute for every thousand tokens
        tiny.parts["image_processor"][1]["max_soft_tokens"] = 70
    if name == "voxtral":  # Mistral's tokenizer fails on an id beyond its own
        tiny.config["text_config"]["vocab_size"] = vocabulary.tekken()["config"]["default_vocab_size"]
    config = json.loads((tiny.write(folder) / "config.json").read_text())
    kind, text, weights = config["model_type"], config.get("text_config"), load_file(folder / "model.safetensors")
    if kind.startswith("gemma4"):
        config["vision_config"] |= {"default_output_length": 70, "num_soft_tokens": 280}
        for table in (tensor for key, tensor in weights.items() if "embed_tokens_per_layer" in key):
            table[0] = table[text["pad_token_id"]]  # vLLM takes the pad id to be 0
    if kind == "gemma3":
        tokenizer = tf.AutoTokenizer.from_pretrained(folder)
        tokenizer.add_tokens(["\n" * count for count in range(1, 5)])
        tokenizer.save_pretrained(folder)
    if kind == "cohere2_vision":
        text["logit_scale"] = 1.0  # vLLM applies it, and transformers does not
    if kind == "glm4v":
        text["attention_bias"] = True
    if kind == "glm_ocr":
        text["rope_parameters"]["partial_rotary_factor"] = 1.0
    if kind == "lfm2_vl":
        text |= {"conv_dim": text["hidden_size"], "block_dim": text["hidden_size"]}
    if kind == "qwen2_vl":
        config["vision_config"]["in_chans"] = 3
    if kind.startswith(("qwen3_vl", "qwen3_5", "minicpmv4_7")):
        text["rope_parameters"]["mrope_interleaved"] = True
    if kind == "qwen2_5_omni_thinker":
        config["vision_config"]["tokens_per_second"] = config["position_id_per_seconds"]  # vLLM reads the first
        weights = {f"thinker.{key}": each for key, each in weights.items()}
    if kind == "qwen3_asr":
        config["audio_config"]["conv_chunksize"] = 500
    if kind == "voxtral":
        _add_mistrals_format(folder, text, weights)
    save_file({key: each.clone() for key, each in weights.items()}, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))

    stock = Stock(folder, getattr(tf, tiny.model))
    if kind == "smolvlm":  # for a video, its processor would put a template of its own in the checkpoint's place
        own = stock.processor.chat_template
        stock.processor.apply_chat_template = partial(stock.processor.apply_chat_template, chat_template=own)
    return stock


def _add_mistrals_format(folder, text, weights):
    """Voxtral is published in two formats, and vLLM reads this one. The tower's tensors are left out."""
    names = {"embed_tokens": "tok_embeddings", "lm_head": "output", "self_attn": "attention", "mlp": "feed_forward"}
    names |= {"input_layernorm": "attention_norm", "post_attention_layernorm": "ffn_norm"}
    names |= {f"{part}_proj": f"w{part}" for part in "qkvo"} | {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
    tensors = {}
    for key, tensor in ((key, each) for key, each in weights.items() if "language_model" in key or "lm_head" in key):
        if "q_proj" in key or "k_proj" in key:  # its rotations pair neighbours, where transformers' pair halves
            tensor = tensor.unflatten(0, (-1, 2, text["head_dim"] // 2)).transpose(1, 2).flatten(0, 2)
        parts = (names.get(part, part) for part in key.split(".") if part not in ("language_model", "model"))
        tensors[".".join(parts)] = tensor.clone()
    save_file(tensors, folder / "consolidated.safetensors")

    mel = {"num_mel_bins": 128, "window_size": 400, "sampling_rate": 16_000, "hop_length": 160}
    tower = {"dim": 32, "n_layers": 2, "hidden_dim": 128, "n_heads": 2, "head_dim": 16, "vocab_size": 512}
    speech = {"encoder_args": tower | {"audio_encoding_args": mel}, "downsample_args": {"downsample_factor": 4}}
    sizes = {"dim": "hidden_size", "n_layers": "num_hidden_layers", "hidden_dim": "intermediate_size"}
    sizes |= {"n_heads": "num_attention_heads", "n_kv_heads": "num_key_value_heads", "norm_eps": "rms_norm_eps"}
    sizes |= {name: name for name in ("head_dim", "vocab_size", "max_position_embeddings")}
    params = {theirs: text[ours] for theirs, ours in sizes.items()} | {"multimodal": {"whisper_model_args": speech}}
    (folder / "params.json").write_text(json.dumps(params | {"rope_theta": text["rope_parameters"]["rope_theta"]}))
