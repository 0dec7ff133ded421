from torch import Tensor

from ..buffers import PoolBuffers, Selection, StoreBuffers
from .cells import step_pools


def fetch(store: StoreBuffers, pool: PoolBuffers, selection: Selection) -> None:
    """Copies each missed page that got a slot from RAM into it."""
    for asked, (row, head) in step_pools(selection.step, pool.cursor.shape[1]):
        pages = selection.misses.pages[asked][: selection.misses.counts[asked]]
        for page, slot in zip(pages.tolist(), pool.slot_of[row, head, pages].tolist(), strict=True):
            if slot >= 0:
                pool.data[row, head, slot] = stored_page(store, row, head, page)


def stored_page(store: StoreBuffers, row: int, head: int, page: int) -> Tensor:
    group, offset = divmod(page, store.layout.group_pages)
    return store.groups[row][group].pages[head, offset]
