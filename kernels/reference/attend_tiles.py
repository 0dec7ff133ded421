from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..buffers import Query, StoreBuffers
from ..layout import FIRST, LOG2_E
from ..tiles import Span, TilePages, Tiles
from .cells import capped
from .codec import cast, decode_pages

_BLOCK = 2048  # cells at once, which bounds temporary memory


def attend_tiles(
    store: StoreBuffers, query: Query, tiles: Tiles, chosen: TilePages, out: Tensor
) -> None:
    """Fills the tiles' positions of out [T, H * G, value_dim], from `query.q` [1, H * G, T, ...].

    A query that sees nothing gets zeros.
    """
    layout, heads = store.layout, len(chosen.counts)
    pages, boosts = (part.expand(*chosen.counts.shape, -1) for part in chosen[:2])
    for tile, span in enumerate(tiles.spans):
        queries = query.q[0, :, span.start : span.end].float() * query.scale
        queries = pad(queries, (0, layout.width - layout.head_dim)).unflatten(0, (heads, -1))
        own = tiles.first_cell + torch.arange(span.start, span.end, device=out.device)
        for head, q in enumerate(queries):
            sums, mass = torch.zeros_like(q), torch.zeros_like(q[..., :1])
            peak = mass + torch.finfo(torch.float32).min
            if query.sinks is not None:
                peak, mass = mass + query.sinks.view(heads, -1, 1, 1)[head], mass + 1
            taken = head, tile, slice(int(chosen.counts[head, tile]))
            added = q.new_zeros(span.cells)
            paged = added[FIRST : FIRST + span.pages * layout.page].view(span.pages, layout.page)
            paged[pages[taken]] = boosts[taken][:, None] / LOG2_E
            for cells, (k, v) in _blocks(store, tiles, span, head, pages[taken]):
                seen = cells <= own[:, None]
                if tiles.visible is not None:
                    seen = tiles.visible[head % len(tiles.visible), tile, cells, : len(own)].T > 0
                logits = capped(q @ k.T, query.softcap) + added[cells]
                logits = logits.masked_fill(~seen, -torch.inf)
                higher = torch.maximum(peak, logits.amax(-1, keepdim=True))
                weights, shrink, peak = (logits - higher).exp(), (peak - higher).exp(), higher
                sums = sums * shrink + weights @ v
                mass = mass * shrink + weights.sum(-1, keepdim=True)
            result = (sums / mass.clamp(min=1e-30))[..., : layout.value_dim].transpose(0, 1)
            out[span.start : span.end].unflatten(1, (heads, -1))[:, head] = cast(result, out.dtype)


def _blocks(
    store: StoreBuffers, tiles: Tiles, span: Span, head: int, listed: Tensor
) -> Iterator[tuple[Tensor, Tensor]]:
    """The cells that a tile attends to: their numbers, and float32 [2, cells, width]."""
    layout, device = store.layout, listed.device
    recent = range(FIRST + span.pages * layout.page, span.cells)
    for cells in torch.tensor([*range(min(FIRST, span.cells)), *recent]).to(device).split(_BLOCK):
        yield cells, tiles.raw[head][:, cells - tiles.skipped * (cells >= FIRST)].float()
    for pages in listed.split(_BLOCK // layout.page) if len(listed) else ():
        places = [divmod(page, layout.group_pages) for page in pages.tolist()]
        groups = [(store.groups[tiles.row][group], within) for group, within in places]
        data = torch.stack([group.pages[head, within] for group, within in groups]).to(device)
        headers = torch.stack([group.header[head] for group, _ in groups]).to(device)
        cells = FIRST + pages[:, None] * layout.page + torch.arange(layout.page, device=device)
        yield cells.flatten(), decode_pages(layout, data, headers).flatten(1, 2)
