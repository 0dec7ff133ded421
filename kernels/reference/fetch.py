from itertools import product

from torch import Tensor

from ..buffers import PoolBuffers, Selection, StoreBuffers


def fetch(store: StoreBuffers, pool: PoolBuffers, selection: Selection) -> None:
    """Copies each missed page that got a slot from RAM into it."""
    for row, head in product(*map(range, pool.cursor.shape)):
        pages = selection.misses.pages[row, head, : selection.misses.counts[row, head]]
        for page, slot in zip(pages.tolist(), pool.slot_of[row, head, pages].tolist(), strict=True):
            if slot >= 0:
                pool.data[row, head, slot] = stored_page(store, row, head, page)


def stored_page(store: StoreBuffers, row: int, head: int, page: int) -> Tensor:
    group, offset = divmod(page, store.layout.group_pages)
    return store.groups[row][group].pages[head, offset]
