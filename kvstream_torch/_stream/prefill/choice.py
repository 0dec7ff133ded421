"""Which stored pages each tile attends to. Nothing here looks at the pool."""

from collections.abc import Iterator
from itertools import groupby

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._base.options import Options
from ...kernels.buffers import Query
from ...kernels.layout import FIRST
from ...kernels.tiles import NO_PAGE, SAMPLE_EVERY, Quota, TilePages, Tiles
from ..store import Store
from .weights import page_weights

# The least and the most budgets that a tile takes, and the part of the threshold that its pages
# need. The heads that fetch facts seem to need few pages, but the sketch errs most for them, so the
# question at a prompt's end gets a whole budget. A few heads, whose queries each look elsewhere,
# lose most of all under a limit of two budgets.
_BODY, _ENDING = (1 / 8, 4, 1), (1, 4, 1 / 4)
# Past both of these the scan rivals attention in time, so the body's tiles take half the samples.
# A latent keeps them all, since its many heads share one choice.
_LONG_BUDGETS, _LONG_CELLS = 8, 2**14
_MOST_WEIGHTS = 2**22  # held at once: one for each KV head, tile and page


def choose_pages(
    store: Store, options: Options, query: Query, tiles: Tiles, ending_from: int
) -> TilePages:
    """A tile with a query from position `ending_from` on is in the prompt's ending."""
    rule, page, parts = options.rule(store.layout), store.layout.page, []
    for ending, some in _runs(tiles, ending_from):
        least, most, part = _ENDING if ending else _BODY
        long = some.pages * page > max(_LONG_BUDGETS * rule.budget, _LONG_CELLS)
        weights = page_weights(store, query, some, long and not (ending or store.layout.latent))
        fewest = max(int(least * rule.budget) // page, 1)
        limits = fewest, most * rule.budget // page, part * rule.threshold
        quota = Quota(*limits, -(-SAMPLE_EVERY // page), store.first_head)
        parts.append(store.kernels.choose_tiles(some, weights, quota))
    return _joined(parts)


def _runs(tiles: Tiles, ending_from: int) -> Iterator[tuple[bool, Tiles]]:
    """Tiles that are weighed together, and whether they are in the ending. A tile of one query
    needs fewer samples, so it goes alone."""
    at_once, start = max(_MOST_WEIGHTS // (len(tiles.raw) * tiles.pages), 1), 0
    kinds = ((span.end > ending_from, span.end - span.start == 1) for span in tiles.spans)
    for (ending, _), alike in groupby(kinds):
        end = start + len(list(alike))
        for first in range(start, end, at_once):
            yield ending, tiles[first : min(first + at_once, end)]
        start = end


def _joined(parts: list[TilePages]) -> TilePages:
    if len(parts) == 1:
        return parts[0]
    most = max(part.pages.shape[2] for part in parts)
    pages = [pad(part.pages, (0, most - part.pages.shape[2]), value=NO_PAGE) for part in parts]
    boosts = [pad(part.boosts, (0, most - part.boosts.shape[2])) for part in parts]
    counts = torch.cat([part.counts for part in parts], 1)
    return TilePages(torch.cat(pages, 1), torch.cat(boosts, 1), counts, parts[0].rough)


def every_page(tiles: Tiles, rough: bool = False) -> TilePages:
    pages = torch.arange(tiles.pages, dtype=torch.int32, device=tiles.raw.device)[None, None]
    counts = tiles.bounds[:, 2].repeat(len(tiles.raw), 1)
    return TilePages(pages, torch.zeros_like(pages, dtype=torch.float32), counts, rough)


def marked_cells(store: Store, tiles: Tiles, named: Tensor) -> tuple[Tensor, TilePages]:
    """`Tiles.visible` for the cells that a caller named [H or 1, queries, n], and their pages."""
    spans, page = tiles.spans, store.layout.page
    shape = len(named), len(spans)
    # Cell -1 is the spare one at the end, and so is the page of a cell that is raw.
    visible = named.new_zeros(
        *shape, spans[0].cells + 1, spans[0].end - spans[0].start, dtype=torch.uint8
    )
    wanted = named.new_zeros(*shape, tiles.pages + 1, dtype=torch.bool)
    heads = torch.arange(len(named), device=named.device)[:, None, None]
    one = visible.new_ones(())  # a plain 1 would be sent to the device each time, with a wait
    for tile, span in enumerate(spans):
        cells = named[:, span.start : span.end]
        visible[heads, tile, cells, torch.arange(cells.shape[1], device=one.device)[:, None]] = one
        wanted[heads, tile, ((cells - FIRST) // page).clamp(-1, tiles.pages)] = one.bool()
    wanted, every = wanted[..., :-1], every_page(tiles)
    pages = every.pages.where(wanted, NO_PAGE).sort().values
    counts = wanted.sum(2, dtype=torch.int32).expand_as(every.counts).contiguous()
    return visible, TilePages(pages, torch.zeros_like(pages, dtype=torch.float32), counts)
