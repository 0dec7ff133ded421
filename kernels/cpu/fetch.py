import numpy as np
from numba import prange

from ..buffers import PoolBuffers, Selection, StoreBuffers
from ..layout import Layout
from .cells import cells_of, page_address, viewing
from .compile import helper, threaded_kernel
from .simd import memory
from .vector_math import Array

slots_of = viewing(lambda pool: (pool.data.numpy(), pool.slot_of.numpy()))
_misses_of = viewing(lambda misses: (misses.pages.numpy(), misses.counts.numpy()))


def fetch(store: StoreBuffers, pool: PoolBuffers, selection: Selection) -> None:
    _fetch(store.layout, cells_of(store).table, *slots_of(pool), *_misses_of(selection.misses))


@threaded_kernel
def _fetch(
    threads: int,
    layout: Layout,
    table: Array,
    data: Array,
    slot_of: Array,
    missed: Array,
    counts: Array,
) -> None:
    for thread in prange(threads):
        for row in range(counts.shape[0]):
            for head in range(counts.shape[1]):
                for index in range(thread, counts[row, head], threads):
                    page = missed[row, head, index]
                    if slot_of[row, head, page] >= 0:
                        source = page_address(layout, table, row, head, page)
                        _copy(source, data[row, head, slot_of[row, head, page]])


@helper
def _copy(address: int, slot: Array) -> None:
    source = memory(address, np.uint8)
    for at in range(len(slot)):
        slot[at] = source[at]
