"""A PyTorch stand-in for the compiled CPU kernel of gpt-oss's experts."""

import torch


def install():
    from vllm.model_executor.layers.fused_moe.experts import cpu_moe

    cpu_moe.cpu_prepack_moe_weight = lambda weight, isa: weight
    cpu_moe.cpu_fused_moe = mix


def mix(out, x, w13, w2, w13_bias, w2_bias, shares, chosen, activation, *_):
    assert activation == "swigluoai"
    hidden = torch.einsum("tc,teic->tei", x, w13[chosen]) + w13_bias[chosen]
    gate, up = hidden[..., ::2].clamp(max=7), hidden[..., 1::2].clamp(-7, 7)
    hidden = (up + 1) * gate * torch.sigmoid(1.702 * gate)
    each = torch.einsum("tei,teci->tec", hidden, w2[chosen]) + w2_bias[chosen]
    out.copy_((each * shares[..., None]).sum(1))
