"""The ops that stand for CUDA's kernels, their trials, and the pass that chooses them."""

import math

import torch
from torch import Tensor

from mmproj.hir import Module, Node, Op, Rewritten, Stage, ops, replay
from mmproj.hir.node import Args, evaluate, kernel_for, op
from mmproj.runtime.cuda.rows import dense_rows
from mmproj.runtime.proofs import Noise, Trial, proving

QUERY_ROWS = 128
KEY_ROWS, WARPS, STAGES = 64, 8, 3


@op(
    lambda *args: ops.attention.fact(*args[:5]),
    cost=lambda *args: ops.attention.cost(*args[:5]),
    kernel=True,
)
def packed_attention(q: Tensor, k: Tensor, v: Tensor, segments: Tensor, scale: float, blocks: Tensor) -> Tensor:
    """Segments of any lengths in one call, by their `query_blocks`. Rows that those leave out are not set."""
    from mmproj.runtime.cuda import programs

    q, k, v = map(dense_rows, (q, k, v))
    (_, heads, width), out = q.shape, q.new_empty(q.shape)
    main = max(1 << (width.bit_length() - 1), 16)
    rest = max(1 << (width - main - 1).bit_length(), 16) if width > main else 0
    # float32 takes twice the shared memory, and three products for each one.
    key_rows, stages = (KEY_ROWS, STAGES) if q.itemsize == 2 else (32, 1)
    sizes = q.stride(0), k.stride(0), v.stride(0), scale * math.log2(math.e), heads, width, main, rest
    programs.attention[len(blocks), heads](
        q, k, v, out, blocks, *sizes, QUERY_ROWS, key_rows, num_warps=WARPS, num_stages=stages
    )
    return out


def query_blocks(segments: Node) -> Node:
    """For each block of queries: its first row, and where its segment starts and stops. Zeros are an empty block."""
    counts = (segments + (QUERY_ROWS - 1)) // QUERY_ROWS
    start, length = ops.spread(ops.starts(segments), counts), ops.spread(segments, counts)
    columns = start + ops.positions(counts) * QUERY_ROWS, start, start + length
    return ops.concat(1, *(column.reshape(-1, 1) for column in columns))


def _packed_attention_trial(node: Node, noise: Noise) -> tuple[Tensor, Tensor]:
    lengths = torch.tensor([7, 2 * QUERY_ROWS + 3], device="cpu")
    (blocks,) = evaluate([query_blocks(ops.sizes(1).reshape(-1))], lambda sizes: lengths[:, None])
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
    programs.local_attention[-(-rows // step), heads](*inputs, out, rows, float(cap), *sizes)
    return out


def _fused_local_attention_trial(node: Node, noise: Noise) -> tuple[Tensor, Tensor]:
    q, k, v = noise(3, 21, node.extent(1), node.width) / node.width**0.25
    args = q, k, v, noise(*map(node.args[3].extent, range(3))) / 9, torch.arange(21, device=q.device) % 18, 5.0
    return fused_local_attention.run(*args), ops.local_attention.run(*args)


@op(ops.linear.fact, cost=ops.linear.cost, reach=ops.linear.reach, kernel=True)
def gelu_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """cuBLASLt applies gelu_tanh to the sums as it writes them."""
    return torch._addmm_activation(bias, x, weight.T, use_gelu=True)


def _gelu_linear_trial(node: Node, noise: Noise) -> tuple[Tensor, Tensor]:
    args = noise(16, 48), noise(32, 48) / 7, noise(32)
    return gelu_linear.run(*args), ops.ACTIVATIONS["gelu_tanh"].run(ops.linear.run(*args))


TRIALS: dict[Op, Trial] = {
    fused_local_attention: _fused_local_attention_trial,
    gelu_linear: _gelu_linear_trial,
    packed_attention: _packed_attention_trial,
}


def choose_kernels(module: Module, device: torch.device) -> Rewritten:
    def rule(node: Node, args: Args) -> Node | None:
        if node.stage is not Stage.RUN:
            return None
        if node.op is ops.attention:
            *_, segments, scale = args
            return packed_attention(*args, query_blocks(segments)) if scale > 0 else None
        if node.op is ops.local_attention:
            return fused_local_attention(*args)
        if node.op is ops.ACTIVATIONS["gelu_tanh"] and args[0].op is ops.linear and module.uses[node.args[0]] == 1:
            x, weight, bias = args[0].args
            return (
                gelu_linear(x, weight, bias)
                if bias is not None and len(x.shape) == 2 and x.dtype.itemsize == 2
                else None
            )
        return None

    return replay(module, proving(rule, TRIALS, device))
