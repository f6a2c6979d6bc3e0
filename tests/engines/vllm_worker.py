"""A vLLM worker that needs nothing compiled: Triton interprets the GPU's model runner on the CPU."""

import torch
import torch.nn.functional as F
from vllm.model_executor.layers.mamba.ops.cpu import causal_conv1d
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.attention.backends import triton_attn
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.worker.cpu_worker import CPUWorker

interpreted = triton_attn.unified_attention


def attention(**given):
    """The interpreter is slow, so torch does plain causal attention. Every other mask is left to vLLM's own kernel."""
    is_plain = given["causal"] is True and given["window_size"][0] < 0 and given["chunk_lookback"] < 0
    if not is_plain or given["softcap"] or given["mm_prefix_range"] is not None:
        return interpreted(**given)
    bounds = given["cu_seqlens_q"].tolist()
    for first, last, length, blocks in zip(bounds, bounds[1:], given["seqused_k"], given["block_table"], strict=False):
        blocks = blocks[: -(-length // given["k"].shape[1])]
        keys, values = (given[name][blocks].flatten(0, 1)[:length].transpose(0, 1) for name in "kv")
        seen = torch.ones(last - first, length, dtype=torch.bool).tril(length - (last - first))
        queries, scale = given["q"][first:last].transpose(0, 1), given["softmax_scale"]
        result = F.scaled_dot_product_attention(queries, keys, values, seen, scale=scale, enable_gqa=True)
        given["out"][first:last] = result.transpose(0, 1)


def remember(keys, values, key_cache, value_cache, slots, *_):
    (real,) = (slots >= 0).nonzero(as_tuple=True)
    place = slots[real] // key_cache.shape[1], slots[real] % key_cache.shape[1]
    key_cache[place], value_cache[place] = keys[real], values[real]


def convolve(x, states, weight, bias, activation, conv_state_indices):
    """One step of a short convolution, by the torch function that vLLM has for Arm."""
    state = states[conv_state_indices]
    result = causal_conv1d.causal_conv1d_update_torch(x[..., None], state, weight, bias, activation)
    states[conv_state_indices] = state
    return result[..., 0]


causal_conv1d.causal_conv1d_update_cpu = convolve
triton_attn.unified_attention, triton_attn.triton_reshape_and_cache_flash = attention, remember
CpuPlatform.get_attn_backend_cls = classmethod(lambda *_, **__: AttentionBackendEnum.TRITON_ATTN.get_path())
torch.cuda.get_device_capability = lambda device=None: (8, 0)
# Compiled ops that vLLM looks up as it starts, and whose results it never uses.
torch.ops._C.init_cpu_memory_env = torch.ops._C.gelu_quick = lambda *_: None


class Worker(CPUWorker):
    """Naming it makes each of vLLM's processes import this module."""
