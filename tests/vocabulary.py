"""Small tokenizers with each family's special tokens, and chat templates in each family's manner."""

import base64

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

_BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())
# Merges across the edges of a layout's text show whether it is tokenised together with its neighbours.
_MERGES = [
    ("Ċ", "Ċ"),
    ("ĊĊ", "Ċ"),
    ("Ġ", "0"),
    ("t", "h"),
    ("th", "e"),
    ("Ġ", "the"),
    (":", "Ġ"),
    ("Ċ", "F"),
    (".", "Ċ"),
]
_ROLES = ["pad", "bos", "eos", "turn", "image", "video", "audio", "boi", "eoi", "boa", "eoa"]
IDS = {role: len(_BYTES) + len(_MERGES) + number for number, role in enumerate(_ROLES)}
IDS["newline"] = _BYTES.index("Ċ")

GEMMA4 = {"image": "<|image|>", "video": "<|video|>", "audio": "<|audio|>", "boi": "<|image>", "eoi": "<image|>"}
GEMMA4 |= {"boa": "<|audio>", "eoa": "<audio|>"}
GEMMA3 = {"image": "<image_soft_token>", "boi": "<start_of_image>", "eoi": "<end_of_image>"}
QWEN = {"image": "<|image_pad|>", "video": "<|video_pad|>", "boi": "<|vision_start|>", "eoi": "<|vision_end|>"}
IDEFICS = {"image": "<image>", "boi": "<fake_token_around_image>", "eoi": "<global-img>", "eos": "<end_of_utterance>"}
GLM = {"image": "<|image|>", "video": "<|video|>", "boi": "<|begin_of_image|>", "eoi": "<|end_of_image|>"}
GLM |= {"boa": "<|begin_of_video|>", "eoa": "<|end_of_video|>"}
TILES = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]


def _template(bos="", **marks):
    branches = "".join(f"{{% elif part.type == '{kind}' %}}{mark}" for kind, mark in marks.items())
    return (
        bos + "{% for message in messages %}<turn>{{ message.role }}{{ '\\n' }}"
        "{% if message.content is string %}{{ message.content | trim }}{% else %}{% for part in message.content %}"
        "{% if part.type == 'text' %}{{ part.text | trim }}" + branches + "{% endif %}{% endfor %}{% endif %}"
        "{{ eos_token }}{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}<turn>assistant{{ '\\n' }}{% endif %}"
    )


def _tokenizer(spellings, named=None, more=(), adds_bos=False):
    import transformers as tf

    tokens = {role: f"<{role}_>" for role in _ROLES} | {"turn": "<turn>"} | spellings
    vocabulary = {token: number for number, token in enumerate([*_BYTES, *map("".join, _MERGES)])}
    core = Tokenizer(models.BPE(vocabulary, _MERGES))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(False, use_regex=False), decoders.ByteLevel()
    core.add_special_tokens([*(tokens[role] for role in _ROLES), *more])
    if adds_bos:
        core.post_processor = processors.TemplateProcessing(f"{tokens['bos']} $A", None, [(tokens["bos"], IDS["bos"])])
    extra = {f"{name}_token": tokens.get(role, role) for name, role in (named or {}).items()}
    ends = {f"{role}_token": tokens[role] for role in ("pad", "bos", "eos")}
    return tf.PreTrainedTokenizerFast(tokenizer_object=core, extra_special_tokens=extra, **ends)


def for_processor(name):
    """A tokenizer and a template."""
    if name.startswith("Cohere"):
        tokens = {"image": "<|IMG_PATCH|>", "boi": "<|START_OF_IMG|>", "eoi": "<|END_OF_IMG|>"}
        named = {"image": "image", "boi": "boi", "eoi": "eoi", "img_line_break": "boa"}
        return _tokenizer(tokens | {"boa": "<|IMG_LINE_BREAK|>"}, named), _template(image=tokens["image"])
    if name.startswith("Llama4"):
        tokens = {"image": "<|patch|>", "boi": "<|image_start|>", "eoi": "<|image_end|>"}
        more = ["<|image|>", "<|tile_x_separator|>", "<|tile_y_separator|>"]
        return _tokenizer(tokens, more=more, adds_bos=True), _template("{{ bos_token }}", image="<|image|>")
    if name.startswith("Kimi"):
        tokens = {"image": "<|media_pad|>", "video": "<|kimi_k25_video_placeholder|>"}
        tokenizer = _tokenizer(
            tokens, {role: role for role in tokens}, [f"<|media_{part}|>" for part in ("begin", "content", "end")]
        )
        image = "<|media_begin|>image<|media_content|><|media_pad|><|media_end|>"
        return tokenizer, _template(image=image, video=tokens["video"])
    if name.startswith("MiniCPM"):
        tokens = QWEN | {"boi": "<image>", "eoi": "</image>", "boa": "<slice>", "eoa": "</slice>"}
        named = {"image_start": "boi", "image_end": "eoi", "slice_start": "boa", "slice_end": "eoa"}
        named |= {"image": "image", "video": "video", "image_id_start": "<image_id>", "image_id_end": "</image_id>"}
        marks = {kind: QWEN[kind] + "{{ '\\n' }}" for kind in ("image", "video")}
        return _tokenizer(tokens, named, ["<image_id>", "</image_id>"]), _template(**marks)
    if name.startswith("Muse"):
        tokens = {"image": "<|patch|>", "video": "<|video|>", "boi": "<|image_start|>", "eoi": "<|image_end|>"}
        more = [f"<|vid_{mark}|>" for mark in ("start", "frame_separator", "end")]
        return _tokenizer(tokens, more=more), _template(image="<|patch|>", video="<|video|>")
    if "Omni" in name:
        tokens = QWEN | {"audio": "<|AUDIO|>", "boa": "<|audio_bos|>", "eoa": "<|audio_eos|>"}
        named = {"vision_bos": "boi", "vision_eos": "eoi", "audio_bos": "boa", "audio_eos": "eoa"}
        marks = {kind: QWEN["boi"] + QWEN[kind] + QWEN["eoi"] for kind in ("image", "video")}
        marks["audio"] = "<|audio_bos|><|AUDIO|><|audio_eos|>"
        return _tokenizer(tokens, named | {kind: kind for kind in marks}), _template(**marks)
    if name.startswith("GlmAsr"):
        tokens = {"audio": "<|pad|>", "boa": "<|begin_of_audio|>", "eoa": "<|end_of_audio|>"}
        return _tokenizer(tokens), _template(audio="<|begin_of_audio|><|pad|><|end_of_audio|>")
    if name.startswith("GraniteSpeech"):  # its template takes no parts
        template = "{% for m in messages %}<turn>{{ m.role + ': ' + m.content + eos_token }}{% endfor %}"
        return _tokenizer(
            {"audio": "<|audio|>"}
        ), template + "{% if add_generation_prompt %}<turn>assistant: {% endif %}"
    if name.startswith("AudioFlamingo"):
        return _tokenizer({"audio": "<sound>"}), _template(audio="<sound>")
    if name.startswith("Pixtral"):
        tokens = {"image": "[IMG]", "boi": "[IMG_BREAK]", "eoi": "[IMG_END]"}
        return _tokenizer(tokens, adds_bos=True), _template("{{ bos_token }}", image="[IMG]")
    if name.startswith("LightOn"):
        named = {"image": "image", "image_break": "boi", "image_end": "eoi"}
        return _tokenizer(QWEN, named), _template(image=QWEN["image"])
    if name.startswith("InternVL"):
        tokens = {"image": "<IMG_CONTEXT>", "video": "<video>", "boi": "<img>", "eoi": "</img>"}
        named = {"context_image": "image", "video": "video", "start_image": "boi", "end_image": "eoi"}
        return _tokenizer(tokens, named), _template(image="<IMG_CONTEXT>{{ '\\n' }}", video="<video>{{ '\\n' }}")
    if name.startswith("PaliGemma"):
        return _tokenizer({"image": "<image>"}, {"image": "image"}), None
    if name.startswith(("Glm4", "Glm5")):
        marks = {kind: f"<|begin_of_{kind}|><|{kind}|><|end_of_{kind}|>" for kind in ("image", "video")}
        return _tokenizer(GLM), _template(**marks)
    if name.startswith("Paddle"):
        tokens = {"image": "<|IMAGE_PLACEHOLDER|>", "boi": "<|IMAGE_START|>", "eoi": "<|IMAGE_END|>"}
        return _tokenizer(tokens, {"image": "image"}), _template(image=tokens["boi"] + tokens["image"] + tokens["eoi"])
    if name.startswith("Exaone"):
        marks = {kind: f"<vision>{QWEN[kind]}</vision>" for kind in ("image", "video")}
        return _tokenizer(QWEN | {"boi": "<vision>", "eoi": "</vision>"}), _template(**marks)
    if name.startswith("Gemma4"):
        marks = {kind: GEMMA4[kind] for kind in ("image", "video", "audio")}
        return _tokenizer(GEMMA4, {role: role for role in GEMMA4 if role != "video"}), _template(
            "{{ bos_token }}", **marks
        )
    if name.startswith("Gemma3"):
        tokenizer = _tokenizer(GEMMA3, {role: role for role in GEMMA3}, adds_bos=True)
        return tokenizer, _template("{{ bos_token }}", image=GEMMA3["boi"])
    if name.startswith(("Idefics3", "SmolVLM")):
        return _tokenizer(IDEFICS, more=TILES), _template(image="<image>", video="<video>")
    if name.startswith("LlavaOnevision"):
        return _tokenizer({"image": "<image>", "video": "<video>"}), _template(image="<image>", video="<video>")
    if name.startswith("Lfm2"):
        marks = [f"<|img_row_{row}_col_{column}|>" for row in range(1, 11) for column in range(1, 11)]
        tokens = {"image": "<image>", "boi": "<|image_start|>", "eoi": "<|image_end|>", "boa": "<|img_thumbnail|>"}
        return _tokenizer(tokens, more=marks, adds_bos=True), _template("{{ bos_token }}", image="<image>")
    if name.startswith("Llava"):
        return _tokenizer({"image": "<image>"}, adds_bos=True), _template(image="<image>{{ '\\n' }}")
    if name.startswith("Qwen2Audio"):
        tokens = {"audio": "<|AUDIO|>", "boa": "<|audio_bos|>", "eoa": "<|audio_eos|>"}
        return _tokenizer(tokens), _template(audio="Audio: <|audio_bos|><|AUDIO|><|audio_eos|>{{ '\\n' }}")
    if name.startswith("Qwen3ASR"):
        tokens = {"audio": "<|audio_pad|>", "boa": "<|audio_start|>", "eoa": "<|audio_end|>"}
        named = {"audio": "audio", "audio_bos": "boa", "audio_eos": "eoa"}
        return _tokenizer(tokens, named), _template(audio="<|audio_start|><|audio_pad|><|audio_end|>")
    return _tokenizer(QWEN), _template(**{kind: QWEN["boi"] + QWEN[kind] + QWEN["eoi"] for kind in ("image", "video")})


def tekken():
    """A small file in Mistral's format, with its control tokens in their published places."""
    named = {0: "<unk>", 1: "<s>", 2: "</s>", 3: "[INST]", 4: "[/INST]", 11: "<pad>", 17: "[SYSTEM_PROMPT]"}
    named |= {18: "[/SYSTEM_PROMPT]", 24: "[AUDIO]", 25: "[BEGIN_AUDIO]", 34: "[TRANSCRIBE]"}
    others = ["[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]"]
    named |= dict(enumerate(others, 5)) | {13: "[PREFIX]", 14: "[MIDDLE]", 15: "[SUFFIX]", 19: "[TOOL_CONTENT]"}
    words = [bytes([byte]) for byte in range(256)] + [
        b"he",
        b"th",
        b" t",
        b"the",
        b" the",
        b"\n\n",
        b"is",
        b" is",
        "é".encode(),
    ]
    pattern = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    mel = {"num_mel_bins": 128, "hop_length": 160, "window_size": 400}
    return {
        "config": {
            "pattern": pattern,
            "num_vocab_tokens": len(words),
            "default_vocab_size": 40 + len(words),
            "default_num_special_tokens": 40,
            "version": "v7",
        },
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(word).decode(), "token_str": None}
            for rank, word in enumerate(words)
        ],
        "special_tokens": [
            {"rank": rank, "token_str": named.get(rank, f"<SPECIAL_{rank}>"), "is_control": True} for rank in range(40)
        ],
        "audio": {"sampling_rate": 16_000, "frame_rate": 12.5, "chunk_length_s": 30.0, "audio_encoding_config": mel},
    }
