"""Misses are read straight from pinned RAM, so the host never learns which they were."""

import triton.language as tl

from ..buffers import PoolBuffers, Selection, StoreBuffers
from .common import page_address, pointer, read_entry, tuning
from .launch import entry

BLOCK = tl.constexpr(2048)  # int32 words in flight for each program
_PROGRAMS = 64  # for each pool: enough reads at once to cover the bus's latency


def fetch(store: StoreBuffers, pool: PoolBuffers, selection: Selection) -> None:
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
    count = tl.load(missed_counts + asked)
    while index < count:
        page = tl.load(missed + asked * most + index)
        slot = tl.load(slot_of + pool * groups * L.group_pages + page)
        if slot >= 0:
            source = pointer(page_address(table + row * groups * 2, head, page, True, L), tl.int32)
            target = pointer(data.to(tl.int64) + (pool * slots + slot) * L.page_bytes, tl.int32)
            for start in range(0, L.page_bytes // 4, BLOCK):
                word = start + tl.arange(0, BLOCK)
                inside = word < L.page_bytes // 4
                tl.store(target + word, tl.load(source + word, inside), inside)
        index += tl.num_programs(0)
