"""The sketch scan: integer dot products on the packed codes, 64 multiplications at a time."""

import numpy as np
from numba import prange

from ..buffers import Query, Selection, StoreBuffers
from ..layout import GROUP, MINMAX, WINDOW, Layout
from .cells import (
    HEAD_BLOCK,
    Cells,
    Rows,
    cells_of,
    digest_address,
    load_queries,
    queries_of,
    query_cells,
    sealed_groups,
    viewing,
    window_address,
    window_cell,
)
from .codec import decode_raw
from .compile import helper, inline, threaded_kernel
from .dot import key_logits
from .half import from_half
from .simd import (
    LANES,
    Vec,
    absolute,
    add_pairs,
    broadcast,
    convert,
    evens,
    keep_loops_rolled,
    larger,
    largest,
    load,
    memory,
    multiply_add,
    multiply_pairs,
    odds,
    prefetch,
    rounded,
    splat,
    store,
    store_totals,
    to_int8,
    total,
    view,
)
from .vector_math import LOWEST, Array, capped, exp2, first_lanes, log2, zeros

_STRETCH = 16  # groups whose scores are finished together, as whole vectors
_INT16_CHANNELS = 128  # how many channels' products int16 pairs can sum: 64 * 3 * 127 < 2^15


_scores_of = viewing(lambda estimate: estimate.scores.numpy())


def scan(buffers: StoreBuffers, query: Query, selection: Selection) -> None:
    if buffers.capacity > selection.rule.budget:
        scores = _scores_of(selection.estimate)
        _scan(buffers.layout, cells_of(buffers), *queries_of(query), selection.rule.budget, scores)


@threaded_kernel
def _scan(
    threads: int,
    layout: Layout,
    cells: Cells,
    q: Rows,
    scale: float,
    softcap: float,
    budget: int,
    scores: Array,
) -> None:
    for thread in prange(threads):
        _scan_share(np.int64(thread), threads, layout, cells, q, scale, softcap, budget, scores)


@helper
def _scan_share(
    thread: int,
    threads: int,
    layout: Layout,
    cells: Cells,
    q: Rows,
    scale: float,
    softcap: float,
    budget: int,
    scores: Array,
) -> None:
    """Threads split the context, so they are all busy whatever the number of heads."""
    keep_loops_rolled()
    batch, heads, tokens, group_heads, _ = scores.shape
    padded = -(-group_heads // HEAD_BLOCK) * HEAD_BLOCK
    queries = np.zeros((heads, padded, layout.width), np.float32)
    rows = np.empty((LANES, layout.width), np.float32)
    levels = np.zeros((HEAD_BLOCK, layout.width), np.int8)
    lines = np.zeros((2, HEAD_BLOCK), np.float32)
    logits = np.zeros((padded, WINDOW), np.float32)
    peaks = np.zeros((heads, padded, _STRETCH * layout.group_pages + LANES), np.float32)
    masses = np.ones_like(peaks)
    for row in range(batch):
        for token in range(tokens):
            count = query_cells(cells, row, token, tokens)
            if count <= budget:
                continue
            for head in range(heads):
                shape = group_heads, layout.head_dim
                load_queries(q, scale, row, head * group_heads, token, shape, queries[head])
            for head in range(thread, heads, threads):
                out = scores[row, head, token]
                _weigh_window(cells, row, head, count, queries[head], softcap, rows, logits, out)
            groups = sealed_groups(count)
            start, end = groups * thread // threads, groups * (thread + 1) // threads
            for first in range(start, end, _STRETCH):
                span = first, min(first + _STRETCH, end), end
                work = rows, levels, lines, logits, peaks, masses
                _weigh_groups(layout, cells.table, row, span, queries, group_heads, softcap, work)
                _finish(layout, span, peaks, masses, scores, row, token)


@inline
def _weigh_groups(
    layout: Layout,
    table: Array,
    row: int,
    span: tuple[int, int, int],
    queries: Array,
    group_heads: int,
    softcap: float,
    work: tuple[Array, ...],
) -> None:
    """A page's mass is masses * 2^peaks. Heads are innermost, as they are in memory."""
    keep_loops_rolled()
    rows, levels, lines, logits, peaks, masses = work
    first, last, end = span
    for group in range(first, last):
        column = (group - first) * layout.group_pages
        for head in range(len(queries)):
            sketch = digest_address(layout, table, row, head, group) + layout.sketch_at
            ahead = digest_address(layout, table, row, head, min(group + 1, end - 1))
            for block in range(0, group_heads, HEAD_BLOCK):
                members = range(block, min(block + HEAD_BLOCK, group_heads))
                if layout.sketch == MINMAX:
                    for member in members:
                        _bound(layout, sketch, queries[head, member], peaks[head, member], column)
                    continue
                _quantise(sketch, queries[head, block:], rows, levels, lines)
                _sketched_logits(sketch, ahead + layout.sketch_at, levels, lines, logits)
                for member in members:
                    at = head, member, column
                    _weigh_pages(layout, logits, member - block, softcap, peaks, masses, at)
    if layout.sketch == MINMAX:
        flat = memory(np.int64(peaks.ctypes.data), np.float32)
        for at in range(0, peaks.size, LANES):
            store(flat, at, capped(load(flat, at), softcap))


@inline
def _quantise(sketch: int, q: Array, slopes: Array, levels: Array, lines: Array) -> None:
    """Rounds q * deviation to int8 levels, for HEAD_BLOCK heads.

    A logit is then lines[0] * (levels . codes) + lines[1].
    """
    header, width = memory(sketch, np.uint16), q.shape[1]
    for member in range(HEAD_BLOCK):
        peak = splat(1e-30, np.float32)
        for at in range(0, width, LANES):
            slope = load(q, (member, at)) * from_half(load(header, width + at))
            store(slopes, (member, at), slope)
            peak = larger(absolute(slope), peak)
        lines[0, member] = largest(peak) * np.float32(1 / 127)
    for member in range(HEAD_BLOCK):
        centre, level_sum, per_unit = zeros(), zeros(), np.float32(1) / lines[0, member]
        for at in range(0, width, LANES):
            level = rounded(load(slopes, (member, at)) * per_unit)
            store(levels, (member, at), to_int8(level))
            level_sum = level_sum + level
            centre = multiply_add(load(q, (member, at)), from_half(load(header, at)), centre)
        lines[1, member] = total(
            multiply_add(level_sum, np.float32(-1.5) * lines[0, member], centre)
        )


@inline
def _sketched_logits(sketch: int, ahead: int, levels: Array, lines: Array, logits: Array) -> None:
    """logits[i, :GROUP] for HEAD_BLOCK heads. Each lane is a cell, and holds four channels."""
    width = levels.shape[1]
    words = memory(sketch + 4 * width, np.int32)
    quads, stride = memory(np.int64(levels.ctypes.data), np.int32), width >> 2
    for start in range(0, width, _INT16_CHANNELS):
        for cell in range(0, GROUP, LANES):
            a = b = c = d = view(zeros(), np.int16)
            for chunk in range(start >> 4, min(start + _INT16_CHANNELS, width) >> 4):
                packed = load(words, chunk * GROUP + cell)
                prefetch(ahead + 4 * (width + chunk * GROUP + cell))
                for quad in range(4 * chunk, 4 * chunk + 4):
                    codes, packed = packed & 0x03030303, packed >> 2
                    a = a + multiply_pairs(codes, broadcast(quads, quad))
                    b = b + multiply_pairs(codes, broadcast(quads, stride + quad))
                    c = c + multiply_pairs(codes, broadcast(quads, 2 * stride + quad))
                    d = d + multiply_pairs(codes, broadcast(quads, 3 * stride + quad))
            _accumulate(logits, 0, cell, a, lines, start)
            _accumulate(logits, 1, cell, b, lines, start)
            _accumulate(logits, 2, cell, c, lines, start)
            _accumulate(logits, 3, cell, d, lines, start)
    for at in range(0, 4 * width, 64):
        prefetch(ahead + at)


@inline
def _accumulate(
    logits: Array, member: int, cell: int, pairs: Vec, lines: Array, start: int
) -> None:
    base = load(logits, (member, cell)) if start else broadcast(lines, (1, member))
    dots = convert(add_pairs(pairs), np.float32)
    store(logits, (member, cell), multiply_add(dots, broadcast(lines, (0, member)), base))


@inline
def _weigh_pages(
    layout: Layout,
    logits: Array,
    member: int,
    softcap: float,
    peaks: Array,
    masses: Array,
    at: tuple[int, int, int],
) -> None:
    """Writes one group's pages from `at` on. What it writes past them, the next group replaces."""
    if softcap:
        for cell in range(0, GROUP, LANES):
            store(logits, (member, cell), capped(load(logits, (member, cell)), softcap))
    a, b = load(logits, (member, 0)), load(logits, (member, LANES))
    c, d = load(logits, (member, 2 * LANES)), load(logits, (member, 3 * LANES))
    peak = splat(largest(larger(larger(a, b), larger(c, d))), np.float32)
    a, b, c, d = exp2(a - peak), exp2(b - peak), exp2(c - peak), exp2(d - peak)
    store(peaks, at, peak)
    if layout.page == LANES:
        store_totals(masses, at, (a, b, c, d))
        return
    a, b = _neighbour_sums(a, b), _neighbour_sums(c, d)
    sums, cells = _neighbour_sums(a, b), 4
    while cells < layout.page:
        sums, cells = _neighbour_sums(sums, sums), 2 * cells
    store(masses, at, sums)


@inline
def _neighbour_sums(a: Vec, b: Vec) -> Vec:
    return evens(a, b) + odds(a, b)


@inline
def _bound(layout: Layout, sketch: int, q: Array, peaks: Array, column: int) -> None:
    box, width = memory(sketch, np.uint16), layout.width
    for page in range(layout.group_pages):
        bound = zeros()
        for at in range(0, width, LANES):
            low = from_half(load(box, 2 * page * width + at))
            high = from_half(load(box, (2 * page + 1) * width + at))
            bound = bound + larger(low * load(q, at), high * load(q, at))
        peaks[column + page] = total(bound)


@inline
def _finish(
    layout: Layout,
    span: tuple[int, int, int],
    peaks: Array,
    masses: Array,
    scores: Array,
    row: int,
    token: int,
) -> None:
    first, pages = span[0] * layout.group_pages, (span[1] - span[0]) * layout.group_pages
    for head in range(scores.shape[1]):
        for member in range(scores.shape[3]):
            peak, mass = peaks[head, member], masses[head, member]
            for at in range(0, pages, LANES):
                store(peak, at, load(peak, at) + log2(load(mass, at)))
            out = scores[row, head, token, member, first:]
            for at in range(0, pages - LANES + 1, LANES):
                store(out, at, load(peak, at))
            for at in range(pages - pages % LANES, pages):
                out[at] = peak[at]


@inline
def _weigh_window(
    cells: Cells,
    row: int,
    head: int,
    count: int,
    q: Array,
    softcap: float,
    keys: Array,
    logits: Array,
    out: Array,
) -> None:
    groups = sealed_groups(count)
    size = count - groups * GROUP
    for first in range(0, size, LANES):
        tile = min(LANES, size - first)
        for i in range(tile):
            address = window_address(cells, row, head, 0, window_cell(first + i, groups))
            decode_raw(cells.window_codec, address, keys, i)
        for block in range(0, len(q), HEAD_BLOCK):
            key_logits(q, block, keys, tile, logits, first)
    for member in range(len(out)):
        top, mass = splat(LOWEST, np.float32), zeros()
        for at in range(0, size, LANES):
            part = first_lanes(capped(load(logits, (member, at)), softcap), size - at)
            store(logits, (member, at), part)
            top = larger(part, top)
        for at in range(0, size, LANES):
            mass = mass + exp2(load(logits, (member, at)) - largest(top))
        out[member, -1] = largest(top) + np.log2(total(mass))
