import torch
from torch import Tensor

from ..buffers import PoolBuffers, Query, Selection, StoreBuffers
from ..layout import FIRST, LOG2_E
from .cells import capped, cells_after, head_queries, read_window, real_queries, window_cells
from .codec import cast, decode_pages
from .fetch import stored_page


def attend(
    store: StoreBuffers, pool: PoolBuffers, query: Query, selection: Selection, out: Tensor
) -> None:
    """Fills out [B, T, H * G, value_dim] from each query's window and chosen pages.

    Padding, and a query that sees nothing, get zeros.
    """
    layout, heads = store.layout, store.window.shape[1]
    choice, visible = selection.choice, selection.choice.visible
    out = out.zero_().unflatten(2, (heads, -1))
    for entry, row, token, count in real_queries(selection.step):
        raw = window_cells(count, count if visible is None else cells_after(selection.step, entry))
        window = read_window(store, row, raw).float()
        for head, q in enumerate(head_queries(store, query, entry, token)):
            pages = choice.pages[entry, head, token, : choice.counts[entry, head, token]]
            kv = window[head]
            boosts = choice.boosts[entry, head, token, : len(pages)] / LOG2_E
            boosts = torch.cat([boosts.new_zeros(len(raw)), boosts.repeat_interleave(layout.page)])
            if len(pages):
                kv = torch.cat([kv, _read_pages(store, pool, row, head, pages)], 1)
            if visible is not None:
                sealed = FIRST + pages[:, None] * layout.page + torch.arange(layout.page).to(pages)
                cells = torch.cat([pages.new_tensor(raw), sealed.flatten()])
                seen = visible[entry, head % visible.shape[1], token, cells].bool()
                kv, boosts = kv[:, seen], boosts[seen]
            logits = capped(q @ kv[0].T, query.softcap) + boosts
            if query.sinks is not None:
                logits = torch.cat([logits, query.sinks.view(heads, -1, 1)[head].float()], 1)
            result = logits.softmax(-1)[:, : kv.shape[1]] @ kv[1]
            out[entry, token, head] = cast(result[:, : layout.value_dim], out.dtype)


def _read_pages(
    store: StoreBuffers, pool: PoolBuffers, row: int, head: int, pages: Tensor
) -> Tensor:
    """float32 [2, cells, width]: from the pool, or from RAM for a page without a slot."""
    slots = pool.slot_of[row, head, pages]
    data = pool.data[row, head, slots]
    for index in (slots < 0).nonzero()[:, 0].tolist():
        data[index] = stored_page(store, row, head, int(pages[index]))
    groups = (pages // store.layout.group_pages).tolist()
    headers = torch.stack([store.groups[row][group].header[head] for group in groups])
    return decode_pages(store.layout, data, headers.to(data.device)).flatten(1, 2)
