"""ONNX files, run in ONNX Runtime beside our own plans."""

import json
import os
import sys
from functools import cache
from itertools import count

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import mmproj
from mmproj import builders, cli, projectors, runtime
from mmproj.export import export_onnx, saving
from mmproj.hir import Module, ProjectionGraph, ops, rewrite
from mmproj.hir.node import OPS, Op, evaluate
from mmproj.hir.passes.inputs import pin_sizes
from tests.inputs import graph_inputs, sources
from tests.manual import ROOT
from tests.samples import error, photo, voice
from tests.test_ops import EXAMPLES, LENGTHS, SIZES, framed_mirror, rows
from tests.tiny import CASES

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")


def opened(path):
    """From the file's inputs, in order, to its outputs by name."""
    onnx.checker.check_model(path, full_check=True)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(path, settings)

    def run(*inputs):
        feed = {each.name: np.asarray(given) for each, given in zip(session.get_inputs(), inputs, strict=True)}
        results = session.run(None, feed)
        return {each.name: torch.from_numpy(x) for each, x in zip(session.get_outputs(), results, strict=True)}

    return run


def assert_every_shape_is_a_number(path):
    saved = onnx.load(path).graph
    shapes = {each.name: each.type.tensor_type.shape for each in (*saved.input, *saved.value_info, *saved.output)}
    made = [name for node in saved.node for name in node.output]
    assert all(axis.HasField("dim_value") for name in (saved.input[0].name, *made) for axis in shapes[name].dim)
    assert "Loop" not in {node.op_type for node in saved.node}


@pytest.fixture
def exported(tmp_path):
    def export(graph, weights, *args, **how):
        export_onnx(graph, weights, tmp_path / "graph.onnx", *args, **how)
        return opened(tmp_path / "graph.onnx")

    return export


@pytest.fixture(scope="module")
def extracted(tiny, tmp_path_factory):
    """From a name in TINY, its folder of ONNX files, and what that says of each modality."""

    @cache
    def extract(name):
        folder = tmp_path_factory.mktemp("onnx")
        assert cli.main(["extract", str(tiny(name)), "--out", str(folder), "--format", "onnx"]) == 0
        return folder, json.loads((folder / "front_end.json").read_text())["modalities"]

    return extract


@pytest.mark.parametrize(("name", "modality"), CASES)
def test_one_file_gives_the_embeddings_of_items_of_any_size(front, extracted, name, modality):
    (folder, described), ours = extracted(name), front(name)
    own, items = described[modality], sources(modality)
    run, join = opened(folder / own["file"]), "join" in own and opened(folder / own["join"])
    together = run(*graph_inputs(ours, modality))
    apart = [run(*mmproj.graph_inputs(ours.config, modality, item)) for item in items]
    assert all(error(level, torch.cat([each[key] for each in apart])) < 1e-4 for key, level in together.items())
    for item, outputs, wanted in zip(items, apart, ours.encode(modality, items), strict=True):
        if join:
            sizes = mmproj.join_sizes(ours.config, modality, item)
            outputs = {key: join(level, sizes)["embeddings"] for key, level in outputs.items()}
        assert all(error(*pair) < 1e-4 for pair in zip(outputs.values(), wanted.levels, strict=True))
    assert own["examples"] and [each.domain for each in onnx.load(folder / own["file"]).opset_import] == [""]


OP_EXAMPLES = {
    name: example
    for name, example in EXAMPLES.items()
    if OPS[name].run.__module__.startswith("mmproj.hir") and not OPS[name].source and name != "guard"
} | {"cast": lambda a, b: rows(a).to(torch.float16), "framed mirror": framed_mirror}


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("name", OP_EXAMPLES)
def test_each_op_means_the_same(exported, name, pinned):
    hir, sizes = Module({"result": OP_EXAMPLES[name](3, 2), "copy": rows()}), [(7,), (2,), (7,), (600,)]
    hir, numbers = pin_sizes(hir, sizes).hir if pinned else hir, count()

    def renamed(node, args):
        """The examples give several inputs one name."""
        return node.op(f"x{next(numbers)}", *args[1:]) if node.op in (ops.media, ops.weight) else None

    hir, random = rewrite(hir, renamed).hir, torch.Generator().manual_seed(0)
    leaves = {
        x: torch.randn(hir.extents(x.shape, sizes), generator=random)
        for x in hir.find(ops.media) + hir.find(ops.weight)
    }
    run = exported(ProjectionGraph.of(hir), {x.key: leaves[x] for x in hir.find(ops.weight)}, outputs=hir.outputs)
    first, *others = map(leaves.get, hir.find(ops.media))
    (wanted,) = evaluate([hir.output], (leaves | {SIZES: torch.tensor(sizes)}).get)
    result = run(first, *([] if pinned else [sizes]), *others)["result"]
    torch.testing.assert_close(result.to(wanted.dtype), wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("name", "modality"), [("qwen2_5_vl", "image"), ("gemma4", "audio"), ("qwen3_asr", "audio")])
def test_with_pinned_sizes_every_shape_is_a_number(front, exported, tmp_path, name, modality):
    ours, (media, sizes) = front(name), graph_inputs(front(name), modality)
    graph = builders.build_graph(ours.config, modality, sizes)
    result = exported(graph, ours.checkpoint)(media)["embeddings"]
    assert error(result, mmproj.bind(graph, ours.checkpoint, "cpu", "float32")(media)) < 1e-4
    assert_every_shape_is_a_number(tmp_path / "graph.onnx")


def test_a_joins_sizes_can_be_pinned(front, exported, tmp_path):
    ours, picture = front("llava_next"), photo(90, 200)
    tower = mmproj.bind(builders.build_graph(ours.config, "image"), ours.checkpoint, "cpu")
    join = mmproj.build_join_graph(ours.config, "image", mmproj.join_sizes(ours.config, "image", picture))
    result = exported(join, ours.checkpoint)(tower(*mmproj.graph_inputs(ours.config, "image", picture)))
    assert error(result["embeddings"], ours.encode_image(picture).tensor) < 1e-4
    assert_every_shape_is_a_number(tmp_path / "graph.onnx")


@pytest.mark.parametrize(("name", "modality"), [("qwen3_vl", "video"), ("gemma4", "audio"), ("whisper", "audio")])
def test_float16_is_as_close_as_our_own(front, exported, name, modality):
    ours, inputs = front(name), graph_inputs(front(name), modality)
    graph = builders.build_graph(ours.config, modality)
    result = exported(graph, ours.checkpoint, torch.float16)(*inputs)["embeddings"]
    exact, halved = (mmproj.bind(graph, ours.checkpoint, "cpu", dtype)(*inputs) for dtype in ("float32", "float16"))
    assert result.dtype == torch.float16 and error(result, exact) < 1.25 * error(halved, exact)


@pytest.mark.parametrize(
    ("name", "media", "sizes", "complaint"),
    [
        ("qwen2_vl", np.zeros((57 * 56, 3), np.uint8), [(57, 56)], "each side must be a multiple of"),
        ("qwen2_vl", np.zeros((56 * 56, 3), np.uint8), [(56, 56), (0, 56)], "each side must be at least"),
        ("qwen2_vl", np.zeros((56 * 56, 3), np.uint8), [(-56, -56)], "must not be negative"),
        ("qwen2_vl", np.zeros((56 * 112, 3), np.uint8), [(56, 56)], "must add up to the pixels"),
        ("whisper", np.zeros(480_001, np.float32), [(480_001,)], "a window holds 480000 samples"),
    ],
)
def test_a_refused_size_fails_the_run_and_says_why(extracted, name, media, sizes, complaint):
    run = opened(extracted(name)[0] / ("audio.onnx" if media.ndim == 1 else "image.onnx"))
    with pytest.raises(onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument, match=complaint):
        run(media, sizes)


def test_memory_does_not_grow_with_the_square_of_a_batch(exported):
    """A mask over these rows, or the short segments padded to the long one, would take more than 100 GB."""
    x, lengths = rows(1, 2), [4000, *[20] * 10_000]
    graph = ProjectionGraph.of(Module({"y": ops.attention(x, x, x, LENGTHS, 1.0)}))
    media, sizes = torch.randn(sum(lengths), 1, 2), torch.tensor(lengths)
    result = exported(graph, {})(media, sizes[:, None])["y"]
    assert error(result, ops.attention.run(media, media, media, sizes, 1.0)) < 1e-4


@pytest.mark.parametrize("name", [name for name, modality in CASES if modality == "audio"])
def test_long_clips_in_one_call_each_have_their_own_peak(front, extracted, monkeypatch, name):
    """The first one's last piece is quiet, and the second one's may be too short for a token."""
    ours, length = front(name), front(name).pipeline("audio").geometry.length
    fading = np.concatenate([voice(length - 500), voice(9500) / 1000])
    clips = [(fading, 16_000), (voice(length + 50) / 50, 16_000)]
    media, sizes = zip(*(mmproj.graph_inputs(ours.config, "audio", clip) for clip in clips), strict=True)
    media, all_sizes = torch.cat(media), np.concatenate(sizes)
    wanted = torch.cat([each.tensor for each in ours.encode_audio(clips)])
    exported = opened(extracted(name)[0] / "audio.onnx")(media, all_sizes)["embeddings"]
    assert len(sizes[0]) > 1 and error(exported, wanted) < 1e-4

    monkeypatch.setattr(runtime.cpu.Cpu, "capacity", 1)  # a plan would now like to run each piece alone
    free, pinned = (builders.build_graph(ours.config, "audio", given) for given in (None, all_sizes))
    assert error(mmproj.bind(free, ours.checkpoint, "cpu", "float32")(media, all_sizes), wanted) < 1e-4
    assert error(mmproj.bind(pinned, ours.checkpoint, "cpu", "float32")(media), wanted) < 1e-4


def followed(example, picture):
    """An example's pieces, made as a program would that has only the JSON."""
    made = [picture]
    for step in example["steps"]:
        source, (top, left) = made[step["from"]], step.get("corner", (0, 0))
        if "resize" in step:
            batch = source[None].permute(0, 3, 1, 2)
            made.append(F.interpolate(batch, step["resize"], mode=step["filter"], antialias=True)[0].permute(1, 2, 0))
        elif "crop" in step:
            made.append(source[top : top + step["crop"][0], left : left + step["crop"][1]])
        else:
            made.append(source.new_tensor(step["fill"]).repeat(*step["pad"], 1))
            made[-1][top : top + source.shape[0], left : left + source.shape[1]] = source
    return [made[number].reshape(-1, 3) for number in example["pieces"]]


def followed_through(own, example, frames):
    """The same for a video."""
    views, group = [followed(example, frames[number]) for number in example["frames"]], own["frames_per_piece"]
    views += [] if own["stacked"] else views[-1:] * (-len(views) % group)
    groups = (zip(*views[first : first + group], strict=True) for first in range(0, len(views), group))
    return [torch.cat(piece) for pieces in groups for piece in pieces]


@pytest.mark.parametrize(
    ("name", "modality"),
    [(name, "image") for name in ["llava_next", "qwen2_vl", "lfm2_vl", "llama4", "minicpmv4_6", "kimi_k25"]]
    + [(name, "video") for name in ["qwen3_vl", "minicpmv4_6", "kimi_k25"]],
)
def test_the_json_is_enough_to_go_from_an_item_to_its_prompt(front, extracted, name, modality):
    from tokenizers import Tokenizer

    (folder, described), picture = extracted(name), photo(480, 640)
    own = described[modality]
    (example,) = (each for each in own["examples"] if each["size"] == [480, 640])
    if modality == "image":
        embedding, pieces = front(name).encode_image(picture), followed(example, torch.from_numpy(picture))
    else:
        frames = np.stack([np.roll(picture, 9 * number, 1) for number in range(example["seconds"] * example["fps"])])
        embedding = front(name).encode_video((frames, example["fps"]))
        pieces = followed_through(own, example, torch.from_numpy(frames))
    tokens = opened(folder / own["file"])(torch.cat(pieces), example["sizes"])["embeddings"]
    if "join" in own:
        tokens = opened(folder / own["join"])(tokens, example["join_sizes"])["embeddings"]
    assert len(tokens) == example["tokens"] and error(tokens, embedding.tensor) < 1e-4

    tokenizer, ids = Tokenizer.from_file(str(folder / "tokenizer.json")), []
    for part in example["prompt"]:
        ids += [own["token"]] * part if isinstance(part, int) else tokenizer.encode(part, add_special_tokens=False).ids
    prompt = front(name).prepare([{"role": "user", "content": [embedding]}]).input_ids.tolist()
    assert any(prompt[start : start + len(ids)] == ids for start in range(len(prompt)))


@pytest.mark.parametrize(("name", "modality"), CASES)
def test_the_json_names_rules_that_the_manual_states(extracted, name, modality):
    (folder, described), manual = extracted(name), (ROOT / "docs/rules.md").read_text()
    stated = json.loads((folder / "front_end.json").read_text()) | (own := described[modality])
    for kind in {"cut", "frames", "prompt", "positions"} & {*stated}:
        assert f"| `{stated[kind]['rule']}` |" in manual.split(f"## `{kind}`")[1].split("\n## ")[0]
    if own.get("prompt") == {"rule": "rows"}:
        shapes = {
            tuple(None if part == each["tokens"] else part for part in each["prompt"]) for each in own["examples"]
        }
        assert [shape.count(None) for shape in shapes] == [1]


def test_the_json_follows_an_option_that_changes_prompts(tiny, tmp_path):
    mmproj.extract(tiny("qwen2_5_omni"), tmp_path, format="onnx", use_audio_in_video=True)
    own = json.loads((tmp_path / "front_end.json").read_text())["modalities"]["video"]
    start, *runs, end = (example := own["examples"][-1])["prompt"]
    assert (own["prompt"]["rule"], own["prompt"]["start"], own["prompt"]["end"]) == ("woven", start, end)
    assert [modality for modality, _ in runs[:4]] == ["video", "audio"] * 2
    assert sum(count for modality, count in runs if modality == "video") == example["tokens"]


@pytest.mark.parametrize(
    "head", [projectors.mlp(24, stack=3), projectors.soft_pool(24, 3), projectors.cross_attention(24, 4, heads=2)]
)
def test_a_projector_of_ones_own_exports(tmp_path, head):
    projector, clips = projectors.Projector(projectors.raw_frames(64), "audio", head, device="cpu"), sources("audio")
    projector.save(tmp_path / "bundle")
    mmproj.extract(tmp_path / "bundle", tmp_path / "onnx", format="onnx")
    result = opened(tmp_path / "onnx/audio.onnx")(*graph_inputs(mmproj.load(tmp_path / "bundle"), "audio"))
    assert error(result["embeddings"], torch.cat(projector(clips)).detach()) < 1e-4


def test_an_op_of_ones_own_needs_only_its_torch_function(exported, request):
    def graph_of(name, function):
        request.addfinalizer(lambda: OPS.pop(name))
        return ProjectionGraph.of(Module({"y": Op(name, function, lambda x: x.fact)(rows(4))}))

    def mish(x):
        return x * torch.tanh(F.softplus(x))

    x = torch.randn(5, 4)
    assert error(exported(graph_of("mish", mish), {})(x, [(5,)])["y"], F.mish(x)) < 1e-5
    with pytest.raises(mmproj.GraphError, match=r"the op strange cannot be written in ONNX.*lgamma"):
        exported(graph_of("strange", lambda x: torch.lgamma(x)), {})


def test_large_weights_go_beside_the_file(front, exported, tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "MOST_INLINE_BYTES", 10_000)
    ours, inputs = front("qwen2_vl"), graph_inputs(front("qwen2_vl"), "image")
    graph = builders.build_graph(ours.config, "image")
    results = exported(graph, ours.checkpoint, outputs=["features", "grid"])(*inputs)
    wanted = mmproj.bind(graph, ours.checkpoint, "cpu", "float32", outputs=["features", "grid"]).outputs(*inputs)
    assert list(results) == list(wanted) and all(error(results[key], wanted[key]) < 1e-4 for key in wanted)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["graph.onnx", "graph.onnx.data"]


def test_what_cannot_be_exported_is_refused(tiny, front, tmp_path, monkeypatch):
    graph, weights = builders.build_graph(front("whisper").config, "audio"), front("whisper").checkpoint
    (tmp_path / "file").touch()
    with pytest.raises(mmproj.CheckpointError, match="cannot write to"):
        export_onnx(graph, weights, tmp_path / "file/audio.onnx")
    with pytest.raises(mmproj.CheckpointError, match="missing"):
        export_onnx(graph, {}, tmp_path / "audio.onnx")
    for how, complaint in [
        ({"format": "onnx", "dtype": "bfloat16"}, "choose from float32, float16"),
        ({"format": "gguf"}, "choose from safetensors, onnx"),
        ({"dtype": "float16"}, "are for the format onnx"),
        ({"format": "onnx", "max_pixels": 9}, "has no option"),
    ]:
        with pytest.raises(mmproj.ConfigError, match=complaint):
            mmproj.extract(tiny("whisper"), tmp_path / "out", **how)
    monkeypatch.setitem(sys.modules, "onnx_ir", None)
    with pytest.raises(mmproj.ConfigError, match=r"its extra, \[onnx\]"):
        export_onnx(graph, weights, tmp_path / "audio.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@pytest.mark.hub
def test_smolvlm_gives_the_stock_answer_from_onnx_runtimes_embedding(tmp_path):
    import transformers as tf

    name, picture = "HuggingFaceTB/SmolVLM-256M-Instruct", photo(400, 600, "coffee")
    mmproj.extract(name, tmp_path, format="onnx", do_image_splitting=False)
    inputs = mmproj.graph_inputs(mmproj.load_config(name, do_image_splitting=False), "image", picture)
    embedding = opened(tmp_path / "image.onnx")(*inputs)["embeddings"]

    processor = tf.AutoProcessor.from_pretrained(name, do_image_splitting=False)
    model = tf.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is this?"}]}]
    stock = processor(
        [picture], processor.apply_chat_template(messages, add_generation_prompt=True), return_tensors="pt"
    )
    with torch.no_grad():
        rows = model.get_input_embeddings()(stock.input_ids)
        rows[stock.input_ids == model.config.image_token_id] = embedding
    answer = model.generate(inputs_embeds=rows, attention_mask=stock.attention_mask, max_new_tokens=8)[0]
    assert answer.tolist() == model.generate(**stock, max_new_tokens=8)[0, stock.input_ids.shape[1] :].tolist()
