"""Interning, staging, guards and rewrites."""

import gc
import weakref

import pytest
import torch

import mmproj
from mmproj.hir import Module, Stage, ops, replay
from mmproj.hir.passes import merge_projections, pin_sizes

SIZES = ops.sizes(1)
LENGTHS = SIZES.reshape(-1)
X = ops.media("x", LENGTHS, torch.float32, (4,))
TABLE = ops.weight("table", (8, 4))
FITS = ops.guard(LENGTHS <= 8, SIZES, "the table has 8 rows")


def test_equal_computations_are_one_node():
    assert (X * 2 + 1) is (X * 2 + 1)
    assert (X * 2) is not (X * 2.0)
    assert X.after(FITS) is X.after(FITS).after(FITS) is not X


def test_unused_nodes_are_freed():
    inner = weakref.ref(((X * 123) + 1).args[0])
    gc.collect()
    assert inner() is None


def test_the_stage_follows_from_what_a_node_reads():
    assert (TABLE * 2).stage is ops.arange(3).stage is Stage.INITIALIZING
    assert ops.positions(LENGTHS).stage is FITS.stage is Stage.LAYOUT
    assert (X * 2).stage is ops.take(TABLE, ops.positions(LENGTHS)).stage is Stage.RUN


def test_constants_are_known_values():
    assert (ops.arange(3) * 2 + 1).fact.value.tolist() == [1, 3, 5]
    assert (TABLE * 2).fact.value is None


def looked_up():
    return Module({"y": X + ops.take(TABLE, ops.positions(LENGTHS)).after(FITS)})


def test_a_guard_runs_before_its_lookup():
    run = mmproj.bind(mmproj.ProjectionGraph.of(looked_up()), {"table": torch.ones(8, 4)}, "cpu")
    assert run(torch.ones(11, 4), [[8], [3]]).eq(2).all()
    with pytest.raises(mmproj.MediaError, match=r"size \[9\] does not fit this model: the table has 8 rows"):
        run(torch.ones(12, 4), [[3], [9]])
    with pytest.raises(mmproj.MediaError, match="the table has 8 rows"):
        pin_sizes(looked_up(), [[9]])


def test_a_guard_survives_a_rule_that_forgets_it():
    rewritten = replay(looked_up(), lambda node, args: args[0] * 2 if node.op is ops.add else None).hir
    assert rewritten.find(ops.take) == []
    assert rewritten.output.controls == (FITS,)


def test_merging_projections_touches_no_weight(tiny):
    hir = mmproj.build_audio_projection_graph(mmproj.load_config(tiny("whisper"))).hir
    merged = merge_projections(hir).hir
    assert len(hir.find(ops.linear)) - len(merged.find(ops.linear)) == 2 * 2
    assert merged.weights == hir.weights
    assert {node.stage for node in merged.find(ops.concat)} == {Stage.INITIALIZING}


def test_a_module_prints_a_line_a_node():
    lines = str(looked_up()).splitlines()
    assert len(lines) == len(looked_up().nodes) + 1
    assert lines[-3].split(None, 1) == ["run", "%7: float32[sum(%1), 4] = take(%5, %6) after %4"]
