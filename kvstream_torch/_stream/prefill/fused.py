"""PyTorch's own fused attention, for plain dense prefill whose past is small enough to expand."""

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from ...kernels.buffers import Query
from ..store import Store
from .nonfinite import move_faults_to_keys

_EXPANDED_BYTES = 2**26  # the most of a past that is ever held unquantised


def serves(query: Query, k: Tensor, past: int, budget: int) -> bool:
    """On a CPU our own kernel is the faster, so there sparse prefill never comes here."""
    (heads, tokens, head_dim), queries = k.shape, query.q.shape[2]
    if query.softcap or query.sinks is not None:
        return False
    if k.is_cuda:  # only a square is causal without a mask of queries x context
        return not past and queries == tokens and (not budget or tokens <= budget)
    return k.is_cpu and not budget and 2 * heads * past * head_dim * k.itemsize <= _EXPANDED_BYTES


def unpaged(
    store: Store, row: int, past: int, held: int, kv: tuple[Tensor, Tensor]
) -> tuple[Tensor, Tensor]:
    """All of a row's keys and values, [H, cells, head_dim]: its decoded past, and then `kv`."""
    k, v = kv
    whole = k.new_empty(len(k), 2, past + k.shape[1], k.shape[2])
    if past:
        store.read(row, held, 0, whole[:, :, :past])
    whole[:, 0, past:], whole[:, 1, past:] = k, v
    k, v = whole.unbind(1)
    move_faults_to_keys(k[:, past:], v[:, past:])
    return k, v


def attend(query: Query, k: Tensor, v: Tensor, out: Tensor) -> None:
    q = query.q[0].unflatten(0, (len(k), -1))  # [H, G, queries, head_dim]
    out.copy_(causal(query.scale, q, k, v).flatten(0, 1).transpose(0, 1))


def causal(scale: float, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    past = k.shape[1] - q.shape[2]
    # The fused kernels want unit strides along head_dim, or torch builds the whole score matrix.
    q = q if q.stride(-1) == 1 else q.contiguous()
    k, v = (part[:, None].expand(-1, q.shape[1], -1, -1) for part in (k, v))
    if not past:
        return scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)
    if not q.is_cpu:  # it materialises a mask only where no fused kernel takes these sizes
        bias = causal_lower_right(q.shape[2], k.shape[2])
        return scaled_dot_product_attention(q, k, v, attn_mask=bias, scale=scale)
    # Here that bias would become a full mask, so attend twice and merge by log-sum-exp.
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    folded = q.flatten(1, 2)[:, None]
    old, old_mass = flash(folded, k[:, :1, :past], v[:, :1, :past], scale=scale)
    new, new_mass = flash(q, k[:, :, past:], v[:, :, past:], is_causal=True, scale=scale)
    old_share = torch.sigmoid(old_mass.reshape(new_mass.shape) - new_mass)[..., None]
    return torch.lerp(new.float(), old.reshape(new.shape).float(), old_share)
