"""How a query's pages are found and split among threads, and how the splits' sums are merged."""

from typing import NamedTuple

import numpy as np

from ..layout import SCALE_BLOCK, Layout
from .cells import (
    Cells,
    page_address,
    query_cells,
    row_of,
)
from .codec import write_raw
from .compile import helper, inline
from .simd import (
    LANES,
    has_feature,
    item,
    keep_loops_rolled,
    load,
    memory,
    multiply_add,
    store,
)
from .vector_math import LOWEST, Array

_SPLIT_CELLS = 256  # the least that is worth a split of its own
AHEAD_CELLS = 32  # how far prefetching leads
_FAST_WORDS = has_feature("avx2")  # one instruction multiplies int16 and adds neighbours


class Pages(NamedTuple):
    chosen: Array
    boosts: Array
    chosen_counts: Array
    visible: Array
    data: Array
    slot_of: Array
    sampled_past: int  # a query with more cells attends to a sample; 0 if none does


class Source(NamedTuple):
    """One query's pages."""

    numbers: Array
    boosts: Array
    addresses: Array  # with the last repeated, for prefetching
    visible: Array  # its cells' flags, or empty when it sees them all
    row: int
    head: int
    integers: bool  # its int8 keys are multiplied by its rounded queries


@inline
def page_splits(layout: Layout, count: int, partials: Array) -> int:
    """Splits depend on the selection alone, so the number of threads never shows in the bits."""
    return min(-(-count * layout.page // _SPLIT_CELLS), partials.shape[3] - 1)


@helper
def source_of(
    layout: Layout, cells: Cells, pages: Pages, entry: int, head: int, token: int, addresses: Array
) -> Source:
    """A page's address is that of its slot, or else its own in RAM."""
    keep_loops_rolled()
    row, table = row_of(cells, entry), cells.table
    numbers = pages.chosen[entry, head, token, : pages.chosen_counts[entry, head, token]]
    slots, slot_of = np.int64(pages.data[row, head].ctypes.data), pages.slot_of[row, head]
    address = slots
    for index in range(len(numbers) + AHEAD_CELLS):
        if index < len(numbers):
            address = slots + item(slot_of, numbers[index]) * layout.page_bytes
            if address < slots:
                address = page_address(layout, table, row, head, numbers[index])
        addresses[index] = address
    visible = memory(0, np.uint8)[:0]
    if pages.visible.size:
        visible = pages.visible[entry, head % pages.visible.shape[1], token]
    sampled = 0 < pages.sampled_past < query_cells(cells, entry, token)
    integers = _FAST_WORDS and sampled and layout.width % SCALE_BLOCK == 0
    boosts = pages.boosts[entry, head, token]
    return Source(numbers, boosts, addresses, visible, row, head, integers)


@helper
def merge(
    layout: Layout, counts: Array, sinks: Array, partials: Array, out: int, codec: int
) -> None:
    """`out` is the address of [B, T, H * G, value_dim], in that codec."""
    keep_loops_rolled()
    batch, heads, tokens, _, members, _ = partials.shape
    width = layout.width
    sums = np.empty(width, np.float32)
    for entry, head, token, member in np.ndindex(batch, heads, tokens, members):
        parts = partials[entry, head, token]
        splits = page_splits(layout, counts[entry, head, token], partials) + 1
        peak = sink = sinks[head * members + member] if len(sinks) else LOWEST
        for split in range(splits):
            peak = max(peak, parts[split, member, width])
        mass = np.exp2(sink - peak)
        sums.fill(0)
        for split in range(splits):
            share = np.exp2(parts[split, member, width] - peak)
            mass += parts[split, member, width + 1] * share
            for at in range(0, width, LANES):
                store(
                    sums, at, multiply_add(load(parts, (split, member, at)), share, load(sums, at))
                )
        first = (((entry * tokens + token) * heads + head) * members + member) * layout.value_dim
        for at in range(layout.value_dim):
            write_raw(codec, out, first + at, sums[at] / mass)
