"""Interning, staging, guards and rewrites."""

import copy
import gc
import pickle
import weakref

import pytest
import torch

import mmproj
from mmproj.hir import Module, Op, Stage, node, ops, rewrite
from mmproj.hir.passes.inputs import pin_sizes
from mmproj.hir.passes.products import merge_projections
from mmproj.hir.passes.pulsing import pulse
from mmproj.spec.config import Settings
from tests.manifests import MANIFESTS, write_configs
from tests.samples import error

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
    rewritten = rewrite(looked_up(), lambda node, args: args[0] * 2 if node.op is ops.add else None).hir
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


@pytest.mark.parametrize("tokens", [5, 12])
def test_merging_projections_takes_any_number_of_axes(tokens):
    """With 12 tokens of width 4, cutting the wrong axis would fit every shape."""
    x = ops.media("x", LENGTHS, torch.float32, (tokens, 4))
    q, k, v = (ops.linear(x, ops.weight(name, (4, 4))).reshape(-1, 2, 2) for name in "qkv")
    graph = mmproj.ProjectionGraph.of(Module({"y": ops.attention(q, k, v, LENGTHS * tokens, 1.0)}))
    media, *matrices = torch.randn(3, tokens, 4), *torch.randn(3, 4, 4)
    heads = ((media @ matrix.T).reshape(-1, 2, 2).transpose(0, 1) for matrix in matrices)
    wanted = torch.nn.functional.scaled_dot_product_attention(*heads, scale=1.0).transpose(0, 1)
    assert len(merge_projections(graph.hir).hir.find(ops.linear)) == 1
    assert error(mmproj.bind(graph, dict(zip("qkv", matrices, strict=True)), "cpu")(media, [[3]]), wanted) < 1e-5


@pytest.mark.parametrize("branch", [lambda: LENGTHS <= 0, lambda: LENGTHS == 0, lambda: LENGTHS != 1, lambda: X])
def test_python_cannot_branch_on_a_node(branch):
    with pytest.raises(mmproj.GraphError, match="has no value yet"):
        bool(branch())


def test_an_ops_name_cannot_be_taken_again():
    with pytest.raises(mmproj.GraphError, match="already an op named 'add'"):
        Op("add", lambda a, b: a - b, lambda a, b: a.fact)
    assert (ops.arange(2) + 5).fact.value.tolist() == [5, 6]


def test_an_op_that_states_no_reach_does_not_stream(monkeypatch):
    monkeypatch.setattr(node, "OPS", dict(node.OPS))
    running_sum = Op("running_sum", lambda x: x.cumsum(0), lambda x: x.fact)
    with pytest.raises(mmproj.GraphError, match=r"\(running_sum\) needs its whole clip"):
        pulse(Module({"y": running_sum(ops.media("samples", LENGTHS, torch.float32, ()))}))


def test_query_attention_costs_its_products():
    keys = X.reshape(-1, 2, 2)
    asked = ops.query_attention(keys, keys, ops.weight("q", (3, 2, 2)), LENGTHS, (LENGTHS * 0 + 1) * 3, 1.0)
    assert Module({"y": asked}).flops([[10], [7]]) == 2 * 2 * (3 * 17 * 4)  # two products, of 3 queries by 17 keys


def test_a_deep_graph_pickles_and_copies_to_itself(tmp_path):
    config = mmproj.load_config(write_configs(MANIFESTS["Qwen2.5-VL-3B-Instruct"], tmp_path))
    graph = mmproj.build_vision_projection_graph(config)
    assert len(graph.hir.nodes) > 1000
    assert pickle.loads(pickle.dumps(graph)) == copy.deepcopy(graph) == graph


def test_settings_take_lists_where_they_expect_tuples():
    settings = Settings("config.json", {"sizes": [1, 2], "grid": [[1, 2], [3, 4]]})
    assert (settings.get("sizes", ()), settings.get("grid", ())) == ((1, 2), ((1, 2), (3, 4)))
    settings.require(sizes=(1, 2), grid=((1, 2), (3, 4)))
    with pytest.raises(mmproj.ConfigError, match=r"implements only \(2, 1\)"):
        settings.require(sizes=(2, 1))
