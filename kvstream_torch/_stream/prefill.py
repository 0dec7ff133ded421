"""Dense attention for long inputs. It bypasses the pool, and works on one row at a time."""

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from .._base.options import Options
from ..kernels.buffers import Query
from ..kernels.reference.cells import capped
from .store import Store

_QUERY_TILE = 128
_KEY_TILE = 2048


def prefill(
    store: Store,
    options: Options,
    query: Query,
    kv: tuple[Tensor, Tensor],
    mask: Tensor | None,
    indices: Tensor | None,
    pasts: list[int],
    out: Tensor,
) -> None:
    """Attends over each row's first `pasts` cells and the unquantised `kv` after them.

    The queries belong to the last positions. `out` is [B, queries, heads, head_dim].
    """
    heads, tokens, head_dim = kv[0].shape[1:]
    real = store.counts.new_ones(len(out), tokens, dtype=torch.bool) if mask is None else mask
    # A later reader of shared keys finds them committed.
    start = store.sequences.length - (0 if store.sequences.cells == pasts else tokens)
    for row, past in enumerate(pasts):
        keep: Tensor | slice = slice(None)
        asked: Tensor | slice = slice(None)
        if not real[row].all():
            keep, asked = real[row], real[row, -out.shape[1] :]
            out[row] = 0
        q = query.q[row][:, asked].unflatten(0, (heads, -1))  # [H, G, queries, head_dim]
        k, v = (part[row][:, keep] for part in kv)  # [H, cells, head_dim]
        if not q.shape[2]:
            continue
        if past:
            whole = k.new_empty(heads, 2, past + k.shape[1], head_dim)
            store.read(row, 0, whole[:, :, :past])
            whole[:, 0, past:], whole[:, 1, past:] = k, v
            k, v = whole.unbind(1)
        if indices is not None:
            counts = torch.cat([store.counts[row, : start + 1], past + real[row].cumsum(0)])
            result = _indexed(query, q, k, v, _cells_at(counts, indices[row][asked].long()))
        elif query.softcap or query.sinks is not None or q.device.type not in ("cpu", "cuda"):
            result = _causal_in_tiles(query, q, k, v)
        else:
            result = _causal_fused(query.scale, q, k, v)
        out[row, asked] = result.flatten(0, 1).transpose(0, 1).to(out.dtype)


def _causal_fused(scale: float, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    queries, past = q.shape[2], k.shape[1] - q.shape[2]
    # The fused kernels want unit strides along head_dim, or torch builds the whole score matrix.
    q, k, v = (part if part.stride(-1) == 1 else part.contiguous() for part in (q, k, v))
    k, v = (part[:, None].expand(-1, q.shape[1], -1, -1) for part in (k, v))
    if not past:
        return scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)
    if q.is_cuda:
        bias = causal_lower_right(queries, past + queries)
        return scaled_dot_product_attention(q, k, v, bias, scale=scale)
    # On a CPU that bias becomes a full mask, so attend twice and merge by log-sum-exp.
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    folded = q.flatten(1, 2)[:, None]
    old, old_mass = flash(folded, k[:, :1, :past], v[:, :1, :past], scale=scale)
    new, new_mass = flash(q, k[:, :, past:], v[:, :, past:], is_causal=True, scale=scale)
    old_share = torch.sigmoid(old_mass.reshape(new_mass.shape) - new_mass)[..., None]
    return torch.lerp(new.float(), old.reshape(new.shape).float(), old_share)


def _causal_in_tiles(query: Query, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    cells = torch.arange(k.shape[1], device=q.device)
    results, end = [], k.shape[1] - q.shape[2]
    for tile in q.split(_QUERY_TILE, 2):
        start, end = end, end + tile.shape[2]
        softmax = _RunningSoftmax(query, tile)
        for first in range(0, end, _KEY_TILE):
            span = slice(first, min(first + _KEY_TILE, end))
            softmax.add(k[:, span], v[:, span], cells[span] <= cells[start:end, None])
        results.append(softmax.result())
    return torch.cat(results, 2)


def _cells_at(counts: Tensor, positions: Tensor) -> Tensor:
    """-1 where the position is -1, padding or out of range."""
    inside = (positions >= 0) & (positions < len(counts) - 1)
    positions = positions * inside
    return torch.where(inside & (counts[positions + 1] > counts[positions]), counts[positions], -1)


def _indexed(query: Query, q: Tensor, k: Tensor, v: Tensor, cells: Tensor) -> Tensor:
    results = []
    for tile, wanted in zip(q.split(_QUERY_TILE, 2), cells.split(_QUERY_TILE), strict=True):
        union, columns = wanted.unique(return_inverse=True)
        visible = wanted.new_zeros(len(wanted), len(union), dtype=torch.bool)
        visible.scatter_(1, columns, wanted >= 0)
        softmax = _RunningSoftmax(query, tile)
        for first in range(int((union < 0).sum()), len(union), _KEY_TILE):
            span = slice(first, first + _KEY_TILE)
            softmax.add(k[:, union[span]], v[:, union[span]], visible[:, span])
        results.append(softmax.result())
    return torch.cat(results, 2)


class _RunningSoftmax:
    """Attention for q [H, G, queries, head_dim], over keys that arrive a tile at a time."""

    def __init__(self, query: Query, q: Tensor) -> None:
        self.q, self.softcap = q.float() * query.scale, query.softcap
        self.total = torch.zeros_like(self.q)
        self.mass = torch.zeros_like(self.q[..., :1])
        self.peak = self.mass + torch.finfo(torch.float32).min
        if query.sinks is not None:
            self.peak = self.mass + query.sinks.view(*q.shape[:2], 1, 1)
            self.mass = self.mass + 1

    def add(self, k: Tensor, v: Tensor, visible: Tensor) -> None:
        logits = capped(self.q @ k[:, None].float().mT, self.softcap)
        logits.masked_fill_(~visible, -torch.inf)
        peak = torch.maximum(self.peak, logits.amax(-1, keepdim=True))
        weights, shrink = (logits - peak).exp_(), (self.peak - peak).exp()
        self.total = self.total * shrink + weights @ v[:, None].float()
        self.mass = self.mass * shrink + weights.sum(-1, keepdim=True)
        self.peak = peak

    def result(self) -> Tensor:
        return self.total / self.mass.clamp(min=1e-30)
