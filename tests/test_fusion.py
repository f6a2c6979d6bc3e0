"""Which ops the CPU's fused kernels take over, and what int8 makes of whole graphs."""

import pytest
import torch

import mmproj
from mmproj import builders
from mmproj.hir import Module, Stage, ops
from mmproj.hir.node import evaluate
from mmproj.runtime.cpu import int8
from mmproj.runtime.cpu.convolutions import as_layer, conv_fields
from mmproj.runtime.cpu.fused.attention import fused_attention
from mmproj.runtime.cpu.fused.fields import field_levels
from mmproj.runtime.cpu.fused.fusion import fuse
from mmproj.runtime.cpu.fused.products import fused_product
from mmproj.runtime.cpu.fused.rows import fused_levels
from mmproj.runtime.cpu.jit import instructions
from tests.inputs import graph_inputs
from tests.samples import error
from tests.tiny import TOWERS

pytestmark = pytest.mark.skipif(not instructions.chosen(), reason="there are no fused kernels here")
X = ops.given("x", (5, 8), torch.float32)
ROW, MATRIX = ops.weight("row", (8,)), ops.weight("matrix", (8, 8))
SUMS = ops.linear(X, MATRIX, ROW)


def steps(module):
    return [node for node in module.nodes if node.stage is Stage.RUN and not node.op.source]


def noise(leaf):
    return torch.randn(leaf.shape, generator=torch.Generator().manual_seed(len(leaf.key)))


@pytest.mark.parametrize(
    ("result", "wanted"),
    [
        (X + ops.gelu(SUMS), ["add(x1, gelu(add(x0, x2)))"]),
        (ops.rms_norm(SUMS * 2, 0.5) + X, ["mul(add(x0, x1), 2)", "add(rms_norm(x0, 0.5, None), x1)"]),
        (ops.silu(SUMS) * ops.linear(X, MATRIX), ["silu(add(x0, x1))", "mul(x1, x0)"]),
        (SUMS * ops.sigmoid(SUMS), ["add(x0, x1)", "mul(x0, sigmoid(x1))"]),
        (ops.clamp(X, high=ops.weight("bound", ())), ["clamp(x0, None, x1)"]),
        (ops.relu(ops.sin(X) * ops.narrow(X, 1, 0, 1)), ["sin", "narrow", "mul", "relu(x0)"]),
        (ops.clamp(X, 0.0, torch.inf), ["clamp"]),
    ],
)
def test_what_is_fused(result, wanted):
    fused = fuse(Module({"result": result})).hir
    assert [node.operand("formula") if node.op.kernel else node.op.name for node in steps(fused)] == wanted
    assert error(*evaluate([fused.output, result], noise)) < 1e-6


def test_a_convolution_is_a_product_of_its_fields():
    args = ops.given("x", (2, 7, 5, 3), torch.float32), ops.weight("kernel", (8, 3, 3, 3)), ROW, 1
    assert error(*evaluate([ops.linear(*as_layer(*args)), ops.strided_conv(*args)], noise)) < 1e-6


@pytest.mark.parametrize(("dtype", "convolved", "rounded"), [("float32", 2, 0), ("int8", 0, 2)])
def test_only_the_spectrograms_fields_are_written_out(tiny, dtype, convolved, rounded):
    graph = builders.build_graph(mmproj.load_config(tiny("qwen3_asr")), "audio")
    hir = mmproj.transform(graph, "cpu", dtype, "fuse").hir
    assert [len(hir.find(op)) for op in (conv_fields, ops.strided_conv, field_levels)] == [1, convolved, rounded]


@pytest.mark.parametrize(("name", "modality"), TOWERS)
def test_int8_runs_in_the_fused_kernels_and_stays_close(tiny, front, name, modality):
    checkpoint, inputs = mmproj.open_checkpoint(tiny(name)), graph_inputs(front(name), modality)
    graph = builders.build_graph(checkpoint.config, modality)
    plan = mmproj.bind(graph, checkpoint, "cpu", "int8")
    assert not {node.op for node in steps(plan.hir)} & {ops.linear, ops.attention, int8.rounded}
    are_rounded = [node.operand("x").op is fused_levels for node in plan.hir.find(fused_product)]
    assert any(are_rounded) or len(are_rounded) <= 1
    assert all(node.operand("products") == "int8" for node in plan.hir.find(fused_attention))
    assert error(plan(*inputs), mmproj.bind(graph, checkpoint, "cpu", "float32")(*inputs)) < 4e-2


def test_int8_leaves_floats_only_at_a_towers_ends(tiny):
    graph = builders.build_graph(mmproj.load_config(tiny("smolvlm")), "image")
    layers = mmproj.transform(graph, "cpu", "int8", "int8").hir.find(ops.linear)
    # The patches; two blocks of qkv, out, up and down; the projector.
    assert [at for at, node in enumerate(layers) if node.operand("x").op is int8.rounded] == [3, 4, 5, 6, 7]


def test_the_facts_of_kernels_are_the_truth(front):
    ours = front("qwen2_5_vl", "int8")
    plan, (media, sizes) = ours.pipeline("image").plan, graph_inputs(ours, "image")

    def check(node, compute):
        result = compute()
        assert (result.dtype, list(result.shape)) == (node.dtype, plan.hir.extents(node.shape, sizes))
        return result

    plan.step_through(check, media, sizes)
