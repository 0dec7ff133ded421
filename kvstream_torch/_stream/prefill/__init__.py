"""Attention for long inputs. It bypasses the pool, and works on one row at a time."""

from dataclasses import replace

import torch
from torch import Tensor

from ..._base.options import Options
from ...kernels.buffers import Query
from ..store import Store
from . import fused
from .choice import choose_pages, marked_cells
from .ending import ending_tokens
from .tiling import Tiling

# Up to here, a scan for each query costs no more than a tile's, and selects better.
_STEPWISE_TOKENS = 32


def is_stepwise(options: Options, start: int, tokens: int) -> bool:
    """Whether a call's queries select one by one, as in decoding."""
    short = tokens <= _STEPWISE_TOKENS and start + tokens > options.limit
    wanted = options.prefill == "stepwise" or (options.prefill == "sparse" and short)
    return wanted and bool(options.limit)


def prefill(
    store: Store,
    options: Options,
    query: Query,
    kv: tuple[Tensor, Tensor],
    mask: Tensor | None,
    indices: Tensor | None,
    start: int,
    out: Tensor,
) -> Tensor:
    """Attends over the store's first `start` positions and the `kv` after them, already sealed.

    The queries belong to the last positions, and `out` is [B, queries, heads, head_dim]. Returns
    int64 [2]: the cells that queries attended to, and those queries, summed over the KV heads.
    """
    tally = torch.zeros(2, dtype=torch.int64, device=out.device)
    ending = ending_tokens(start, kv[0].shape[2])
    padded = [False] * len(out) if mask is None else (~mask).any(1).tolist()
    for row, past in enumerate(store.sequences.cells_at(start)):
        keep: Tensor | slice = slice(None)
        asked: Tensor | slice = slice(None)
        if mask is not None and padded[row]:
            keep, asked = mask[row], mask[row, -out.shape[1] :]
            out[row] = 0
        own = replace(query, q=query.q[row : row + 1, :, asked])
        k, v = (part[row][:, keep] for part in kv)  # [H, cells, head_dim]
        if not own.q.shape[2]:
            continue
        named = None
        if indices is not None:  # [H or 1, queries, n]
            positions = indices[row].reshape(-1, *indices.shape[-2:])[:, asked]
            named = _cells_at(
                store.counts[row, : start + 1], kv[0].shape[2], keep, positions.long()
            )
        result = out[row, asked]  # a copy, if the row is padded
        tally += _attend_row(store, options, row, past, own, (k, v), named, ending, result)
        if padded[row]:
            out[row, asked] = result
    return tally


def _attend_row(
    store: Store,
    options: Options,
    row: int,
    past: int,
    query: Query,
    kv: tuple[Tensor, Tensor],
    named: Tensor | None,
    ending: int,
    out: Tensor,
) -> Tensor:
    heads, end = len(kv[0]), past + kv[0].shape[1]
    budget = options.limit if options.prefill == "sparse" else 0  # 0 for dense
    if named is None and fused.serves(query, kv[0], past, budget):
        fused.attend(store, row, past, query, kv, out)
        seen = len(out) * (2 * end - len(out) + 1) // 2
        return heads * torch.tensor([seen, len(out)], device=out.device)
    tally = torch.zeros(2, dtype=torch.int64, device=out.device)
    tiling = Tiling(store, row, past, kv, len(out), budget, ending, named is not None)
    for tiles in tiling:
        if named is None:
            chosen = choose_pages(store, options, query, tiles, budget, tiling.ends(tiles.spans[0]))
        else:
            tiles.visible, chosen = marked_cells(store, tiles, named)
        store.kernels.attend_tiles(store, query, tiles, chosen, out)
        start, stop, stored, _ = tiles.bounds.long().unbind(1)
        left_out = (heads * stored - chosen.sum((0, 2))) * store.layout.page
        before = heads * (2 * tiles.first_cell + start + stop + 1) - 2 * left_out
        tally += torch.stack([(stop - start) * before // 2, heads * (stop - start)]).sum(1)
    return tally


def _cells_at(counts: Tensor, tokens: int, keep: Tensor | slice, positions: Tensor) -> Tensor:
    """Positions to cells; -1 where the position is -1 or padding. `counts` ends at this call."""
    real = counts.new_zeros(tokens)
    real[keep] = 1
    counts = torch.cat([counts, counts[-1] + real.cumsum(0)])
    cells = counts[positions]
    return torch.where((positions >= 0) & (counts[positions + 1] > cells), cells, -1)
