import numpy as np
from numba import prange

from ..buffers import PoolBuffers, Selection, StoreBuffers
from ..layout import Layout
from .cells import Cells, cells_of, page_address, row_of, viewing
from .compile import helper, threaded_kernel
from .simd import memory
from .vector_math import Array

slots_of = viewing(lambda pool: (pool.data.numpy(), pool.slot_of.numpy()))
_misses_of = viewing(lambda misses: (misses.pages.numpy(), misses.counts.numpy()))


def fetch(store: StoreBuffers, pool: PoolBuffers, selection: Selection) -> None:
    cells = cells_of(store, selection.step)
    _fetch(store.layout, cells, *slots_of(pool), *_misses_of(selection.misses))


@threaded_kernel
def _fetch(
    threads: int,
    layout: Layout,
    cells: Cells,
    data: Array,
    slot_of: Array,
    missed: Array,
    counts: Array,
) -> None:
    for thread in prange(threads):
        for entry in range(counts.shape[0]):
            row = row_of(cells, entry)
            for head in range(counts.shape[1]):
                for index in range(thread, counts[entry, head], threads):
                    page = missed[entry, head, index]
                    if slot_of[row, head, page] >= 0:
                        source = page_address(layout, cells.table, row, head, page)
                        _copy(source, data[row, head, slot_of[row, head, page]])


@helper
def _copy(address: int, slot: Array) -> None:
    source = memory(address, np.uint8)
    for at in range(len(slot)):
        slot[at] = source[at]
