"""Misses are read straight from pinned RAM, so the host never learns which they were.

Nothing else would run while they cross the bus. So where each page has one reader, as in a step of
one token, the programs of `attend` fetch their own, and those that have none go ahead.
"""

import triton
import triton.language as tl

from ..buffers import PoolBuffers, Selection, StoreBuffers
from .common import page_address, pointer, read_entry, tuning
from .launch import entry
from .tiling import has_sole_readers

BLOCK = tl.constexpr(2048)  # int32 words in flight for each program
_PROGRAMS = 64  # for each pool: enough reads at once to cover the bus's latency
OWN, MISSED = tl.constexpr(16), tl.constexpr(64)  # pages of each kind that are compared at once


def fetch(store: StoreBuffers, pool: PoolBuffers, selection: Selection) -> None:
    if has_sole_readers(store, selection):
        return
    batch, heads, most = selection.misses.pages.shape
    _fetch[(min(most, _PROGRAMS), heads, batch)](
        selection.step.entries,
        store.table,
        pool.data,
        pool.slot_of,
        selection.misses.pages,
        selection.misses.counts,
        selection.step.entries.shape[1] - 2,
        most,
        store.table.shape[1],
        pool.data.shape[2],
        store.layout,
        **tuning(4),
    )


@entry()
def _fetch(
    entries: tl.tensor,
    table: tl.tensor,
    data: tl.tensor,
    slot_of: tl.tensor,
    missed: tl.tensor,
    missed_counts: tl.tensor,
    tokens: int,
    most: int,
    groups: int,
    slots: int,
    L: tl.constexpr,
) -> None:
    index, head, batch = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    row, _ = read_entry(entries, batch, tokens)
    asked, pool = batch * tl.num_programs(1) + head, row * tl.num_programs(1) + head
    slot_of += pool * groups * L.group_pages
    places = (
        table + row * groups * 2,
        head,
        slot_of,
        data.to(tl.int64) + pool * slots * L.page_bytes,
    )
    count = tl.load(missed_counts + asked)
    while index < count:
        page = tl.load(missed + asked * most + index)
        _copy_page(page, places, L)
        index += tl.num_programs(0)


@triton.jit
def fetch_own(
    missed: tl.tensor,
    misses: tl.tensor,
    chosen: tl.tensor,
    count: tl.tensor,
    first: tl.tensor,
    stride: tl.tensor,
    places: tl.tuple,
    L: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """Fetches those of a program's pages that were missed. It has runs of RUN among the `count`
    that were chosen: one at `first`, and then one every `stride`."""
    lane, done = tl.arange(0, OWN), 0
    while (first + done // RUN * stride < count) & (misses > 0):
        index = first + (done + lane) // RUN * stride + lane % RUN
        own = tl.load(chosen + index, index < count, -1)
        start, lanes = 0, 0  # a bit for each lane whose page was missed
        while start < misses:
            at = start + tl.arange(0, MISSED)
            same = own[:, None] == tl.load(missed + at, at < misses, -2)[None, :]
            lanes += tl.sum(tl.where(same, 1 << lane[:, None], 0))
            start += MISSED
        while lanes != 0:
            lowest = lanes & -lanes
            number = done + (tl.cast(lowest, tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
            _copy_page(tl.load(chosen + first + number // RUN * stride + number % RUN), places, L)
            lanes -= lowest
        done += OWN
    tl.debug_barrier()


@triton.jit
def _copy_page(page: tl.tensor, places: tl.tuple, L: tl.constexpr) -> None:
    """`places` are the row's table, the head, and its pool's `slot_of` and address."""
    table, head, slot_of, pool = places
    slot, address = tl.load(slot_of + page), page_address(table, head, page, True, L)
    if slot >= 0:
        source = pointer(address, tl.int32)
        target = pointer(pool + slot.to(tl.int64) * L.page_bytes, tl.int32)
        for start in range(0, L.page_bytes // 4, BLOCK):
            word = start + tl.arange(0, BLOCK)
            inside = word < L.page_bytes // 4
            tl.store(target + word, tl.load(source + word, inside), inside)
