"""The sketch scan: each page's mass."""

import numpy as np
from numba import prange

from ..buffers import Query, Selection, StoreBuffers
from ..layout import GROUP, Layout
from .cells import (
    HEAD_BLOCK,
    Cells,
    Strided,
    cells_of,
    digest_address,
    load_queries,
    queries_of,
    query_cells,
    row_of,
    sealed_groups,
    viewing,
)
from .compile import helper, threaded_kernel
from .page_masses import STRETCH, weigh_pages
from .simd import keep_loops_rolled
from .vector_math import Array, aligned_zeros
from .window_mass import weigh_window

_scores_of = viewing(lambda estimate: estimate.scores.numpy())


def scan(buffers: StoreBuffers, query: Query, selection: Selection) -> None:
    budget, scores = selection.rule.budget, _scores_of(selection.estimate)
    if buffers.table.shape[1] * GROUP > budget:
        cells = cells_of(buffers, selection.step)
        _scan(buffers.layout, cells, *queries_of(query), budget, scores)


@threaded_kernel
def _scan(
    threads: int,
    layout: Layout,
    cells: Cells,
    q: Strided,
    scale: float,
    softcap: float,
    budget: int,
    out: Array,
) -> None:
    for thread in prange(threads):
        share = np.int64(thread), threads
        _scan_share(share, layout, cells, q, scale, softcap, budget, out)


@helper
def _scan_share(
    share: tuple[int, int],
    layout: Layout,
    cells: Cells,
    q: Strided,
    scale: float,
    softcap: float,
    budget: int,
    out: Array,
) -> None:
    """Threads split each query's groups, so they are all busy whatever the number of heads."""
    keep_loops_rolled()
    thread, threads = share
    batch, heads, tokens, members, _ = out.shape
    queries = aligned_zeros((-(-members // HEAD_BLOCK) * HEAD_BLOCK, layout.width))
    for entry, head, token in np.ndindex(batch, heads, tokens):
        count, scores = query_cells(cells, entry, token), out[entry, head, token]
        if count <= budget:
            continue
        row = row_of(cells, entry)
        load_queries(q, scale, entry, head * members, token, (members, layout.head_dim), queries)
        if head % threads == thread:
            weigh_window(cells, row, head, count, queries, softcap, scores)
        sealed = sealed_groups(count)
        start, end = sealed * thread // threads, sealed * (thread + 1) // threads
        sketches = np.empty(end - start + STRETCH, np.int64)
        for at in range(len(sketches)):
            digest = digest_address(layout, cells.table, row, head, min(start + at, sealed - 1))
            sketches[at] = digest + layout.sketch_at
        weigh_pages(layout, start, sketches, queries, softcap, scores)
