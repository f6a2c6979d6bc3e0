"""The ops that stand for CUDA's kernels, their trials, and the pass that chooses them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mmproj.hir import Module, Node, Op, Rewritten, Stage, ops, rewrite
from mmproj.hir.node import Args, evaluate, kernel_for, op
from mmproj.hir.rewriting import private_operands
from mmproj.runtime.cuda.rows import COMPILER_OPTIONS, dense_rows
from mmproj.runtime.proofs import Noise, Trial, proving


class Tiling(NamedTuple):
    """How attention is shared out. With heads of up to 128 it must fit a consumer card's 99 KB of shared memory."""

    query_rows: int
    key_rows: int
    warps: int
    stages: int

    @staticmethod
    def of(dtype: torch.dtype) -> "Tiling":
        """float32 takes twice the memory, and three products for each one."""
        return Tiling(128, 64, 8, 3) if dtype.itemsize == 2 else Tiling(64, 16, 4, 1)


@op(
    lambda q, k, v, segments, scale, blocks: ops.attention.fact(q, k, v, segments, scale),
    cost=lambda q, k, v, segments, scale, blocks: ops.attention.cost(q, k, v, segments, scale),
    kernel=True,
)
def packed_attention(q: Tensor, k: Tensor, v: Tensor, segments: Tensor, scale: float, blocks: Tensor) -> Tensor:
    """Segments of any lengths in one call, by their `query_blocks`. Rows that those leave out are not set."""
    from mmproj.runtime.cuda import programs

    q, k, v = map(dense_rows, (q, k, v))
    (_, heads, width), out = q.shape, q.new_empty(q.shape)
    main = max(1 << (width.bit_length() - 1), 16)
    rest = max(1 << (width - main - 1).bit_length(), 16) if width > main else 0
    query_rows, key_rows, warps, stages = Tiling.of(q.dtype)
    sizes = q.stride(0), k.stride(0), v.stride(0), scale * math.log2(math.e), heads, width, main, rest
    programs.attention[len(blocks), heads](
        q, k, v, out, blocks, *sizes, query_rows, key_rows, num_warps=warps, num_stages=stages, **COMPILER_OPTIONS
    )
    return out


def query_blocks(segments: Node, dtype: torch.dtype) -> Node:
    """For each block of queries: its first row, and where its segment starts and stops. Zeros are an empty block."""
    rows = Tiling.of(dtype).query_rows
    counts = (segments + (rows - 1)) // rows
    start, length = ops.spread(ops.starts(segments), counts), ops.spread(segments, counts)
    columns = start + ops.positions(counts) * rows, start, start + length
    return ops.concat(1, *(column.reshape(-1, 1) for column in columns))


def _packed_attention_trial(node: Node, noise: Noise) -> tuple[Tensor, Tensor]:
    lengths = torch.tensor([7, 2 * Tiling.of(node.dtype).query_rows + 3], device="cpu")
    (blocks,) = evaluate([query_blocks(ops.sizes(1).reshape(-1), node.dtype)], lambda sizes: lengths[:, None])
    q, k, v = noise(3, int(lengths.sum()), node.extent(1), node.width)
    result = packed_attention.run(q, k, v, lengths, node.width**-0.5, blocks.to(q.device))
    # On the CPU, since cuDNN would first spend a while planning for each shape.
    return result, ops.attention.run(*(x.cpu().float() for x in (q, k, v)), lengths, node.width**-0.5)


@kernel_for(ops.local_attention)
def fused_local_attention(q: Tensor, k: Tensor, v: Tensor, relative: Tensor, positions: Tensor, cap: float) -> Tensor:
    from mmproj.runtime.cuda import programs

    (rows, heads, width), out, step = q.shape, q.new_empty(q.shape), 16
    inputs = (x.contiguous() for x in (q, k, v, relative, positions))
    sizes = len(relative), heads, width, 1 << (width - 1).bit_length(), step
    programs.local_attention[-(-rows // step), heads](*inputs, out, rows, float(cap), *sizes, **COMPILER_OPTIONS)
    return out


def _fused_local_attention_trial(node: Node, noise: Noise) -> tuple[Tensor, Tensor]:
    q, k, v = noise(3, 21, node.extent(1), node.width) / node.width**0.25
    args = (
        q,
        k,
        v,
        noise(*map(node.operand("relative").extent, range(3))) / 9,
        torch.arange(21, device=q.device) % 18,
        5.0,
    )
    return fused_local_attention.run(*args), ops.local_attention.run(*args)


@op(ops.linear.fact, cost=ops.linear.cost, reach=ops.linear.reach, kernel=True)
def gelu_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """cuBLASLt applies gelu_tanh to the sums as it writes them."""
    return torch._addmm_activation(bias, x, weight.T, use_gelu=True)


def _gelu_linear_trial(node: Node, noise: Noise) -> tuple[Tensor, Tensor]:
    args = noise(16, 48), noise(32, 48) / 7, noise(32)
    return gelu_linear.run(*args), ops.gelu_tanh.run(ops.linear.run(*args))


TRIALS: dict[Op, Trial] = {
    fused_local_attention: _fused_local_attention_trial,
    gelu_linear: _gelu_linear_trial,
    packed_attention: _packed_attention_trial,
}


def choose_kernels(module: Module, device: torch.device, packs_attention: bool) -> Rewritten:
    def rule(node: Node, args: Args) -> Node | None:
        if node.stage is not Stage.RUN:
            return None
        match node.op, args:
            case ops.attention, (q, k, v, segments, scale) if packs_attention and scale > 0:
                return packed_attention(q, k, v, segments, scale, query_blocks(segments, q.dtype))
            case ops.local_attention, _:
                return fused_local_attention(*args)
            case ops.gelu_tanh, (Node(ops.linear, (x, weight, Node() as bias)) as sums,):
                if sums in private_operands(module, node, args) and len(x.shape) == 2 and x.dtype.itemsize == 2:
                    return gelu_linear(x, weight, bias)
        return None

    return rewrite(module, proving(rule, TRIALS, device))
