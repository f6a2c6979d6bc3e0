"""What `load` accepts from a folder, and what it refuses."""

import json
import multiprocessing
import pickle
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

import mmproj
from mmproj import CheckpointError, ConfigError
from tests.samples import photo, voice

FC1 = "model.vision_model.encoder.layers.1.mlp.fc1"


@pytest.fixture
def edited(tiny, tmp_path):
    """A copy of a checkpoint, with tensors replaced or removed, and with settings changed by dotted path."""

    def edit(name, tensors=None, file="config.json", settings=None):
        folder = shutil.copytree(tiny(name), tmp_path / "model")
        changed = load_file(tiny(name) / "model.safetensors") | (tensors or {})
        save_file({key: tensor for key, tensor in changed.items() if tensor is not None}, folder / "model.safetensors")
        content = json.loads((folder / file).read_bytes())
        for path, value in (settings or {}).items():
            *sections, key = path.split(".")
            place = content
            for section in sections:
                place = place[section]
            place[key] = value
        (folder / file).write_text(json.dumps(content))
        return folder

    return edit


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({f"{FC1}.bias": None}, f"1 tensor is missing .{FC1}.bias.: the weights must be"),
        ({f"{FC1}.weight": torch.zeros(32, 56)}, rf"wrong shape .{FC1}.weight is \[32, 56\], not \[56, 32\]"),
        ({f"{FC1}.weight": torch.zeros(56, 32, dtype=torch.int8)}, "quantised .* is torch.int8.: use a checkpoint"),
        ({f"{FC1}.weight": torch.zeros(56, 32, dtype=torch.float8_e4m3fn)}, "quantised"),
        ({f"{FC1}.weight": None, f"{FC1}.qweight": torch.zeros(32, 7, dtype=torch.int32)}, "quantised"),
        ({f"{FC1}.weight_scale": torch.ones(1)}, "quantised"),
    ],
)
def test_unusable_tensors_are_refused(edited, tensors, message):
    with pytest.raises(CheckpointError, match=message):
        mmproj.load(edited("idefics3", tensors))


def test_a_quantised_lm_does_not_matter(edited, front):
    layer = "model.text_model.layers.0.mlp.up_proj"
    tensors = {f"{layer}.weight": None, f"{layer}.qweight": torch.zeros(48, 8, dtype=torch.int32)}
    folder = edited("idefics3", tensors, settings={"quantization_config": {"quant_method": "awq", "bits": 4}})
    results = (
        each.encode_image(photo(30, 40)).tensor for each in (mmproj.load(folder, device="cpu"), front("idefics3"))
    )
    assert torch.equal(*results)


@pytest.mark.parametrize(
    ("name", "file", "path", "value"),
    [
        ("idefics3", "config.json", "vision_config.hidden_act", "mish"),
        ("idefics3", "config.json", "vision_config.hidden_size", "32"),
        ("idefics3", "config.json", "vision_config.patch_size", 0),
        ("idefics3", "processor_config.json", "image_processor.resample", 0),
        ("idefics3", "processor_config.json", "image_processor.do_resize", False),
        ("llava-odd", "config.json", "vision_feature_layer", [-1, -9]),
        ("llava-odd", "config.json", "vision_feature_select_strategy", "full"),
        ("llava-odd", "config.json", "vision_config.model_type", "dinov2"),
        ("llava-odd", "processor_config.json", "image_processor.do_pad", True),
        ("gemma4", "config.json", "audio_config.attention_context_right", 2),
        ("gemma4", "config.json", "vision_config.num_key_value_heads", 1),
        ("gemma4", "processor_config.json", "feature_extractor.preemphasis", 0.97),
        ("qwen2_vl", "config.json", "vision_config.rope_parameters.rope_type", "yarn"),
        ("qwen3_vl", "processor_config.json", "video_processor.cap_pixels_per_frame", True),
        ("whisper", "preprocessor_config.json", "dither", 1.0),
        ("llava-pixtral", "config.json", "vision_feature_select_strategy", "default"),
        ("mistral3", "processor_config.json", "spatial_merge_size", 1),
        ("internvl", "config.json", "vision_config.use_mean_pooling", False),
        ("internvl", "config.json", "vision_config.image_size", [112, 224]),
        ("glm5_next", "processor_config.json", "image_processor.patch_expand_factor", 2),
        ("exaone4_5", "config.json", "vision_config.num_key_value_heads", 4),
        ("minicpmv4_6", "config.json", "merger_times", 2),
        ("minicpmv4_6", "processor_config.json", "video_processor.stack_frames", 3),
        ("kimi_k25", "config.json", "vision_config.merge_kernel_size", [2, 1]),
        ("muse_glimmer", "config.json", "vision_config.pos_emb_width", 8),
        ("granite_speech", "config.json", "downsample_rate", 4),
        ("granite_speech", "processor_config.json", "audio_processor.melspec_kwargs.n_fft", 1024),
        ("glmasr", "config.json", "audio_config.rope_parameters.partial_rotary_factor", 1.0),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(edited, name, file, path, value):
    with pytest.raises(ConfigError, match=rf"^{path.split('.')[-1]}=.*\({file}.*is not supported"):
        mmproj.load(edited(name, file=file, settings={path: value}))


def test_an_unknown_model_type_lists_the_known_ones(edited):
    with pytest.raises(ConfigError, match=r"model_type 'bert' is not supported; choose from .*gemma3, .*whisper"):
        mmproj.load(edited("whisper", settings={"model_type": "bert"}))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("idefics3", {"max_pixels": 5}, "no option 'max_pixels'; its options are do_image_splitting, size"),
        ("voxtral", {"language": "en"}, "no option 'language'; it has no preprocessing options"),
        ("idefics3", {"do_image_splitting": "no"}, r"do_image_splitting='no' \(your options\)"),
        ("idefics3", {"size": {"height": 5}}, "longest_edge alone"),
        ("gemma4", {"max_soft_tokens": 100}, "mmproj implements 70, 140, 280, 560, 1120"),
        ("gemma3-odd", {"pan_and_scan_max_num_crops": 2}, "no effect without do_pan_and_scan"),
        ("qwen2_vl", {"video_fps": 1, "video_num_frames": 4}, "either video_fps or video_num_frames"),
        ("qwen2_vl", {"video_fps": 1, "video_do_sample_frames": False}, "no effect with video_do_sample_frames=False"),
        ("qwen2_vl", {"max_pixels": 5}, "below min_pixels"),
        ("whisper", {"dtype": "int4"}, "dtype 'int4' is not supported; choose from auto, float32"),
        ("whisper", {"device": "cuda:99"}, "device 'cuda:99' cannot be used"),
        ("whisper", {"device": "abacus"}, "device 'abacus' cannot be used"),
        ("whisper", {"revision": "main"}, "is a folder"),
    ],
)
def test_an_option_is_applied_or_refused(tiny, name, options, message):
    with pytest.raises(ConfigError, match=message):
        mmproj.load(tiny(name), **options)


def test_a_modality_that_the_model_lacks(front):
    with pytest.raises(ConfigError, match="this gemma4 model takes no audio; it takes image and video"):
        front("gemma4-large").encode_audio((voice(900), 16_000))
    with pytest.raises(ConfigError, match="takes no image; it takes audio"):
        mmproj.build_vision_projection_graph(front("whisper").config)


@pytest.mark.parametrize(
    ("value", "dtype", "advice"), [(torch.nan, "float32", "damaged"), (6e4, "float16", "dtype='bfloat16'")]
)
def test_a_result_that_is_not_finite_is_an_error(edited, value, dtype, advice):
    loaded = mmproj.load(edited("idefics3", {f"{FC1}.weight": torch.full((56, 32), value)}), dtype=dtype)
    with pytest.raises(mmproj.NonFiniteError, match=f"item 0 .*inf or NaN.*{advice}"):
        loaded.encode_image([photo(30, 40)])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "adapter_config.json").write_text("{}"), "both a whole model and an adapter"),
        (
            lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"),
            "Pickled weights are never read",
        ),
        (
            lambda folder: (folder / "model.safetensors").write_text("version https://git-lfs"),
            "model.safetensors cannot be read",
        ),
        (lambda folder: (folder / "config.json").write_text("{"), "config.json .* cannot be read as JSON"),
        (lambda folder: (folder / "config.json").write_text("[" * 100_000), "config.json .* nested more than"),
        (lambda folder: (folder / "config.json").write_text('{"a":' * 300 + "0" + "}" * 300), "nested more than"),
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: (folder / "processor_config.json").unlink(), "preprocessor_config.json is missing; copy it"),
    ],
)
def test_a_folder_that_is_not_a_whole_model(edited, damage, message):
    damage(folder := edited("idefics3"))
    with pytest.raises(mmproj.MmprojError, match=message):
        mmproj.load(folder)


def test_an_index_cannot_point_outside_its_folder(edited):
    folder = edited("whisper")
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"x": "../other.safetensors"}}))
    with pytest.raises(CheckpointError, match="files that lie beside it"):
        mmproj.load(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it(edited, encoding):
    path = edited("whisper") / "config.json"
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert mmproj.load_config(path.parent).model_type == "whisper"


def test_qwen3_asr_in_its_original_layout(tiny, front, tmp_path):
    def renamed(name):
        return name.replace("multi_modal_projector.linear_", "audio_tower.proj").replace("model.", "thinker.", 1)

    tensors = load_file(tiny("qwen3_asr") / "model.safetensors")
    save_file({renamed(name): tensor for name, tensor in tensors.items()}, tmp_path / "model.safetensors")
    thinker = json.loads((tiny("qwen3_asr") / "config.json").read_bytes())
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_asr", "thinker_config": thinker}))
    results = (
        each.encode_audio((voice(30_000), 16_000)).tensor
        for each in (mmproj.load(tmp_path, device="cpu"), front("qwen3_asr"))
    )
    assert torch.equal(*results)


def resaved(source, folder, rename, **metadata):
    shutil.copytree(source, folder)
    tensors = load_file(source / "model.safetensors")
    save_file(
        {new: t.clone() for key, t in tensors.items() for new in rename(key)}, folder / "model.safetensors", metadata
    )
    return folder


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("qwen3_5", "model.visual.", "model.language_model.visual."),
        ("qwen3_vl", "model.visual.", "visual."),
        ("qwen2_vl", "visual.", "base_model.model.model.visual."),
        ("idefics3", "model.", "module.model."),
        ("llava-odd", "vision_tower.", "vision_tower._orig_mod."),
        ("gemma4", ".self_attn.", "._checkpoint_wrapped_module.self_attn."),
    ],
)
def test_a_tower_is_found_under_any_one_prefix(tiny, front, tmp_path, name, old, new):
    moved = mmproj.load(resaved(tiny(name), tmp_path / "moved", lambda key: [key.replace(old, new, 1)]), device="cpu")
    assert set(moved.checkpoint) != set(front(name).checkpoint) and moved.fingerprint == front(name).fingerprint
    assert moved.encode_image(photo(40, 50)).tensor.equal(front(name).encode_image(photo(40, 50)).tensor)


def test_a_token_table_is_found_as_a_sharded_trainer_saves_it(tiny, front, tmp_path):
    folder = resaved(
        tiny("gemma4"), tmp_path / "moved", lambda key: [key.replace("language_model.", "language_model.model.")]
    )
    asked = [{"role": "user", "content": "Hello"}]
    moved, wanted = (each.prepare(asked).embedded() for each in (mmproj.load_prompter(folder), front("gemma4")))
    assert all(map(torch.equal, moved, wanted))


def test_a_tower_under_two_prefixes_is_refused(tiny, tmp_path):
    with pytest.raises(CheckpointError, match=r"a visual under each of 'student\.model' and 'teacher\.model'"):
        mmproj.load(resaved(tiny("qwen3_vl"), tmp_path / "both", lambda key: [f"student.{key}", f"teacher.{key}"]))


def test_a_conversion_for_mlx_is_named_as_the_cause(tiny, tmp_path):
    folder = resaved(
        tiny("qwen2_vl"), tmp_path / "mlx", lambda key: [key.replace("visual", "vision_tower")], format="mlx"
    )
    with pytest.raises(CheckpointError, match="a conversion for MLX"):
        mmproj.load(folder)


def test_a_checkpoint_that_was_overwritten_is_not_mixed_in(edited):
    ours = mmproj.load(folder := edited("llava-odd"), device="cpu")
    prompt = ours.prepare([{"role": "user", "content": [ours.encode_image(photo(40, 40)), "Hello"]}])
    prompt.embedded()
    save_file({key: t * 2 for key, t in load_file(folder / "model.safetensors").items()}, folder / "model.safetensors")
    with pytest.raises(CheckpointError, match="has changed or gone since it was loaded; load it again"):
        prompt.embedded()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_encodes_on_threads_of_its_own(front):
    ours, picture, before = front("qwen2_vl"), photo(400, 400), torch.get_num_threads()

    def child():
        sys.exit(torch.get_num_threads() != 3 or not ours.encode_image(picture).tensor.equal(wanted))

    torch.set_num_threads(3)
    try:
        wanted = ours.encode_image(picture).tensor
        (process := multiprocessing.get_context("fork").Process(target=child)).start()
        assert ours.encode_image(picture).tensor.equal(wanted)
    finally:
        torch.set_num_threads(before)
    process.join(60)
    process.kill()
    assert process.exitcode == 0


def test_a_pickled_front_end_has_its_settings_and_reads_its_weights_when_it_must(tiny, monkeypatch):
    ours = mmproj.load(tiny("qwen2_vl"), device="cpu", dtype="float16", max_pixels=5000, cache=mmproj.Cache(2**20))
    wanted = ours.encode_image(photo(90, 90))
    with monkeypatch.context() as patch:
        patch.setattr(mmproj.runtime, "bind_all", lambda *args: pytest.fail("it loaded the tower"))
        other = pickle.loads(pickle.dumps(ours))
        assert len(other.prepare([{"role": "user", "content": [wanted]}]).items) == 1
    result = other.encode_image(photo(90, 90))
    assert result.tensor.equal(wanted.tensor) and result.settings == wanted.settings
    assert (other._cache.hits, other._cache.misses) == (0, 1)


def test_a_mapped_data_set_is_not_served_from_another_dtypes_cache(tiny, tmp_path):
    import datasets

    def mapped(dtype):
        ours = mmproj.load(tiny("llava-odd"), device="cpu", dtype=dtype)
        return rows.map(lambda row: {"dtype": ours.encode_image(photo(row["side"], 40)).settings["dtype"]})[0]["dtype"]

    datasets.Dataset.from_dict({"side": [30]}).save_to_disk(tmp_path)
    rows = datasets.load_from_disk(tmp_path)
    assert [mapped("float32"), mapped("float16")] == ["float32", "float16"]


def test_an_embedding_needs_neither_transformers_nor_the_compiler(tiny):
    program = f"""
import sys, numpy, mmproj
front = mmproj.load({str(tiny("gemma4"))!r}, device="cpu")
front.encode_image(numpy.zeros((9, 9), "uint8")), front.encode_audio((numpy.ones(9000), 16000))
print([name for name in ("transformers", "torchvision", "torch._dynamo") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"
