"""Attention for long inputs. It bypasses the pool, and works on one row at a time."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..._base.options import Options
from ..._base.tensors import on_device
from ...kernels.buffers import Query
from ..store import Store
from . import fused
from .choice import choose_pages, marked_cells
from .ending import ending_tokens
from .tiling import Tiling

# Up to here, a scan for each query costs no more than a tile's, and selects better.
_STEPWISE_TOKENS = 32


class PromptChunk(NamedTuple):
    """More than 16 new tokens of one row."""

    row: int
    past: int  # the row's cells before them
    ending: int  # how many of the last ones are in the prompt's ending
    stepwise: bool  # its queries select one by one, as in decoding

    @classmethod
    def of(
        cls, options: Options, row: int, past: int, tokens: int, prompt_length: int | None
    ) -> Self:
        short = tokens <= _STEPWISE_TOKENS and past + tokens > options.limit
        wanted = options.prefill == "stepwise" or (options.prefill == "sparse" and short)
        ending = ending_tokens(past, tokens, prompt_length)
        return cls(row, past, ending, wanted and bool(options.limit))


def prefill(
    store: Store,
    options: Options,
    chunk: PromptChunk,
    held: int,
    query: Query,
    kv: tuple[Tensor, Tensor],
    named: Tensor | None,
    out: Tensor,
) -> Tensor:
    """Attends over a row's past and the `kv` [H, tokens, head_dim] after it, already sealed.

    The row's window is that of `held` cells. The queries belong to the last tokens, and `out` is
    [queries, heads, head_dim]. Returns int64 [2]: the cells that queries attended to, and those
    queries, summed over the KV heads.
    """
    row, past, ending, _ = chunk
    heads, end = len(kv[0]), past + kv[0].shape[1]
    budget = options.limit if options.prefill == "sparse" else 0  # 0 for dense
    if named is None and fused.serves(query, kv[0], past, budget):
        fused.attend(store, row, past, held, query, kv, out)
        seen = len(out) * (2 * end - len(out) + 1) // 2
        return heads * on_device([seen, len(out)], out.device, torch.int64)
    tally = torch.zeros(2, dtype=torch.int64, device=out.device)
    tiling = Tiling(store, row, past, held, kv, len(out), budget, ending, named is not None)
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
