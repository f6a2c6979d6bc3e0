"""Each op's fact against its real result, on drawn shapes."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mmproj import GraphError
from mmproj.hir import Module, ops
from mmproj.hir.node import OPS, evaluate
from mmproj.hir.ops.gathers import shared_max
from mmproj.hir.passes.loops import gather_loops
from mmproj.runtime import cpu
from mmproj.runtime.cpu import attention, int8, kernels, onednn
from mmproj.runtime.cpu.convolutions import conv_fields
from mmproj.runtime.cpu.fused.products import panels
from mmproj.runtime.cpu.fused.trials import TRIALS as FUSED_KERNELS
from mmproj.runtime.cuda.kernels import TRIALS as CUDA_KERNELS
from tests.samples import error

SIZES = ops.sizes(1)
LENGTHS = SIZES.reshape(-1)


def rows(*row, times=1, name="x"):
    return ops.media(name, LENGTHS * times, torch.float32, row)


def weight(*shape):
    return ops.weight("w", shape)


def heads(a, b):
    return [rows(a, 2 * b, name=name) for name in "qkv"]


def elementwise(name):
    return lambda a, b: OPS[name](rows(a, b) * rows(a, b) + 1)


def binary(name):
    return lambda a, b: OPS[name](rows(a, 1), weight(b))


# From two small numbers, a node of each op.
EXAMPLES = {name: elementwise(name) for name in [*ops.ACTIVATIONS, "sin", "cos", "log", "log10", "sqrt", "softplus"]}
EXAMPLES["delicate"] = lambda a, b: ops.delicate(rows(a, b))
EXAMPLES |= {name: binary(name) for name in ["add", "sub", "mul", "truediv", "le", "eq"]}
EXAMPLES |= {
    "floordiv": lambda a, b: ops.positions(LENGTHS).reshape(-1, 1) // (ops.arange(b) + a),
    "mod": lambda a, b: LENGTHS % a,
    "clamp": lambda a, b: ops.clamp(rows(a, 1), low=weight(b)),
    "cast": lambda a, b: rows(a).to(torch.bfloat16),
    "sizes": lambda a, b: SIZES,
    "media": lambda a, b: rows(a, times=b),
    "per_item": lambda a, b: ops.per_item("peak", SIZES),
    "weight": weight,
    "constant": lambda a, b: ops.constant(ops.Constant.of("c", torch.ones(a, b))),
    "zeros": lambda a, b: ops.zeros((a, b), torch.float32),
    "ones": lambda a, b: ops.ones(LENGTHS),
    "arange": lambda a, b: ops.arange(a),
    "guard": lambda a, b: ops.guard(SIZES >= 1, SIZES, "never"),
    "reshape": lambda a, b: rows(a, times=2 * b).reshape(-1, b, a),
    "permute": lambda a, b: rows(a, b, 2).permute(0, 3, 1, 2),
    "narrow": lambda a, b: ops.narrow(rows(a + b), 1, a, b),
    "concat": lambda a, b: ops.concat(1, rows(a, 2), rows(b, 2)),
    "reduce": lambda a, b: ops.reduce(rows(a, b), 1, "mean"),
    "strided_conv": lambda a, b: ops.strided_conv(rows(a + 2, b, 2), weight(4, 3, 3, 2), weight(4), b % 2),
    "take": lambda a, b: ops.take(weight(a, b), ops.positions(LENGTHS * 2).reshape(-1, 2) % a),
    "argsort": lambda a, b: ops.argsort(ops.positions(LENGTHS)),
    "starts": lambda a, b: ops.starts(LENGTHS),
    "spread": lambda a, b: ops.spread(SIZES, LENGTHS // a),
    "positions": lambda a, b: ops.positions(LENGTHS * a),
    "frames": lambda a, b: ops.frames(rows(2), LENGTHS, LENGTHS // b + a - 1, size=a, hop=b, pad=a // 2),
    "mirror": lambda a, b: ops.mirror(rows(), LENGTHS, LENGTHS + 3 * a + b, margin=a),
    "item_max": lambda a, b: ops.item_max(rows(a), LENGTHS),
    "linear": lambda a, b: ops.linear(rows(2, a), weight(b, a), weight(b)),
    "matmul": lambda a, b: ops.matmul(rows(a), weight(a, b)),
    "batched_matmul": lambda a, b: ops.batched_matmul(rows(2, a), rows(a, b, name="y")),
    "softmax": lambda a, b: ops.softmax(rows(a, b)),
    "layer_norm": lambda a, b: ops.layer_norm(rows(a, b), 1e-5, weight(b)),
    "rms_norm": lambda a, b: ops.rms_norm(rows(a), 1e-5),
    "rotate": lambda a, b: ops.rotate(rows(3, 2 * a * b), rows(a, b), rows(a, b)),
    "attention": lambda a, b: ops.attention(*heads(a, b), LENGTHS, 0.5),
    "local_attention": lambda a, b: ops.local_attention(*heads(a, b), weight(b, a, 2 * b), ops.positions(LENGTHS), 5.0),
    "query_attention": lambda a, b: ops.query_attention(
        *heads(a, b)[:2], weight(3, a, 2 * b), LENGTHS, ops.ones(LENGTHS) * 3, 0.5
    ),
    "given": lambda a, b: ops.given("state", (a, b), torch.float32),
    "trim": lambda a, b: ops.trim(rows(a), ops.starts(LENGTHS)),
    "prepend": lambda a, b: ops.prepend(weight(a, b), ops.take(weight(1, b), ops.arange(2) * 0), ops.arange(1) + a + 2),
    "last_rows": lambda a, b: ops.last_rows(LENGTHS, a),
    "power": lambda a, b: ops.power(rows(a), a + b),
    "rounded": lambda a, b: int8.rounded(rows(a, 40 * b)),
    "conv_fields": lambda a, b: conv_fields(rows(a + 2, b, 2), b % 2),
}


def framed_mirror(a, b):
    return ops.frames(x := EXAMPLES["mirror"](a, b), x.lengths, x.lengths // b + 1, size=a, hop=b, pad=b)


def gathered(node):
    return gather_loops(Module({"x": node})).hir.output


EXAMPLES |= {
    "gathered_frames": lambda a, b: gathered(EXAMPLES["frames"](a, b)),
    "mirrored_frames": lambda a, b: gathered(framed_mirror(a, b)),
    "max_by_owner": lambda a, b: gathered(EXAMPLES["item_max"](a, b)),
    "shared_max": lambda a, b: shared_max(EXAMPLES["item_max"](a, b), ops.starts(ops.ones(LENGTHS)) // b),
}
ONEDNN = {
    "fused_conv": lambda a, b: kernels.fused_conv(rows(a + 2, b, 2), weight(4, 3, 3, 2), None, b % 2, "gelu"),
    "scalar_clamp": lambda a, b: kernels.scalar_clamp(rows(a, b), weight(), weight() + 1),
    "lean_rms_norm": lambda a, b: kernels.lean_rms_norm(rows(a, b), 1e-6, weight(b)),
    "pack": lambda a, b: kernels.pack(weight(a, b)),
    "fused_linear": lambda a, b: kernels.fused_linear(rows(2, a), kernels.pack(weight(b, a)), None, "silu"),
    "linear_with": lambda a, b: kernels.linear_with(rows(a), kernels.pack(weight(b, a)), weight(b), "mul", rows(b)),
    "lone_gelu_tanh": lambda a, b: kernels.lone_gelu_tanh(rows(a, 16 * b)),
    "whole_rotate": lambda a, b: kernels.whole_rotate(*EXAMPLES["rotate"](a, b).args),
    "attention_by_head": lambda a, b: attention.attention_by_head(*(rows(a, b, times=90),) * 3, LENGTHS * 90, 0.5),
}
needs_onednn = pytest.mark.skipif(not onednn.available(), reason="there is no oneDNN")


def run(node, lengths, change=lambda tensor: tensor):
    module, sizes = Module({"x": node}), [(length,) for length in lengths]

    def feed(leaf):
        if leaf is SIZES:
            return torch.tensor(sizes)
        random = torch.Generator().manual_seed(ord(leaf.args[0][0]))
        values = torch.randn(module.extents(leaf.shape, sizes), generator=random)
        return change(values) if leaf.op is ops.media else values

    return evaluate([node], feed)[0], module.extents(node.shape, sizes)


def test_every_op_has_an_example():
    tested_elsewhere = *CUDA_KERNELS, *FUSED_KERNELS, panels
    assert set(OPS) - {kernel.name for kernel in tested_elsewhere} == set(EXAMPLES | ONEDNN)


@pytest.mark.parametrize("name", [*EXAMPLES, *(pytest.param(name, marks=needs_onednn) for name in ONEDNN)])
@given(st.integers(1, 5), st.integers(1, 5), st.lists(st.integers(1, 9), min_size=1, max_size=4))
def test_the_fact_is_the_truth(name, a, b, lengths):
    node = (EXAMPLES | ONEDNN)[name](a, b)
    result, shape = run(node, lengths)
    assert (node.op.name, result.dtype, list(result.shape)) == (name, node.dtype, shape)


@pytest.mark.parametrize("name", ["frames", "mirror", "item_max", "attention", "local_attention"])
@given(st.integers(1, 5), st.integers(1, 5), st.lists(st.integers(1, 9), min_size=2, max_size=4))
def test_no_item_sees_its_neighbours(name, a, b, lengths):
    node = EXAMPLES[name](a, b)
    first = Module({"x": node}).extents(node.shape[:1], [(lengths[0],)])[0]

    def others_changed(media):
        return torch.cat([media[: lengths[0]], media[lengths[0] :] + 1])

    def first_changed(media):
        return torch.cat([media[: lengths[0]] + 1, media[lengths[0] :]])

    plain = run(node, lengths)[0]
    assert torch.equal(run(node, lengths, others_changed)[0][:first], plain[:first])
    assert torch.equal(run(node, lengths, first_changed)[0][first:], plain[first:])


@pytest.mark.parametrize("example", [EXAMPLES["frames"], EXAMPLES["item_max"], EXAMPLES["mirror"], framed_mirror])
@given(st.integers(1, 5), st.integers(1, 5), st.lists(st.integers(1, 9), min_size=1, max_size=4))
def test_a_gather_equals_the_loop(example, a, b, lengths):
    lookup = gathered(node := example(a, b))
    assert not any(each.op.host for each in Module({"x": lookup}).nodes)
    assert torch.equal(run(lookup, lengths)[0], run(node, lengths)[0])


ALONG_ROWS = EXAMPLES | ONEDNN | {name: lambda a, b, name=name: OPS[name](rows(a), 2.0) for name in ["floordiv", "mod"]}
ALONG_ROWS |= {
    "frames": lambda a, b: ops.frames(rows(2), LENGTHS, LENGTHS, size=4, hop=1, pad=1),
    "reshape": lambda a, b: rows(a, b).reshape(-1, b, a),
    "eq": lambda a, b: ops.eq(rows(a), 3.0),
}


def has_reach(name):
    node = ALONG_ROWS[name](2, 3)
    return node.op.reach(*node.args) is not None


@pytest.mark.parametrize("name", list(filter(has_reach, ALONG_ROWS if onednn.available() else EXAMPLES)))
def test_reach_is_how_far_a_change_spreads(name):
    node = ALONG_ROWS[name](2, 3)
    reach = node.op.reach(*node.args)
    changed = torch.zeros(20, dtype=torch.bool)
    for value in (3.0, -3.0):
        after = run(node, [20], lambda media, value=value: media.index_fill(0, torch.tensor(10), value))[0]
        changed |= (after != run(node, [20])[0]).flatten(1).any(1)
    assert changed.nonzero().flatten().tolist() == list(range(10 - reach.ahead, 10 + reach.back + 1))


@needs_onednn
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("spread", [0.01, 1, 8, 300])
def test_the_cpus_attention_is_right_at_any_size_of_scores(dtype, spread):
    """The largest scores overflow a softmax that seeks no maximum, and must take its other path."""
    if not cpu.Cpu.computes(torch.device("cpu"), dtype):
        pytest.skip("this CPU has no bfloat16")
    q, k, v = torch.randn(3, 2200, 2, 24, generator=torch.Generator().manual_seed(0))
    q, k, v, segments = (q * spread).to(dtype), (k + 5).to(dtype), v.to(dtype), torch.tensor([1700, 1, 0, 499])
    exact = ops.attention.run(q.double(), k.double(), v.double(), segments, 0.2)
    assert error(attention.attention_by_head.run(q, k, v, segments, 0.2), exact) < (
        1e-4 if dtype == torch.float32 else 2e-2
    )


@pytest.mark.parametrize(
    ("build", "complaint"),
    [
        (
            lambda: ops.linear(rows(3), weight(4, 5)),
            r"linear\(float32\[total, 3\], float32\[4, 5\], None\): the weight is",
        ),
        (lambda: rows(3) + rows(3, times=2), "do not broadcast"),
        (lambda: rows(3) + rows(3).to(torch.bfloat16), "dtypes differ"),
        (lambda: rows(3).reshape(-1, 6), "whole rows"),
        (lambda: rows(3).permute(1, 0), "only the leading axis"),
        (lambda: LENGTHS * 0.5, "a float needs"),
        (lambda: ops.attention(*heads(1, 1), LENGTHS + 1, 1.0), "do not cover"),
        (lambda: ops.guard(ops.per_item("peak", SIZES) <= 1, SIZES, "never"), "sizes alone"),
    ],
)
def test_a_mistake_shows_as_the_node_is_added(build, complaint):
    with pytest.raises(GraphError, match=complaint):
        build()
