"""Summaries, profiles, comparisons, drawings and plots."""

from dataclasses import replace
from xml.etree import ElementTree

import matplotlib
import pytest
import torch

import mmproj
from mmproj import builders, cli, plots, projectors
from mmproj.hir import ops
from mmproj.runtime.cpu.fused import attention
from mmproj.runtime.cpu.jit import instructions
from tests.inputs import sources
from tests.manifests import MANIFESTS, write_configs
from tests.samples import photo
from tests.tiny import CASES

matplotlib.use("agg")


def test_a_summary_needs_the_config_alone(tmp_path, capsys):
    assert (
        cli.main(
            ["inspect", str(write_configs(MANIFESTS["gemma-4-12B-it"], tmp_path)), "--modality", "image", "--graph"]
        )
        == 0
    )
    said = capsys.readouterr().out
    facts = "parameters  49,922,304", "266 tokens, 22.0 GFLOP", "model.vision_embedder.pos_norm.bias\n", "= layer_norm("
    assert [fact for fact in facts if fact not in said] == []


@pytest.mark.parametrize(
    ("flags", "fact"),
    [(["--phase", "precision"], "bfloat16["), (["--profile"], "of the ceiling"), (["--compare"], "no node is off")],
)
def test_the_inspect_command(tiny, capsys, flags, fact):
    assert cli.main(["inspect", str(tiny("gemma4")), "--device", "cpu", "--dtype", "bfloat16", *flags]) == 0
    assert capsys.readouterr().out.count(fact) >= 3


def test_a_profile_covers_every_product(front):
    plan, inputs = (
        front("qwen2_vl").pipeline("image").plan,
        mmproj.graph_inputs(front("qwen2_vl").config, "image", photo(90, 90)),
    )
    profile = mmproj.profile(plan, *inputs, runs=1)
    # 36 patches of 588 values; three blocks, 32 wide, with an MLP of 128; and a merger from 128 to 48 on 9 tokens.
    block = 36 * (4 * 32 * 32 + 2 * 32 * 128) + 2 * 36 * 36 * 32
    assert inputs[1] == [(84, 84)]
    assert sum(each.flops for each in profile.timings) == 2 * (36 * 588 * 32 + 3 * block + 9 * 128 * (128 + 48))


@pytest.mark.skipif(not instructions.chosen(), reason="there are no fused kernels here")
def test_a_comparison_points_at_the_guilty_node_alone(front, monkeypatch):
    ours = front("llava-odd")
    graph, inputs = mmproj.build_vision_projection_graph(ours.config), mmproj.graph_inputs(ours.config, "image")
    assert mmproj.compare(graph, ours.checkpoint, *inputs, device="cpu").guilty is None
    monkeypatch.setattr(attention, "launch", lambda *args, real=attention.launch: 2 * real(*args))
    comparison = mmproj.compare(graph, ours.checkpoint, *inputs, device="cpu")
    assert [node for node, error in comparison.errors.items() if error > 1e-4] == graph.hir.find(ops.attention)
    assert comparison.guilty is graph.hir.find(ops.attention)[0] and "attention is the first node" in repr(comparison)


def texts(graph):
    return [element.text for element in ElementTree.fromstring(graph._repr_svg_()).iter() if element.text]


@pytest.mark.parametrize(
    ("name", "blocks"),
    [("SmolVLM-256M-Instruct", 12), ("gemma-4-E2B-it", 12), ("whisper-base", 6), ("Qwen2.5-VL-3B-Instruct", 32)],
)
def test_a_drawing_folds_repeated_blocks(tmp_path, name, blocks):
    config = mmproj.load_config(write_configs(MANIFESTS[name], tmp_path))
    assert f"x {blocks}" in texts(
        builders.build_graph(config, builders.modalities(config)[-1 if "Qwen" not in name else 0])
    )


def test_names_stay_text_in_html_and_svg(front):
    hostile = "<script>&"
    graph = projectors.attach(projectors.raw_frames(), "audio", lambda x, w: projectors.layers.linear(x, w[hostile], 4))
    assert f"projector.{hostile}" in texts(graph)
    page = replace(front("qwen3_vl").encode_image(photo(64, 96)), fingerprint=hostile, modality=hostile)._repr_html_()
    assert "<script" not in page and "1 x 2 x 3" in page


@pytest.mark.parametrize(
    ("name", "modality"), [case for case in CASES if case[0] in ("smolvlm", "qwen3_vl", "voxtral", "gemma4_unified")]
)
def test_plots_show_every_token(front, name, modality):
    source = sources(modality)[0]
    tokens = len(front(name).encode(modality, source))
    for figure in (plots.similarity(front(name), source, 1), plots.components(front(name), source)):
        overlays = [place.images[1].get_array() for place in figure.axes if place.images]
        assert sum(torch.Size(overlay.shape[:2]).numel() for overlay in overlays) == tokens
    assert plots.grid(front(name), source).get_suptitle() == f"{tokens} tokens"
