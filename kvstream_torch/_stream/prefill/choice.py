"""Which pages each tile attends to: bool [H, tiles, pages]. Nothing here looks at the pool."""

import torch
from torch import Tensor
from torch.nn.functional import max_pool1d, pad

from ..._base.options import Options
from ...kernels.buffers import Query
from ...kernels.layout import FIRST, LOG2_E, round_up
from ...kernels.reference.cells import capped
from ...kernels.rule import THRESHOLD_PAGES, draw
from ...kernels.tiles import PANEL, TILE, Tiles
from ..store import Store

_SAMPLE_EVERY = 8  # positions, for each query head
# Budgets that a tile may take, and the part of the threshold that its pages need. They serve many
# queries, and a page that only some of those need has a small mean share.
_BODY, _ENDING = (2, 1 / 2), (4, 1 / 16)
_SAMPLED_BODY, _SAMPLED_ENDING = (2, 1), (4, 1 / 4)  # the sample adds pages below the threshold
_MAX_FACTOR = 32.0  # less than decoding's: a page that no sample saw may matter to another query
_LEAST_BUDGETS = 1 / 8
# Between two samples, a head that copies moves on to the next page. So a page weighs at least this
# share of its neighbours.
_NEIGHBOUR = 1 / 8


def choose_pages(
    store: Store, options: Options, query: Query, tiles: Tiles, budget: int, ending: bool
) -> Tensor:
    heads, page = len(tiles.raw), store.layout.page
    exists = torch.arange(tiles.pages, device=store.device) < tiles.bounds[:, 2, None]
    if not 0 < budget < tiles.spans[0].cells or not tiles.pages:
        return exists.expand(heads, -1, -1)
    samples, cells = _samples(query, tiles, store.layout.width)
    softcap = query.softcap * LOG2_E
    raw_scores = _raw_scores(samples, cells, tiles, page, softcap)
    weights = store.kernels.weigh_tiles(store, tiles, samples, raw_scores, softcap)
    reach = -(-_SAMPLE_EVERY // page)
    nearby = max_pool1d(weights.nan_to_num_(0), 2 * reach + 1, 1, reach)
    weights = torch.maximum(weights, _NEIGHBOUR * nearby).masked_fill_(~exists, -1)

    rule = options.rule(store.layout)
    most, part = _ENDING if ending else _BODY
    if rule.sample:
        most, part = _SAMPLED_ENDING if ending else _SAMPLED_BODY
    pages = tiles.bounds[:, 2, None].clamp(min=THRESHOLD_PAGES)
    floors = part * rule.threshold * (THRESHOLD_PAGES / pages)
    ranks = weights
    if rule.sample:
        numbers = (torch.arange(n, device=store.device) for n in (tiles.pages, heads))
        ranks = weights / draw(next(numbers), next(numbers)[:, None, None])

    def heaviest(budgets: float) -> Tensor:
        count = min(max(int(budgets * budget) // page, 1), tiles.pages)
        top = ranks.topk(count, sorted=False).indices
        return torch.zeros_like(weights, dtype=torch.bool).scatter_(2, top, True)

    chosen = (heaviest(_LEAST_BUDGETS) | heaviest(most) & (ranks >= floors)) & exists
    if rule.sample:
        cut = ranks.masked_fill(chosen, 0).amax(2, keepdim=True)  # the best rank that was left out
        tiles.boosts = (cut / weights.clamp(min=1e-30)).clamp(1, _MAX_FACTOR).log2()
    return chosen


def _samples(query: Query, tiles: Tiles, width: int) -> tuple[Tensor, Tensor]:
    """The queries that scan, float32 [H, tiles, n, width] for logits in base 2, and their cells.

    The query heads take turns along a tile, so that each looks from other positions.
    """
    q = query.q[0].unflatten(0, (len(tiles.raw), -1))
    count = round_up(q.shape[1] * TILE // _SAMPLE_EVERY, PANEL)
    sample, (start, end) = torch.arange(count, device=q.device), tiles.bounds.T[:2, :, None]
    positions = start + sample * (end - start) // count
    samples = q[:, sample % q.shape[1], positions].float() * (query.scale * LOG2_E)
    return pad(samples, (0, width - q.shape[3])), tiles.first_cell + positions


def _raw_scores(samples: Tensor, cells: Tensor, tiles: Tiles, page: int, softcap: float) -> Tensor:
    """log2 of the mass of each sample's raw cells. They share its softmax, so a query that looks
    mostly at them has little say."""
    most = max(span.cells - span.pages * page for span in tiles.spans)
    index = torch.arange(most, device=cells.device)
    raw_cells = index + (index >= FIRST) * tiles.bounds[:, 2, None] * page  # [tiles, most]
    places = (raw_cells - (index >= FIRST) * tiles.skipped).clamp(max=tiles.raw.shape[2] - 1)
    logits = capped(samples @ tiles.raw[:, 0, places].float().mT, softcap)
    logits.masked_fill_(raw_cells[:, None] > cells[..., None], -torch.inf)
    return (logits / LOG2_E).logsumexp(-1) * LOG2_E


def marked_cells(store: Store, tiles: Tiles, named: Tensor) -> tuple[Tensor, Tensor]:
    """`Tiles.visible` for the cells that a caller named [H or 1, queries, n], and their pages."""
    spans, page = tiles.spans, store.layout.page
    shape = len(named), len(spans)
    # Cell -1 is the spare one at the end, and so is the page of a cell that is raw.
    visible = named.new_zeros(
        *shape, spans[0].cells + 1, spans[0].end - spans[0].start, dtype=torch.uint8
    )
    chosen = named.new_zeros(*shape, tiles.pages + 1, dtype=torch.bool)
    heads = torch.arange(len(named), device=named.device)[:, None, None]
    for tile, span in enumerate(spans):
        cells = named[:, span.start : span.end]
        visible[heads, tile, cells, torch.arange(cells.shape[1]).to(cells)[:, None]] = 1
        chosen[heads, tile, ((cells - FIRST) // page).clamp(-1, tiles.pages)] = True
    return visible, chosen[..., :-1].expand(len(tiles.raw), -1, -1)
