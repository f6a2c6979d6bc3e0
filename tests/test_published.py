"""Graphs built from the published configs, against the published names and shapes."""

import json

import pytest
import torch
import transformers

import mmproj
from mmproj import builders
from mmproj.builders import modules_of
from mmproj.builders.table import MODEL_TYPES
from mmproj.hir import ops
from mmproj.runtime.cpu import kernels
from mmproj.runtime.cpu.fused.attention import fused_attention
from tests.manifests import MANIFESTS, shapes, write_configs
from tests.tiny import TINY


@pytest.mark.parametrize("name", MANIFESTS)
def test_a_graph_asks_for_exactly_the_published_tensors(tmp_path, name):
    config = mmproj.load_config(write_configs(MANIFESTS[name], tmp_path))
    assert {name: shape for hir in modules_of(config) for name, shape in hir.weights.items()} == shapes(MANIFESTS[name])
    for modality in builders.modalities(config):
        assert builders.encoder_for(config, modality).geometry(config)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_omitted_keys_take_the_familys_own_defaults(tmp_path, model_type):
    """A config that says nothing gives the very same graph as one with transformers' defaults written out."""
    kind = transformers.CONFIG_MAPPING[model_type]
    bare = {"model_type": model_type} | {section: {"initializer_range": 0.02} for section in kind.sub_configs}
    if model_type == "gemma3":  # its defaults do not fit each other
        bare["mm_tokens_per_image"] = 49
    if model_type == "exaone4_5":  # transformers insists on it
        bare["text_config"]["model_type"] = "exaone4"
    (tmp_path / "config.json").write_text(json.dumps(bare))
    from_bare = modules_of(mmproj.load_config(tmp_path))
    (tmp_path / "config.json").write_text(kind.from_pretrained(tmp_path).to_json_string(use_diff=False))
    assert [hir.output for hir in modules_of(mmproj.load_config(tmp_path))] == [hir.output for hir in from_bare]


def test_every_family_is_tested_against_transformers():
    tested = {getattr(transformers, tiny.model).config_class.model_type for tiny in TINY.values()}
    assert tested | {each.removesuffix("_thinker") for each in tested} == set(MODEL_TYPES)


def published(name, folder, **options):
    return mmproj.load_config(write_configs(MANIFESTS[name], folder), **options)


def test_input_keys_are_media_sizes_weights_constants(tmp_path):
    config = published("gemma-4-12B-it", tmp_path)
    hir, output, keys = mmproj.build_vision_projection_graph(config)
    assert keys[:2] == ("pixels", "sizes")
    assert set(keys[2:12]) == {name for name in shapes(MANIFESTS["gemma-4-12B-it"]) if "audio" not in name}
    assert keys[12:] == tuple(hir.constants) != ()
    assert output is hir.outputs["embeddings"] and output.width == 3840
    audio = mmproj.build_audio_projection_graph(config)
    assert audio.input_keys == ("samples", "sizes", "model.embed_audio.embedding_projection.weight")


def test_pinned_sizes_make_every_shape_a_number(tmp_path):
    graph = mmproj.build_vision_projection_graph(published("gemma-4-12B-it", tmp_path), sizes=[(672, 912), (48, 96)])
    assert graph.output.shape == (14 * 19 + 2, 3840)
    assert "sizes" not in graph.input_keys
    assert all(isinstance(extent, int) for node in graph.hir.nodes for extent in node.shape)


def test_costs_follow_from_the_graph(tmp_path):
    hir = mmproj.build_vision_projection_graph(published("SmolVLM-256M-Instruct", tmp_path)).hir
    block = 2 * 1024 * 768 * (4 * 768 + 2 * 3072) + 4 * 1024**2 * 768
    assert hir.flops([(512, 512)]) == 2 * 1024 * 768**2 + 12 * block + 2 * 64 * 12288 * 576


def test_no_work_is_spent_on_padding_or_doubled_frames(tmp_path):
    audio = mmproj.build_audio_projection_graph(published("Qwen2-Audio-7B-Instruct", tmp_path)).hir
    assert audio.flops([80_000]) < audio.flops([480_000]) / 6
    config = published("Qwen2-VL-2B-Instruct", tmp_path)
    still, video = (mmproj.build_vision_projection_graph(config, video=video).hir for video in (False, True))
    assert video.flops([(28, 28)]) - still.flops([(28, 28)]) == 2 * 4 * 588 * 1280


@pytest.mark.parametrize("name", ["Qwen2.5-VL-3B-Instruct", "gemma-4-E2B-it"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_rotary_tables_stay_float32(tmp_path, name, dtype):
    hir = mmproj.transform(mmproj.build_vision_projection_graph(published(name, tmp_path)), "cpu", dtype).hir
    turns = [node for op in (ops.rotate, kernels.whole_rotate, fused_attention) for node in hir.find(op)]
    assert {(node.dtype, node.operand("cos").dtype, node.operand("sin").dtype) for node in turns} == {
        (getattr(torch, dtype), torch.float32, torch.float32)
    }
