"""PyTorch stand-ins for the compiled CPU kernels of Qwen3.5's gated delta rule."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import normalize, silu, softplus
from vllm.forward_context import get_forward_context
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name


def install():
    from vllm import _cpu_ops as ops
    from vllm.model_executor.layers.mamba.ops.cpu import causal_conv1d, gdn_attention

    ops.fused_gdn_gating_cpu = gating
    ops.chunk_gated_delta_rule_cpu = read_chunks
    ops.fused_sigmoid_gating_delta_rule_update_cpu = decode
    causal_conv1d.causal_conv1d_update_cpu_vec = convolve
    gdn_attention.cpu_gdn_attention_core = attend


def attend(qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor, name: LayerNameType) -> None:
    """vLLM's own, which would insist on bfloat16. torch reads the annotations."""
    from vllm.model_executor.layers.mamba.ops.cpu.gdn_attention import _cpu_gdn_attention_nonspec

    context = get_forward_context()
    layer = context.no_compile_layers[_resolve_layer_name(name)]
    if context.attn_metadata:
        metadata = context.attn_metadata[layer.prefix]
        _cpu_gdn_attention_nonspec(layer, metadata, qkv, b, a, core_attn_out)


def gating(A_log, a, b, dt_bias):
    return (-A_log.exp() * softplus(a + dt_bias))[None], b.sigmoid()[None]


def read_chunks(query, key, value, g, beta, initial_state, cu_seqlens, initial_state_indices, **_):
    """Inputs are [1, tokens, heads, ...], and a state is [heads, key size, value size]."""
    members = value.shape[2] // key.shape[2]
    q, k = (normalize(x[0], dim=-1).repeat_interleave(members, 1) for x in (query, key))
    q, out = q * q.shape[-1] ** -0.5, torch.empty_like(value)
    spans = pairwise(cu_seqlens.tolist())
    for slot, span in zip(initial_state_indices.tolist(), spans, strict=True):
        state = initial_state[slot]
        for t in range(*span):
            state *= g[0, t].exp()[:, None, None]
            error = beta[0, t, :, None] * (value[0, t] - (k[t, :, None] @ state)[:, 0])
            state += k[t, :, :, None] * error[:, None]
            out[0, t] = (q[t, :, None] @ state)[:, 0]
    return out, None


def decode(A_log, dt_bias, q, k, v, a, b, initial_state_source, **sequences):
    out, _ = read_chunks(q, k, v, *gating(A_log, a, b, dt_bias), initial_state_source, **sequences)
    return out.transpose(0, 1)


def convolve(x, conv_state, weight, bias, activation, slots, *_):
    """One token for each sequence. A state is [channels, earlier tokens]."""
    seen = torch.cat([conv_state[slots], x[..., None]], -1)
    conv_state[slots] = seen[..., 1:]
    out = (seen * weight).sum(-1) + (0 if bias is None else bias)
    return silu(out) if activation else out
