"""Saved graphs, extracted front ends, and projectors of one's own."""

import copy
import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import mmproj
from mmproj import builders, cli, projectors
from mmproj.hir import serial
from tests.inputs import graph_inputs, sources
from tests.samples import error
from tests.stock import conversations
from tests.tiny import TOWERS


@pytest.mark.parametrize(("name", "modality"), TOWERS)
def test_a_graph_loads_back_equal(front, tmp_path, name, modality):
    sizes = graph_inputs(front(name), modality)[1]
    for graph in (builders.build_graph(front(name).config, modality, pinned) for pinned in (None, sizes)):
        mmproj.save_graph(graph, tmp_path / "graph.json")
        assert mmproj.load_graph(tmp_path / "graph.json") == graph


def test_a_bundle_of_format_1_runs_in_a_new_process():
    """It was written once and must never be written again. No family's builder is called for its graph."""
    folder = Path(__file__).parent / "bundles/version-1"
    program = f"""
import mmproj, torch
graph = mmproj.load_graph({str(folder / "mmproj_graph.json")!r})
run = mmproj.bind(graph, mmproj.open_checkpoint({str(folder)!r}), "cpu")
clip = torch.linspace(-1, 1, 100)
loaded = mmproj.load({str(folder)!r}, device="cpu").encode_audio((clip, 16000))
print([run(clip, [100]).tolist(), loaded.tensor.tolist()])
"""
    results = torch.tensor(json.loads(subprocess.check_output([sys.executable, "-c", program])))
    weights = load_file(folder / "model.safetensors")
    frames = torch.nn.functional.pad(torch.linspace(-1, 1, 100), (0, 28)).reshape(4, 32)
    wanted = frames @ weights["projector.linear.weight"].T + weights["projector.linear.bias"]
    assert max(error(result, wanted) for result in results) < 1e-5


@pytest.mark.parametrize(
    ("change", "signed", "message"),
    [
        (lambda saved: saved.update(version=3), False, "format version 3; upgrade mmproj"),
        (lambda saved: saved.pop("format"), False, "not a saved graph"),
        (lambda saved: saved["nodes"][1][1].append(1), False, "does not match its checksum"),
        (
            lambda saved: saved["nodes"][1].__setitem__(0, "teleport"),
            True,
            "the op 'teleport', which this mmproj lacks",
        ),
        (lambda saved: saved["nodes"][1][1].__setitem__(0, {"node": 99}), True, "node 1 is malformed"),
        (lambda saved: saved["nodes"][1][1].__setitem__(2, 7), True, "the range lies outside the axis"),
    ],
)
def test_a_damaged_or_unknown_graph_is_refused(front, tmp_path, change, signed, message):
    saved = json.loads(json.dumps(serial.to_json(mmproj.build_audio_projection_graph(front("whisper").config).hir)))
    change(saved)
    if signed:
        saved["sha256"] = serial._digest({key: saved[key] for key in ("nodes", "outputs", "spellings", "roles")})
    (path := tmp_path / "graph.json").write_text(json.dumps(saved))
    with pytest.raises(mmproj.GraphError, match=f"graph.json cannot be loaded: .*{message}"):
        mmproj.load_graph(path)


@pytest.mark.parametrize("name", ["qwen3_vl", "voxtral"])
def test_an_extracted_front_end_is_the_same_front_end(tiny, front, tmp_path, name):
    assert cli.main(["extract", str(tiny(name)), "--out", str(tmp_path / "front")]) == 0
    extracted, messages = mmproj.load(tmp_path / "front", device="cpu"), conversations(name)[0]
    ours, wanted = extracted.prepare(messages), front(name).prepare(messages)
    assert extracted.fingerprint == front(name).fingerprint and ours.input_ids.equal(wanted.input_ids)
    assert all(a.embedding.tensor.equal(b.embedding.tensor) for a, b in zip(ours.items, wanted.items, strict=True))
    assert not [key for key in extracted.checkpoint if "language_model" in key]
    with pytest.raises(mmproj.CheckpointError, match="is not empty"):
        mmproj.extract(tiny(name), tmp_path / "front")


HEADS = {
    "linear": projectors.linear(24),
    "stacked": projectors.mlp(24, stack=3),
    "pool": projectors.soft_pool(24, tokens=5),
    "cross": projectors.cross_attention(24, tokens=4, heads=2),
}
BASES = {"patches": projectors.raw_patches(32, 8), "frames": projectors.raw_frames(160)}


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize(
    ("base", "modality"),
    [("patches", "image"), ("frames", "audio"), ("qwen2_5_vl", "image"), ("qwen3_vl", "video"), ("qwen3_asr", "audio")],
)
def test_a_projector_trains_saves_and_loads(tiny, tmp_path, base, modality, head):
    torch.manual_seed(0)
    projector, items = (
        projectors.Projector(BASES.get(base) or tiny(base), modality, HEADS[head], device="cpu"),
        sources(modality),
    )
    optimiser, losses = torch.optim.Adam(projector.parameters(), 2e-2), []
    for _ in range(8):
        optimiser.zero_grad()
        losses.append((torch.cat(projector(items)) - 1).square().mean())
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < 0.8 * losses[0] and all(parameter.grad.any() for parameter in projector.parameters())

    projector.save(tmp_path / "bundle")
    mmproj.embed(loaded := mmproj.load(tmp_path / "bundle", device="cpu"), enumerate(items), tmp_path / "store")
    assert loaded.modalities == (modality,)
    for number, item in enumerate(items):
        stored = mmproj.open_store(tmp_path / "store")[number].tensor
        assert error(stored, projector(item).detach()) < 1e-4
        assert stored.shape == (mmproj.count_tokens(loaded.config, **{modality: item}), 24)


@pytest.mark.parametrize(("name", "modality"), TOWERS)
def test_any_tower_takes_a_head_and_trains_through(tiny, front, name, modality):
    graph = projectors.attach(front(name).config, modality, HEADS["stacked"])
    first = next(iter(graph.hir.weights))
    projector = projectors.Projector(tiny(name), modality, HEADS["stacked"], train=["projector.", first], device="cpu")
    projector(sources(modality)[0]).square().sum().backward()
    assert projector.get_parameter(first.replace(".", "/")).grad.isfinite().all()


def test_gradients_are_torchs_own(tiny, front):
    graph, checkpoint = (
        mmproj.build_audio_projection_graph(front("gemma4_unified").config),
        front("gemma4_unified").checkpoint,
    )
    module, clip = projectors.GraphModule(graph, checkpoint, "model.embed_audio", "cpu"), torch.linspace(-1, 1, 1280)
    module(clip, [1280]).square().sum().backward()
    weight = checkpoint["model.embed_audio.embedding_projection.weight"].clone().requires_grad_()
    (torch.nn.functional.rms_norm(clip.view(2, 640), [640], eps=1e-6) @ weight.T).square().sum().backward()
    assert error(next(module.parameters()).grad, weight.grad) < 1e-5
    with pytest.raises(mmproj.ConfigError, match="no weight of the graph starts with 'typo'"):
        projectors.GraphModule(graph, checkpoint, "typo")


def test_a_bundle_keeps_its_options_and_its_graph_counts_toward_its_fingerprint(tiny, tmp_path):
    def doubled(x, w):
        return HEADS["linear"](x, w) * 2

    for name, head in (("plain", HEADS["linear"]), ("doubled", doubled)):
        torch.manual_seed(0)
        projectors.Projector(tiny("qwen2_vl"), "image", head, device="cpu", max_pixels=5000).save(tmp_path / name)
    plain, other = (mmproj.load(tmp_path / name) for name in ("plain", "doubled"))
    assert plain.fingerprint != other.fingerprint and mmproj.count_tokens(plain.config, size=(900, 900)) == 16


def test_a_projector_on_frames_streams(tmp_path):
    projectors.Projector(BASES["frames"], "audio", HEADS["stacked"]).save(tmp_path / "bundle")
    loaded, clip = mmproj.load(tmp_path / "bundle", device="cpu"), sources("audio")[0]
    stream = loaded.stream_audio(16_000)
    assert (
        error(
            torch.cat([stream.push(clip[0][:1234]), stream.push(clip[0][1234:]), stream.finish()]),
            loaded.encode_audio(clip).tensor,
        )
        < 1e-4
    )


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_of_a_projector_trains_by_itself(tiny, duplicate):
    original, clip = projectors.Projector(tiny("whisper"), "audio", HEADS["linear"], device="cpu"), sources("audio")[0]
    before, twin = original(clip).detach(), duplicate(original)
    assert twin(clip).equal(before)
    twin(clip).square().sum().backward()
    torch.optim.SGD(twin.parameters(), 0.1).step()
    assert all(parameter.grad is None for parameter in original.parameters())
    assert original(clip).equal(before) and not twin(clip).equal(before)


def test_a_callers_compiler_sees_only_the_callers_own_ops(tiny, front):
    projector, clip = projectors.Projector(tiny("whisper"), "audio", HEADS["linear"], device="cpu"), sources("audio")[0]
    ours, graphs = front("whisper"), []

    def loss():
        return projector(clip).sum() + ours.encode_audio(clip).tensor.sum()

    torch.compiler.reset()
    (result := torch.compile(loss, backend=lambda graph, _: graphs.append(graph) or graph)()).backward()
    assert result.equal(loss()) and all(parameter.grad is not None for parameter in projector.parameters())
    assert sum(node.op.startswith("call") for graph in graphs for node in graph.graph.nodes) == 3


def test_one_ranks_share_of_a_projector_is_not_saved(tmp_path):
    projector = projectors.Projector(projectors.raw_patches(), "image", projectors.linear(8))
    next(projector.parameters()).data = torch.empty(0)  # as ZeRO-3 leaves it
    with pytest.raises(mmproj.CheckpointError, match="sharded over processes"):
        projector.save(tmp_path / "bundle")
    assert not list(tmp_path.iterdir())


def test_a_projectors_frozen_weights_follow_it(tiny):
    projector, clip = projectors.Projector(tiny("whisper"), "audio", HEADS["linear"], device="cpu"), sources("audio")[0]
    exact, halved = projector(clip).detach(), torch.nn.Sequential(projector).to(torch.bfloat16)(clip)
    assert halved.dtype == torch.bfloat16 and 0 < error(halved.detach(), exact) < 4e-2
    halved.sum().backward()
    assert all(parameter.grad.any() for parameter in projector.parameters())
    with pytest.raises(mmproj.ConfigError, match="float64"):
        projector.double()
    assert projector.to("meta")(clip).is_meta


def test_a_copy_of_a_front_end_still_encodes(front):
    clip = sources("audio")[0]
    assert (
        copy.deepcopy([front("whisper")])[0].encode_audio(clip).tensor.equal(front("whisper").encode_audio(clip).tensor)
    )
