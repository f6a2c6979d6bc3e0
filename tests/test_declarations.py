"""What a family declares and the rest obeys: pieces, padded views, joins, roles and spellings."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

import mmproj
from mmproj import Piece, plots, projectors
from mmproj.builders import table
from mmproj.builders.family import Encoder, Family
from mmproj.builders.layers import linear, resampling, rows_of
from mmproj.builders.layers.patches import Patches
from mmproj.hir import Module, Role, ops, serial
from mmproj.hir.node import evaluate
from mmproj.media.image.resize import render
from mmproj.spec.geometry import Cut, Cutter, View
from tests.inputs import sources
from tests.samples import error, photo
from tests.tiny import CASES


def vision(config, g):
    patches = Patches(g, 16)
    x = g.features(patches.pixels(config.image), patches.grid)
    g.output("for the curious", x * 2)
    return g.tokens(linear(x, g.weights("tower.block.embed"), 8), patches.grid)


def cut(picture):
    """Two 64x64 tiles and a 32x128 thumbnail: each has 16 tokens."""
    views = {"tile": picture.resize(64, 128, "bilinear").tiles(64), "whole": [picture.resize(32, 128, "bilinear")]}
    return Cut(views, (1, 2), arrangement=(5,))


def join(config, g):
    x, (dropped,) = g.rows(8, 1)
    return rows_of(x, x.lengths - dropped, dropped) + g.weights("mark")(8)


@pytest.fixture
def model(tmp_path, monkeypatch):
    """Two families that share a model type, and a checkpoint whose names differ by more than a prefix."""
    encoder = Encoder(vision, lambda config: Cutter(cut, {}), section=None)
    plain = Family(("sample",), encoder, spellings=({"^tower.": "eye.", ".block.": ".layer."},))
    joined = replace(plain, image=replace(encoder, join=join), when=lambda config: "joins" in config.model)
    monkeypatch.setattr(table, "FAMILIES", [plain, joined])

    def write(**config):
        (folder := tmp_path / str(len(config))).mkdir()
        (folder / "config.json").write_text(json.dumps({"model_type": "sample", **config}))
        torch.manual_seed(0)
        tensors = {"eye.layer.embed.weight": torch.randn(8, 768), "eye.layer.embed.bias": torch.randn(8)}
        save_file(tensors | {"mark": torch.randn(8)}, folder / "model.safetensors")
        return folder

    return write


def test_pieces_may_differ_and_a_store_keeps_them(model, out):
    front = mmproj.load(model(), device="cpu")
    mmproj.embed(front, {"a": photo(50, 70)}, out)
    for embedding in (front.encode_image(photo(50, 70)), mmproj.open_store(out)["a"]):
        assert embedding.pieces == (Piece("tile", 4, 4), Piece("tile", 4, 4), Piece("whole", 2, 8))
        assert (embedding.grid, embedding.size, embedding.deepstack) == (None, (50, 70), ())
        assert embedding.settings == front.settings
    assert len(plots.components(front, photo(50, 70)).axes) == 4


def test_a_join_runs_once_over_an_item_and_counts_follow(model, tmp_path):
    folder, picture = model(joins=True), photo(50, 70)
    mmproj.extract(folder, tmp_path / "bundle")
    joined, rows = (
        mmproj.load(tmp_path / "bundle", device="cpu"),
        mmproj.load(model(), device="cpu").encode_image(picture),
    )
    wanted = rows.tensor[5:] + load_file(folder / "model.safetensors")["mark"]
    assert all(error(each.tensor, wanted) < 1e-6 for each in joined.encode_image([picture] * 2))
    assert mmproj.count_tokens(joined.config, size=(9, 9)) == 43 == mmproj.estimate(folder, {"a": picture}).tokens
    assert mmproj.count_tokens(joined.config, size=(9, 9), features=True) == 48
    run = mmproj.bind(mmproj.build_join_graph(joined.config, "image"), joined.checkpoint, "cpu")
    assert error(run(rows.tensor, mmproj.join_sizes(joined.config, "image", picture)), wanted) < 1e-6
    assert "43 tokens" in mmproj.summary(joined.config, "image")


@pytest.mark.parametrize(("name", "modality"), [case for case in CASES if case[1] != "audio"])
def test_every_familys_grids_are_its_tokens(front, name, modality):
    item = front(name).pipeline(modality).decode(sources(modality)[0])
    assert sum(piece.tokens for piece in item.outline.pieces) == item.rows
    assert len(item.outline.pieces) == len(item.cut.sizes)


@pytest.mark.parametrize("channels", [3, 4])
def test_a_view_can_pad(channels):
    pixels, view = np.full((3, 4, channels), 200, np.uint8), View(3, 4).pad(6, 5, (1, 2, 3))
    wanted = np.tile(np.uint8([1, 2, 3]), (6, 5, 1))
    wanted[1:4, :4] = 200
    for on_device in (None, lambda *args: pytest.fail("nothing is resized")):
        assert render(pixels, [view], on_device)()[0].view(6, 5, 3).tolist() == wanted.tolist()


@pytest.mark.parametrize("size", [(3, 4), (7, 7), (5, 19), (1, 2)])
def test_resampling_is_torchs(size):
    table = torch.randn(49, 3, generator=torch.Generator().manual_seed(0))
    x, number = ops.constant(ops.Constant.of("table", table)), ops.arange(size[0] * size[1])
    axes = [
        (place, ops.ones(number) * count)
        for place, count in zip((number // size[1], number % size[1]), size, strict=True)
    ]

    def wanted(**how):
        return F.interpolate(table.T.reshape(1, 3, 7, 7), size, mode="bilinear", **how).flatten(2)[0].T

    for corners in (False, True):
        rows, columns = (resampling.neighbours(*axis, ops.ones(number) * 7, corners) for axis in axes)
        (result,) = evaluate([resampling.blended(x, rows, columns, lambda y, x: y * 7 + x)], None)
        assert error(result, wanted(align_corners=corners)) < 1e-6
    (result,) = evaluate([resampling.weighted(x, *(resampling.tent(*axis, 7) for axis in axes))], None)
    assert error(result, wanted(antialias=True)) < 1e-6


@pytest.mark.parametrize(("stack", "grid"), [(1, (1, 4, 4)), (4, None)])
def test_a_head_keeps_the_grid_only_if_it_keeps_the_rows(tmp_path, stack, grid):
    projectors.Projector(projectors.raw_patches(32, 8), "image", projectors.linear(6, stack)).save(tmp_path / "bundle")
    assert mmproj.load(tmp_path / "bundle").encode_image(photo(40, 40)).grid == grid


def test_a_picture_bundle_of_version_1_has_its_grid_and_resumes_its_store(out):
    """Both were written by release 0.1.0, and must never be written again."""
    folder = Path(__file__).parent / "bundles/version-1-pictures"
    front, old = mmproj.load(folder / "bundle", device="cpu"), mmproj.open_store(folder / "store")["ramp"]
    ramp = np.arange(20 * 30 * 3).reshape(20, 30, 3).astype(np.uint8)
    assert error(front.encode_image(ramp).tensor, old.tensor) < 1e-5 and front.encode_image(ramp).grid == old.grid
    shutil.copytree(folder / "store", out)
    assert mmproj.embed(front, {"ramp": ramp, "other": photo(9, 9)}, out)[:3] == (1, 0, 1)


def test_a_graph_of_version_1_gains_its_roles_and_keeps_its_spellings():
    x = ops.media("x", ops.sizes(1).reshape(-1), torch.float32, (2,))
    saved = serial.to_json(Module(dict.fromkeys(["embeddings", "deepstack.3", "features", "peak", "own"], x)))
    body = {"nodes": saved["nodes"], "outputs": saved["outputs"], "spellings": [["", "model."], ["a.", "b."]]}
    hir = serial.from_json({"format": serial.FORMAT, "version": 1, "sha256": serial._digest(body), **body})
    assert hir.roles == {"deepstack.3": Role.LEVEL, "features": Role.FEATURES, "peak": Role.PEAK}
    assert (hir.names_for("a.a.w"), hir.names_for("c.a.w")) == (
        ["a.a.w", "model.a.a.w", "b.a.w"],
        ["c.a.w", "model.c.a.w"],
    )
