"""The sketch scan: each page's mass, for the groups on the shortlist or for all of them."""

import numpy as np
from numba import prange

from ..buffers import Query, Selection, StoreBuffers
from ..layout import GROUP, Layout
from .cells import (
    HEAD_BLOCK,
    Cells,
    Rows,
    cells_of,
    digest_address,
    load_queries,
    queries_of,
    query_cells,
    row_of,
    sealed_groups,
)
from .code_sums import STRETCH
from .compile import helper, threaded_kernel
from .page_masses import weigh_pages
from .shortlist import Estimates, estimates_of, listed_groups, shortlist
from .simd import (
    keep_loops_rolled,
)
from .vector_math import aligned_zeros
from .window_mass import weigh_window


def scan(buffers: StoreBuffers, query: Query, selection: Selection) -> None:
    rule, estimates = selection.rule, estimates_of(selection.estimate)
    if buffers.table.shape[1] * GROUP <= rule.budget:
        return
    if buffers.layout.latent:
        from .scan_latent import scan_latent  # only then does it count among the kernels

        return scan_latent(buffers, query, selection)
    if selection.estimate.shortlist.shape[3]:
        shortlist(buffers, query, selection)
    sizes = rule.budget, rule.shortlist
    _scan(buffers.layout, cells_of(buffers, selection.step), *queries_of(query), *sizes, estimates)


@threaded_kernel
def _scan(
    threads: int,
    layout: Layout,
    cells: Cells,
    q: Rows,
    scale: float,
    softcap: float,
    budget: int,
    shortest: int,
    out: Estimates,
) -> None:
    for thread in prange(threads):
        share = np.int64(thread), threads
        _scan_share(share, layout, cells, q, scale, softcap, budget, shortest, out)


@helper
def _scan_share(
    share: tuple[int, int],
    layout: Layout,
    cells: Cells,
    q: Rows,
    scale: float,
    softcap: float,
    budget: int,
    shortest: int,
    out: Estimates,
) -> None:
    """Threads split each query's groups, so they are all busy whatever the number of heads."""
    keep_loops_rolled()
    thread, threads = share
    batch, heads, tokens, members, _ = out.scores.shape
    queries = aligned_zeros((-(-members // HEAD_BLOCK) * HEAD_BLOCK, layout.width))
    for entry, head, token in np.ndindex(batch, heads, tokens):
        count, scores = query_cells(cells, entry, token), out.scores[entry, head, token]
        if count <= budget:
            continue
        row = row_of(cells, entry)
        load_queries(q, scale, entry, head * members, token, (members, layout.head_dim), queries)
        if head % threads == thread:
            weigh_window(cells, row, head, count, queries, softcap, scores)
        sealed = sealed_groups(count)
        listed = listed_groups(shortest, sealed)
        start, end = listed * thread // threads, listed * (thread + 1) // threads
        groups, sketches = np.empty((2, end - start + 2 * STRETCH), np.int64)
        for at in range(len(groups)):
            index = min(start + at, listed - 1)
            groups[at] = index if listed == sealed else out.shortlist[entry, head, token, index]
            digest = digest_address(layout, cells.table, row, head, groups[at])
            sketches[at] = digest + layout.sketch_at
        weigh_pages(layout, groups[: end - start], sketches, queries, softcap, scores)
