"""The sketch scan for a latent, whose keys are shared by many query heads.

The ordinary scan rounds q * deviation anew for each group and head. Here a group's deviations go
into its codes, once for all heads, and a query is rounded once for a stretch of groups:

    q . (code * deviation)  =  (q * widest) . (code * step) * unit

`widest` is each channel's largest deviation in the stretch, and a step is a whole number. The
rounding moves a logit by about a tenth of what the two-bit codes do.
"""

from typing import NamedTuple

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
from .compile import helper, inline, threaded_kernel
from .dot import key_logits
from .half import from_half
from .page_masses import weigh_group
from .quads import load_quad
from .shortlist import estimates_of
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
    to_int8,
    total,
    view,
)
from .vector_math import Array, aligned_zeros, zeros
from .window_mass import weigh_window

_STEPS = 21  # the largest step, so a key is at most 63
_SPAN_QUADS = 48  # a third of a key of 576. Fewer round the query more finely, and are slower
_SPAN = 4 * _SPAN_QUADS  # channels in one integer sum, half of which meet in each int16
# The most that those levels of one sign may add up to, with room for rounding each one up.
_LEVEL_SUM = (2**15 - 1) // (3 * _STEPS) - _SPAN // 4
_TINY = np.float32(1e-30)


class _Stretch(NamedTuple):
    """What the scan keeps of LANES groups. Heads are padded to whole blocks."""

    sketches: Array  # int64 [2 * LANES]: their addresses, and those of this thread's next stretch
    widest: Array  # [width]
    per_widest: Array  # its reciprocal
    steps: Array  # int32 [LANES, width / 4]: a byte for each channel
    group_units: Array  # [LANES]
    floors: Array  # [LANES, width]: the key whose codes are all 0
    levels: Array  # int32 [heads, width / 4]: q * widest, in int8
    level_units: Array  # [heads, spans]
    offsets: Array  # [blocks, LANES * HEAD_BLOCK]: q . floor


def scan_latent(buffers: StoreBuffers, query: Query, selection: Selection) -> None:
    cells, scores = cells_of(buffers, selection.step), estimates_of(selection.estimate).scores
    rule = selection.rule
    _scan_latent(buffers.layout, cells, *queries_of(query), rule.budget, scores)


@threaded_kernel
def _scan_latent(
    threads: int,
    layout: Layout,
    cells: Cells,
    q: Rows,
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
    q: Rows,
    scale: float,
    softcap: float,
    budget: int,
    out: Array,
) -> None:
    """Threads take whole stretches in turn, so their number never shows in the bits."""
    (thread, threads), (batch, heads, tokens, members, _) = share, out.shape
    padded, width = -(-members // HEAD_BLOCK) * HEAD_BLOCK, layout.width
    queries, sums = aligned_zeros((padded, width)), aligned_zeros((padded, GROUP))
    keys, line = aligned_zeros((_SPAN_QUADS, GROUP)).view(np.int32), aligned_zeros((2 * LANES,))
    stretch = _Stretch(
        sketches=np.empty(2 * LANES, np.int64),
        widest=np.empty(width, np.float32),
        per_widest=np.empty(width, np.float32),
        steps=np.empty((LANES, width // 4), np.int32),
        group_units=np.empty(LANES, np.float32),
        floors=aligned_zeros((LANES, width)),
        levels=np.empty((padded, width // 4), np.int32),
        level_units=aligned_zeros((padded, -(-width // _SPAN))),
        offsets=aligned_zeros((padded // HEAD_BLOCK, LANES * HEAD_BLOCK)),
    )
    for entry, head, token in np.ndindex(batch, heads, tokens):
        count, scores = query_cells(cells, entry, token), out[entry, head, token]
        if count <= budget:
            continue
        row, sealed = row_of(cells, entry), sealed_groups(count)
        load_queries(q, scale, entry, head * members, token, (members, layout.head_dim), queries)
        if thread == threads - 1:
            weigh_window(cells, row, head, count, queries, softcap, scores)
        for first in range(thread * LANES, sealed, threads * LANES):
            for slot in range(2 * LANES):
                group = min(first + slot // LANES * threads * LANES + slot % LANES, sealed - 1)
                digest = digest_address(layout, cells.table, row, head, group)
                stretch.sketches[slot] = digest + layout.sketch_at
            _round_deviations(stretch)
            _round_queries(stretch, queries)
            for slot in range(min(LANES, sealed - first)):
                _multiply(stretch, slot, keys, sums)
                start = (first + slot) * layout.group_pages
                for block in range(0, members, HEAD_BLOCK):
                    offsets = load_quad(stretch.offsets, (block // HEAD_BLOCK, HEAD_BLOCK * slot))
                    terms, own = (stretch.group_units[slot], offsets), scores[block:]
                    weigh_group(layout, sums[block:], terms, softcap, line, own, start)


@inline
def _round_deviations(stretch: _Stretch) -> None:
    keep_loops_rolled()
    widest, per_widest, width = stretch.widest, stretch.per_widest, len(stretch.widest)
    for at in range(0, width, LANES):
        peak = zeros() + _TINY
        for slot in range(LANES):
            header = memory(stretch.sketches[slot], np.uint16)
            peak = larger(from_half(load(header, width + at)), peak)
        store(widest, at, peak)
        store(per_widest, at, splat(1, np.float32) / peak)
    for slot in range(LANES):
        header, peak = memory(stretch.sketches[slot], np.uint16), zeros() + _TINY
        for at in range(0, width, LANES):
            peak = larger(from_half(load(header, width + at)) * load(per_widest, at), peak)
        stretch.group_units[slot] = unit = largest(peak) / np.float32(_STEPS)
        for at in range(0, width, LANES):
            ratios = larger(from_half(load(header, width + at)) * load(per_widest, at), 0)
            steps = _store_bytes(stretch.steps, slot, at, ratios * (1 / unit))
            below = steps * load(widest, at) * (-1.5 * unit)
            store(stretch.floors, (slot, at), from_half(load(header, at)) + below)


@inline
def _round_queries(stretch: _Stretch, q: Array) -> None:
    """Each span gets the finest unit with which no level passes int8, and no sum int16."""
    keep_loops_rolled()
    widest, width = stretch.widest, len(stretch.widest)
    for block in range(0, len(q), HEAD_BLOCK):
        key_logits(q, block, stretch.floors, None, LANES, 0, stretch.offsets[block // HEAD_BLOCK])
    for head in range(len(q)):
        for first in range(0, width, _SPAN):
            sums = sizes = peak = zeros()
            for at in range(first, min(first + _SPAN, width), LANES):
                slopes = load(q, (head, at)) * load(widest, at)
                sums, sizes = sums + slopes, sizes + absolute(slopes)
                peak = larger(absolute(slopes), peak)
            one_sign = (_int16_totals(sizes) + absolute(_int16_totals(sums))) * 0.5
            unit = largest(larger(one_sign / _LEVEL_SUM, peak / 127)) + _TINY
            stretch.level_units[head, first // _SPAN] = unit
            for at in range(first, min(first + _SPAN, width), LANES):
                slopes = load(q, (head, at)) * load(widest, at)
                _store_bytes(stretch.levels, head, at, slopes * (1 / unit))


@inline
def _store_bytes(words: Array, row: int, channel: int, values: Vec) -> Vec:
    whole = rounded(values)
    store(words, (row, channel >> 2), view(to_int8(whole), np.int32))
    return whole


@inline
def _int16_totals(channels: Vec) -> Vec:
    """The total over the first two channels of every quad, and in other lanes over the last two."""
    pairs = evens(channels, channels) + odds(channels, channels)
    first, last = total(evens(pairs, pairs)) / 4, total(odds(pairs, pairs)) / 4
    return evens(splat(first, np.float32), splat(last, np.float32))


@inline
def _multiply(stretch: _Stretch, slot: int, keys: Array, out: Array) -> None:
    """Fills out[heads, GROUP] with (q * widest) . (code * step)."""
    keep_loops_rolled()
    quads, levels = stretch.steps.shape[1], stretch.levels
    for first in range(0, quads, _SPAN_QUADS):
        count = min(_SPAN_QUADS, quads - first)
        _decode(stretch, slot, first, count, keys)
        for head in range(0, len(out), HEAD_BLOCK):
            for cell in range(0, GROUP, LANES):
                a = b = c = d = view(splat(0, np.int32), np.int16)
                for quad in range(0, count, 4):
                    sums = _add_quad(keys, quad, cell, levels, head, first, (a, b, c, d))
                    sums = _add_quad(keys, quad + 1, cell, levels, head, first, sums)
                    sums = _add_quad(keys, quad + 2, cell, levels, head, first, sums)
                    a, b, c, d = _add_quad(keys, quad + 3, cell, levels, head, first, sums)
                _add_span(stretch.level_units, first, out, head, cell, a)
                _add_span(stretch.level_units, first, out, head + 1, cell, b)
                _add_span(stretch.level_units, first, out, head + 2, cell, c)
                _add_span(stretch.level_units, first, out, head + 3, cell, d)


@inline
def _decode(stretch: _Stretch, slot: int, first: int, count: int, keys: Array) -> None:
    """keys[quad, cell] gets the cell's four codes times their steps, a byte each."""
    codes_at = 4 * len(stretch.widest) + 4 * LANES * first
    words = memory(stretch.sketches[slot] + codes_at, np.int32)
    for quad in range(count):
        prefetch(stretch.sketches[slot + 1] + codes_at + 4 * LANES * quad)
        prefetch(stretch.sketches[slot + LANES] + LANES * (first + quad))  # its header
        line, steps = load(words, LANES * quad), broadcast(stretch.steps, (slot, first + quad))
        even, odd = view(steps & 0x00FF00FF, np.int16), view((steps >> 8) & 0x00FF00FF, np.int16)
        store(keys, (quad, 0), _times_steps(line, even, odd))
        store(keys, (quad, LANES), _times_steps(line >> 2, even, odd))
        store(keys, (quad, 2 * LANES), _times_steps(line >> 4, even, odd))
        store(keys, (quad, 3 * LANES), _times_steps(line >> 6, even, odd))


@inline
def _times_steps(codes: Vec, even: Vec, odd: Vec) -> Vec:
    """No processor multiplies bytes, so the even and the odd ones go through int16 apart."""
    low, high = view(codes & 0x00030003, np.int16), view(codes & 0x03000300, np.int16)
    return view(low * even + high * odd, np.int32)


@inline
def _add_quad(
    keys: Array, quad: int, cell: int, levels: Array, head: int, first: int, sums: tuple[Vec, ...]
) -> tuple[Vec, ...]:
    four = load(keys, (quad, cell))
    return (
        sums[0] + multiply_pairs(four, broadcast(levels, (head, first + quad))),
        sums[1] + multiply_pairs(four, broadcast(levels, (head + 1, first + quad))),
        sums[2] + multiply_pairs(four, broadcast(levels, (head + 2, first + quad))),
        sums[3] + multiply_pairs(four, broadcast(levels, (head + 3, first + quad))),
    )


@inline
def _add_span(units: Array, first: int, out: Array, head: int, cell: int, sums: Vec) -> None:
    unit = broadcast(units, (head, np.uint64(first) // np.uint64(_SPAN_QUADS)))
    earlier = load(out, (head, cell)) if first else zeros()
    store(out, (head, cell), multiply_add(convert(add_pairs(sums), np.float32), unit, earlier))
