"""The fused kernels against their plain ops, on every instruction set, between guard regions."""

import ctypes
import math
import mmap
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import mmproj
from mmproj import builders
from mmproj.hir import ops
from mmproj.runtime.allocating import REUSED_BYTES
from mmproj.runtime.cpu import int8
from mmproj.runtime.cpu.convolutions import conv_fields
from mmproj.runtime.cpu.fused.attention import fused_attention
from mmproj.runtime.cpu.fused.fields import field_levels
from mmproj.runtime.cpu.fused.formulas import plainly
from mmproj.runtime.cpu.fused.local import windowed_attention
from mmproj.runtime.cpu.fused.products import fused_product, panels
from mmproj.runtime.cpu.fused.rows import fused_levels, fused_rows, values_of, weight_levels
from mmproj.runtime.cpu.jit import instructions, launching
from mmproj.runtime.proofs import dtype_name
from tests.emulation import running
from tests.samples import error, photo

pytestmark = pytest.mark.skipif(not instructions.supported(), reason="there are no fused kernels here")
F32, BF16 = torch.float32, torch.bfloat16
BOUNDS = {F32: 2e-6, BF16: 5e-3}
EXTREMES = [0.0, -0.0, 1e-40, 1e-20, 0.5, 5.0, 20.0, 88.0, 89.0, 200.0, 1e4, 1e12]
few = settings(max_examples=15)
seeds = st.integers(0, 99)


def fenced(shape, dtype, at_end=True):
    """A tensor of poison that touches a page which may not be read or written, so that a stray access is a crash."""
    size, page = math.prod(shape) * dtype.itemsize, mmap.PAGESIZE
    pages = mmap.mmap(-1, -(-size // page) * page + 2 * page)
    whole = torch.frombuffer(pages, dtype=torch.uint8).fill_(0xFF)
    for fence in (whole[:page], whole[-page:]):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence.data_ptr()), ctypes.c_size_t(page), 0) == 0
    start = len(whole) - page - size if at_end else page
    return whole[start : start + size].view(dtype).view(shape)


def run(kernel, *args):
    """The kernel's result, with a fence after each buffer that it reads or writes, and then with one before each."""
    results = []
    for at_end in (True, False):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(launching, "allocate", lambda shape, dtype, at_end=at_end: fenced(shape, dtype, at_end))
            own = (fenced(x.shape, x.dtype, at_end).copy_(x) if torch.is_tensor(x) else x for x in args)
            results.append(kernel.run(*own))
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)
    return results[0]


def noise(seed):
    generator = torch.Generator().manual_seed(seed)
    return lambda *shape: torch.randn(shape, generator=generator)


def on_each_set(*kinds):
    """Runs a test for each instruction set, and each of these kinds of product that it has."""
    cases = [
        pytest.param(known, kind, id=f"{known.name}-{dtype_name(kind)}")
        for known in instructions.INSTRUCTION_SETS
        for kind in kinds
        if kind == torch.int8 or kind in known.floats
    ]
    return pytest.mark.parametrize(("known", "kind"), cases, indirect=["known"])


@pytest.fixture
def known(request):
    with running(request.param) as known:
        yield known


def multiplied(kind, x, weight, formula="x0", *operands):
    """The kernel's result, and the plain ops' on the same rounded inputs."""
    width, inner = weight.shape
    if kind == torch.int8:
        given = [run(fused_levels, "x0", x), run(weight_levels, weight)]
        exact, kind = [values_of(each).double() for each in given], F32
    else:
        given = [each.to(kind) for each in (x, weight)]
        exact = [each.double() for each in given]
    result = run(fused_product, given[0], panels.run(given[1]), inner, width, formula, dtype_name(kind), *operands)
    return result, plainly(formula, ops.linear.run(*exact), *operands)


def attended(kind, qkv, lengths, scale, *tables):
    products, qkv = ("int8", qkv) if kind == torch.int8 else ("float", qkv.to(kind))
    (q, k, v), segments = qkv.double(), torch.tensor(lengths)
    if tables:
        q, k = (ops.rotate.run(x, *tables) for x in (q, k))
    result = run(fused_attention, *qkv, segments, scale, products, *tables)
    return result, ops.attention.run(q, k, v, segments, scale)


@on_each_set(F32, BF16)
@pytest.mark.parametrize(
    "formula", ["layer_norm(add(x0, x1), 1e-05, x2, x2)", "sub(mul(x3, 0.5), silu(rms_norm(x0, 1e-06, None)))"]
)
@few
@given(st.integers(1, 40), st.integers(3, 1100), seeds)
def test_rows_follow_their_formula(known, kind, formula, count, width, seed):
    draw = noise(seed)
    operands = (3 + draw(count, width)).to(kind), draw(count, width), draw(width), (draw(count, width).abs() * 9).byte()
    assert error(run(fused_rows, formula, dtype_name(kind), *operands), plainly(formula, *operands)) < BOUNDS[kind]


@on_each_set(F32)
@pytest.mark.parametrize("width", [768, 6912, 6915])
def test_a_norm_leaves_nothing_of_a_flat_row(known, kind, width):
    greys, scale = torch.arange(256).byte()[:, None].repeat(1, width), torch.full((width,), 1 / 255)
    assert run(fused_rows, "layer_norm(mul(x0, x1), 1e-05, None, None)", "float32", greys, scale).abs().max() < 1e-7


@on_each_set(F32)
@pytest.mark.parametrize("formula", [*(f"{name}(x0)" for name in ops.ACTIVATIONS), "clamp(x0, -1.0, 30)"])
def test_functions_hold_at_the_extremes(known, kind, formula):
    x = torch.cat([torch.tensor([*EXTREMES, math.nan]), torch.linspace(0, 12, 999)])
    x = torch.stack([x, -x])
    wanted = plainly(formula, x)
    torch.testing.assert_close(run(fused_rows, formula, "float32", x), wanted, rtol=2e-6, atol=2e-6, equal_nan=True)


@on_each_set(torch.int8)
@few
@given(st.integers(1, 20), st.integers(1, 700), st.sampled_from([0, 1e-20, 1, 1e20]), seeds)
def test_levels_round_as_the_plain_op_does(known, kind, count, width, size, seed):
    x = noise(seed)(count, width) * size
    x[:, 0] *= 100
    result, wanted = values_of(run(fused_levels, "x0", x))[:, :width].double(), int8.rounded.run(x).double()
    # A value that lies half way between two levels may go to either.
    assert (result - wanted).norm() <= 2e-3 * wanted.norm()
    assert (result - x).norm() <= 1.5e-2 * wanted.norm()


@on_each_set(F32, BF16)
@few
@given(st.integers(0, 3), st.integers(1, 6), st.integers(1, 6), st.integers(1, 70), st.integers(0, 1), seeds)
def test_fields_are_rounded_as_if_written_out(known, kind, count, steps, bands, channels, pad_steps, seed):
    x = noise(seed)(count, steps + 2 - 2 * pad_steps, bands, channels).to(kind)
    assert torch.equal(run(field_levels, x, pad_steps), fused_levels.run("x0", conv_fields.run(x, pad_steps)))


def test_fields_are_read_from_rows_that_overlap():
    x = ops.frames.run(noise(0)(9, 5, 20), torch.tensor([9]), torch.tensor([5]), 3, 2, 1)
    assert not x.is_contiguous() and torch.equal(field_levels.run(x, 0), field_levels.run(x.contiguous(), 0))


def test_a_large_result_is_whole_and_aligned():
    x = noise(0)(REUSED_BYTES // 4000 + 1, 1000)
    result = fused_rows.run("mul(x0, 2)", "float32", x)
    assert torch.equal(result, 2 * x) and result.data_ptr() % 64 == 0


@on_each_set(F32, BF16, torch.int8)
@few
@given(st.integers(1, 30), st.integers(1, 300), st.integers(1, 200), seeds)
@example(401, 70, 129, 0)  # several blocks of rows
@example(7, 4300, 65, 0)  # several stretches of words
def test_a_product_follows_its_formula(known, kind, count, inner, width, seed):
    draw = noise(seed)
    x, weight, operands = draw(count, inner), draw(width, inner) / inner**0.5, (draw(width), 4 + draw(count, width))
    result, wanted = multiplied(kind, x, weight, "add(x2, gelu(add(x0, x1)))", *operands)
    assert error(result, wanted) < BOUNDS[result.dtype]


@on_each_set(torch.int8)
def test_the_largest_levels_do_not_saturate(known, kind):
    pairs = torch.tensor([[1.0, 1], [1, 0], [1, -1], [63.5, 63.5], [0.5, 126.5], [1, 0.3]])
    x = int8.turned_back(torch.cat([pairs, -pairs]).repeat(1, 50 * int8.BLOCK))
    result, wanted = multiplied(kind, x, x)
    assert ((result - wanted).abs() <= 1e-5 * x.norm(dim=1).outer(x.norm(dim=1))).all()


@on_each_set(torch.int8)
@few
@given(st.integers(1, 20), st.integers(64, 700), seeds)
def test_a_weights_levels_are_close_to_it(known, kind, count, width, seed):
    weight = noise(seed)(count, width)
    assert error(values_of(run(weight_levels, weight))[:, :width], weight) < 1.5e-2


@on_each_set(F32, BF16, torch.int8)
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_value_that_is_not_finite_spoils_its_own_row_alone(known, kind, poison):
    x, weight = noise(0)(2, 9, 50)
    x[4, 7] = poison
    assert multiplied(kind, x, weight)[0].isfinite().sum(1).tolist() == [9] * 4 + [0] + [9] * 4


ATTENTION_BOUNDS = {F32: 2e-6, BF16: 8e-3, torch.int8: int8.TOLERANCE}


@on_each_set(F32, BF16, torch.int8)
@few
@given(st.lists(st.integers(0, 150), max_size=4), st.integers(1, 3), st.integers(1, 130), seeds)
@example([700], 2, 72, 0)
@example([4] * 50, 3, 80, 0)
def test_attention_takes_any_lengths_and_widths(known, kind, lengths, heads, width, seed):
    qkv = noise(seed)(3, sum(lengths) + 1, heads, width)
    assert error(*attended(kind, qkv, [*lengths, 1], width**-0.5)) < ATTENTION_BOUNDS[kind]


@on_each_set(F32, BF16, torch.int8)
@few
@given(st.integers(1, 150), st.integers(1, 3), st.integers(1, 40), seeds)
def test_attention_turns_by_rotary_tables(known, kind, length, groups, angles, seed):
    draw, width = noise(seed), 2 * groups * angles
    turns, qkv = 3 * draw(length, groups, angles), draw(3, length, 2, width)
    assert error(*attended(kind, qkv, [length], width**-0.5, turns.cos(), turns.sin())) < ATTENTION_BOUNDS[kind]


@on_each_set(F32, BF16, torch.int8)
@pytest.mark.parametrize("size", [0, 1e-20, 1e3, 1e15])
def test_attention_is_right_at_any_size_of_scores(known, kind, size):
    """Each query is some key, so at a large size it picks that key's value, however the scores are rounded."""
    _, k, v = noise(0)(3, 300, 2, 64)
    assert error(*attended(kind, torch.stack([k.flip(0) * size, k, v]), [300], 0.2)) < ATTENTION_BOUNDS[kind]


@on_each_set(torch.int8)
def test_one_large_channel_leaves_a_query_fine_enough(known, kind):
    q, k, v = noise(0)(3, 300, 2, 64)
    q[..., 5] += 20
    k[..., 5] *= 4
    assert error(*attended(kind, torch.stack([q, k, v]), [300], 0.02)) < 2e-2


@on_each_set(torch.int8)
def test_many_small_weights_are_not_rounded_away(known, kind):
    q, k, v = torch.zeros(3, 120, 1, 16)
    q[:], k[0], v[1:] = 1, 7 / 16, 1  # each of the other keys weighs a quarter of a level
    assert error(*attended(kind, torch.stack([q, k, v]), [120], 1.0)) < 5e-2


@on_each_set(F32, BF16, torch.int8)
@pytest.mark.parametrize("place", range(3))
def test_a_nan_shows_in_its_own_segment_alone(known, kind, place):
    qkv = noise(0)(3, 30, 1, 8)
    qkv[place, 15, 0, 3] = math.nan
    is_spoilt = attended(kind, qkv, [10, 10, 10], 1.0)[0].isnan().flatten(1).any(1)
    assert is_spoilt[15] and not is_spoilt[:10].any() and not is_spoilt[20:].any()


@on_each_set(F32, BF16)
@few
@given(st.integers(1, 50), st.integers(1, 40), st.integers(1, 70), st.sampled_from([0.1, 5.0, 500.0]), seeds)
def test_windowed_attention_takes_any_window(known, kind, count, window, width, cap, seed):
    draw = noise(seed)
    floats = [x.to(kind) / 2 for x in (*draw(3, count, 2, width), draw(window, 2, width))]
    rest = torch.arange(count) % (seed + 1), cap
    wanted = ops.local_attention.run(*(x.double() for x in floats), *rest)
    assert error(run(windowed_attention, *floats, *rest), wanted) < BOUNDS[kind]


def test_no_position_takes_a_window_outside_the_rows():
    x = noise(0)(4, 1, 8)
    wild, tame = (
        run(windowed_attention, x, x, x, x, torch.tensor(each), 5.0) for each in ([9, -9, 9, 0], [0, 0, 2, 0])
    )
    assert torch.equal(wild, tame)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[..., ::2],
        lambda x: x[::2, :, 1:],
        lambda x: x[:, 1:4],
        lambda x: x.permute(1, 0, 2),
        lambda x: x.permute(2, 1, 0),
        lambda x: x[:1].expand(7, -1, -1),
        lambda x: x[:0],
    ],
)
def test_any_strides_give_the_same_result(view):
    def results(x):
        weight, segments = panels.run(noise(1)(9, x.shape[-1])), torch.tensor([len(x)])
        product = fused_product.run(x, weight, x.shape[-1], 9, "x0", "float32")
        return product, fused_rows.run("relu(x0)", "float32", x), fused_attention.run(x, x, x, segments, 0.3)

    x = view(noise(0)(6, 5, 21))
    assert all(map(torch.equal, results(x), results(x.contiguous())))


def _product(x, weight=(8, 16), width=8, *operands):
    return fused_product.run(x, panels.run(torch.ones(weight)), 16, width, "x0", "float32", *operands)


def _attention(lengths=(4,), k=(4, 2, 8), table=None, scale=1.0):
    q, tables = torch.ones(4, 2, 8), () if table is None else (table, table)
    return fused_attention.run(q, torch.ones(k), q, torch.tensor(lengths), scale, "float", *tables)


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda: fused_rows.run("add(x0, x1)", "float32", torch.ones(4, 8), torch.ones(3, 8)), "shape of the result"),
        (lambda: fused_rows.run("add(x0, x1)", "float32", torch.ones(4, 8), torch.ones(7)), "shape of the result"),
        (lambda: fused_rows.run("x0", "float32", torch.ones(4, 8, dtype=torch.int32)), "cannot read this dtype"),
        (lambda: fused_rows.run("x0", "float16", torch.ones(4, 8)), "give no float16"),
        (lambda: fused_levels.run("x0", torch.ones(4, 8, device="meta")), "on the CPU"),
        (lambda: field_levels.run(torch.ones(4, 2, 5, 8), 0), "too little"),
        (lambda: field_levels.run(torch.ones(4, 3, 5, 8, dtype=torch.int16), 0), "cannot read this dtype"),
        (lambda: _product(torch.ones(4, 17)), "do not fit"),
        (lambda: _product(torch.ones(4, 16), width=99), "do not fit"),
        (lambda: _product(torch.ones(4, 16, dtype=torch.uint8)), "cannot multiply"),
        (lambda: _product(torch.ones(4, 16), (8, 16), 8, torch.ones(3, 8)), "shape of the result"),
        (lambda: _attention(lengths=(5,)), "do not cover"),
        (lambda: _attention(lengths=(5, -1)), "do not cover"),
        (lambda: _attention(k=(3, 2, 8)), "are all"),
        (lambda: _attention(table=torch.ones(3, 1, 4)), "one angle per pair"),
        (lambda: _attention(table=torch.ones(4, 1, 4, dtype=BF16)), "tables are float32"),
        (lambda: _attention(scale=-1.0), "scale is positive"),
        (lambda: fused_attention.run(*torch.ones(3, 1, 1, 4097), torch.tensor([1]), 1.0, "int8"), "too wide"),
    ],
)
def test_what_would_leave_the_buffers_is_refused(call, complaint):
    with pytest.raises(mmproj.GraphError, match=complaint):
        call()


def _block(seed):
    """Every kernel, on enough rows for several tasks."""
    draw, rows = noise(seed), 300 + seed
    levels = fused_levels.run("x0", draw(rows, 96)), weight_levels.run(draw(3 * 48, 96))
    qkv = fused_product.run(levels[0], panels.run(levels[1]), 96, 3 * 48, "mul(x0, 0.1)", "float32")
    heads = fused_attention.run(*qkv.view(rows, 3, 3, 16).unbind(1), torch.tensor([rows]), 0.25, "int8")
    return fused_rows.run("rms_norm(x0, 1e-06, None)", "float32", heads)


def test_many_threads_get_what_one_does():
    alone = list(map(_block, range(8)))
    with ThreadPoolExecutor(8) as pool:
        assert all(map(torch.equal, pool.map(_block, [*range(8)] * 3), alone * 3))


@pytest.mark.parametrize("threads", [1, 7])
def test_the_count_of_torchs_threads_changes_nothing(threads):
    wanted, before = _block(0), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert torch.equal(_block(0), wanted)
    finally:
        torch.set_num_threads(before)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_runs_old_kernels_and_compiles_new_ones():
    x = noise(0)(99, 999)
    wanted = fused_rows.run("relu(x0)", "float32", x).numpy()

    def child():
        old, new = (fused_rows.run(formula, "float32", x).numpy() for formula in ("relu(x0)", "mul(relu(x0), 4.0)"))
        sys.exit(0 if (old == wanted).all() and (new == 4 * wanted).all() else 1)

    (process := multiprocessing.get_context("fork").Process(target=child)).start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0


def test_an_unknown_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv("MMPROJ_INSTRUCTIONS", "mmx")
    with pytest.raises(mmproj.ConfigError, match=r"choose from .*avx2, none"):
        instructions.chosen.__wrapped__()


@on_each_set(BF16, torch.int8)
@pytest.mark.parametrize("name", ["qwen2_5_vl", pytest.param("whisper", marks=pytest.mark.slow)])
def test_a_whole_tower_runs_in_kernels(tiny, known, kind, name):
    checkpoint = mmproj.open_checkpoint(tiny(name))
    (modality, *_) = builders.modalities(checkpoint.config)
    graph, inputs = builders.build_graph(checkpoint.config, modality), mmproj.graph_inputs(checkpoint.config, modality)
    wanted = mmproj.bind(graph, checkpoint, "cpu", "float32", stop_after="precision")(*inputs)
    plan = mmproj.bind(graph, checkpoint, "cpu", dtype_name(kind))
    assert plan.hir.find(fused_attention) and mmproj.runtime.flaws(plan.target.device) == {}
    assert error(plan(*inputs), wanted) < 4e-2


def test_a_whole_tower_runs_on_avx2_alone(tiny, front, tmp_path):
    program = f"""
import mmproj, torch
from tests.samples import photo
fronts = [mmproj.load({str(tiny("qwen2_5_vl"))!r}, device="cpu", dtype=dtype) for dtype in ("float32", "int8")]
assert "fuse" in fronts[0].pipeline("image").plan.target.phases() and not mmproj.runtime.flaws(torch.device("cpu"))
torch.save([each.encode_image(photo(90, 200)).tensor for each in fronts], {str(tmp_path / "out")!r})
"""
    limits = {"MMPROJ_INSTRUCTIONS": "avx2", "ATEN_CPU_CAPABILITY": "avx2"}
    subprocess.run([sys.executable, "-c", program], env=os.environ | limits, check=True)
    (exact, rounded), wanted = torch.load(tmp_path / "out"), front("qwen2_5_vl").encode_image(photo(90, 200)).tensor
    assert error(exact, wanted) < 1e-4 < error(rounded, wanted) < 4e-2
