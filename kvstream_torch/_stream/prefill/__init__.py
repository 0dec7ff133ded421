"""Attention for long inputs. It bypasses the pool, and works on one row at a time."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..._base.options import Options
from ..._base.tensors import on_device
from ...kernels.buffers import Query
from ...kernels.tiles import Tiles
from ..latent import Expansion
from ..store import Store
from . import expanded, fused
from .choice import choose_pages, every_page, marked_cells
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


def reads_expanded(
    store: Store, options: Options, chunk: PromptChunk, tokens: int, query: Query, by: Expansion
) -> bool:
    """Whether a latent layer's chunk is to be read densely, with every head's keys made anew."""
    return not chunk.stepwise and expanded.pays(
        store, query, by, chunk.past + tokens, _budget(options)
    )


def _budget(options: Options) -> int:
    """0 for dense."""
    return options.limit if options.prefill == "sparse" else 0


def prefill(
    store: Store,
    options: Options,
    chunk: PromptChunk,
    held: int,
    query: Query,
    kv: tuple[Tensor, Tensor],
    named: Tensor | None,
    out: Tensor,
    expansion: Expansion | None = None,
) -> Tensor:
    """Attends over a row's past and the `kv` [H, tokens, head_dim] after it, already sealed.

    The row's window is that of `held` cells. The queries belong to the last tokens, and `out` is
    [queries, heads, head_dim]. Returns int64 [2]: the cells that queries attended to, and those
    queries, summed over the KV heads. `expansion` is given only where `reads_expanded`.
    """
    row, past, ending, _ = chunk
    heads, end = len(kv[0]), past + kv[0].shape[1]
    budget, latent = _budget(options), store.layout.latent
    if expansion or (named is None and not latent and fused.serves(query, kv[0], past, budget)):
        whole = fused.unpaged(store, row, past, held, kv)
        if expansion:
            expanded.attend(query, expansion, *whole, out)
        else:
            fused.attend(query, *whole, out)
        seen = len(out) * (2 * end - len(out) + 1) // 2
        return heads * on_device([seen, len(out)], out.device, torch.int64)
    answers = ending > 0  # logits before the ending start no answer
    quantised = store.layout.key_scales > 0
    tally = torch.zeros(2, dtype=torch.int64, device=out.device)
    for tiles in Tiling(store, row, past, held, kv, out.shape, budget, answers, named is not None):
        if named is not None:
            tiles.visible, chosen = marked_cells(store, tiles, named)
        elif 0 < budget < tiles.spans[0].cells and tiles.spans[0].pages:
            chosen = choose_pages(store, options, query, tiles, len(out) - ending)
        else:
            chosen = every_page(tiles, rough=quantised and budget > 0)
        store.kernels.attend_tiles(store, query, tiles, chosen, out)
        tally += _attended(tiles, chosen.counts, store.layout.page)
    return tally


def _attended(tiles: Tiles, counts: Tensor, page: int) -> Tensor:
    raw = queries = 0
    for start, end, pages, _ in tiles.spans:
        raw += (end - start) * (2 * (tiles.first_cell - pages * page) + start + end + 1) // 2
        queries += end - start
    tally = on_device([len(counts) * raw, len(counts) * queries], counts.device, torch.int64)
    tally[0].add_((counts * (tiles.bounds[:, 1] - tiles.bounds[:, 0])).sum(), alpha=page)
    return tally
