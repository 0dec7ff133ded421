"""The sketch scan for tiles: a panel of sampled queries against each group's sketched keys."""

from math import gcd
from typing import NamedTuple

import numpy as np
from numba import prange
from torch import Tensor

from ..buffers import StoreBuffers
from ..layout import CODED_BLOCK, GROUP, LOW_BITS, WHOLE_CODES, Layout
from ..tiles import BAND, PANEL, Samples, Tiles
from .cells import digest_address
from .code_sums import MAX_QUADS
from .compile import borrowing, helper, inline, threaded_kernel
from .half import from_half
from .panels import (
    ROUNDER,
    multiply_codes,
    take_task,
)
from .plan import Plan, blank_plan, plans_differ, read_plan
from .rotation import rotate_lanes
from .simd import (
    LANES,
    Vec,
    absolute,
    broadcast,
    convert,
    item,
    larger,
    load,
    memory,
    multiply_add,
    prefetch,
    splat,
    store,
    total,
    view,
)
from .sketch import read_cell_scales
from .vector_math import LOWEST, Array, aligned_zeros, capped, exp2, log2, zeros


class _Weighing(NamedTuple):
    table: Array
    bounds: Array
    samples: Array
    raw_scores: Array
    weights: Array
    row: int
    softcap: float


class _Panel(NamedTuple):
    """PANEL samples, of one tile or of several, and the group that they are scanning."""

    q: Array  # [width, PANEL]
    logits: Array  # [GROUP, PANEL]
    codes: Array  # int32 [terms / 4, GROUP]: four of a cell's codes, or of their low bits, in bytes
    mean: Array  # [width]
    scales: Array  # [GROUP]
    slopes: Array  # [terms, LANES]: scratch
    levels: Array  # int32 [terms / 4, PANEL]: the samples under its plan, rotated and in int8
    units: Array  # [PANEL]: what a level of 1 stands for
    middles: Array  # [PANEL]: the sum that codes of 1.5 and low bits of 0.5 would give


def weigh_tiles(buffers: StoreBuffers, tiles: Tiles, samples: Samples) -> Tensor:
    weights = samples.q.new_zeros(*samples.q.shape[:2], tiles.pages)
    call = _Weighing(
        table=buffers.table.numpy(),
        bounds=tiles.bounds.numpy(),
        samples=samples.q.numpy(),
        raw_scores=samples.raw_scores.contiguous().numpy(),
        weights=weights.numpy(),
        row=tiles.row,
        softcap=samples.softcap,
    )
    together = PANEL // gcd(samples.q.shape[2], PANEL)  # tiles whose samples fill whole panels
    _weigh_tiles(buffers.layout, call, together, np.zeros(1, np.int64))
    return weights


@threaded_kernel
def _weigh_tiles(
    threads: int, layout: Layout, call: _Weighing, together: int, taken: Array
) -> None:
    for _ in prange(threads):
        _weigh_share(layout, call, together, taken)


@helper
def _weigh_share(layout: Layout, call: _Weighing, together: int, taken: Array) -> None:
    heads, tiles, samples, width = call.samples.shape
    panel = _Panel(
        q=aligned_zeros((width, PANEL)),
        logits=aligned_zeros((GROUP, PANEL)),
        codes=aligned_zeros((layout.coded // 2, GROUP)).view(np.int32),
        mean=aligned_zeros((1, width))[0],
        scales=aligned_zeros((1, GROUP))[0],
        slopes=aligned_zeros((2 * layout.coded, LANES)),
        levels=aligned_zeros((layout.coded // 2, PANEL)).view(np.int32),
        units=aligned_zeros((1, PANEL))[0],
        middles=aligned_zeros((1, PANEL))[0],
    )
    scores = np.empty((PANEL // BAND, call.weights.shape[2], BAND), np.float32)
    while True:
        part, head = divmod(take_task(taken), heads)
        if part * together >= tiles:
            return
        last = min((part + 1) * together, tiles) - 1
        groups = call.bounds[last, 2] // layout.group_pages
        for first in range(part * together * samples, (last + 1) * samples, PANEL):
            lanes = min((last + 1) * samples - first, PANEL)
            for lane in range(lanes):
                tile, sample = divmod(first + lane, samples)
                for channel in range(width):
                    panel.q[channel, lane] = call.samples[head, tile, sample, channel]
            _scan(layout, call, panel, head, groups, scores[: lanes // BAND])
            for band in range(lanes // BAND):
                tile, sample = divmod(first + band * BAND, samples)
                own = scores[band, : call.bounds[tile, 2]]
                raw_scores = load(call.raw_scores, (head, tile, sample))
                _add_shares(own, raw_scores, samples, call.weights[head, tile])


@helper
def _scan(
    layout: Layout, call: _Weighing, panel: _Panel, head: int, groups: int, scores: Array
) -> None:
    """Fills scores [bands, pages, BAND] with log2 of the mass of so many groups' pages."""
    plan, planned, terms = blank_plan(layout), 0, 0  # `planned` is the sketch that had this plan
    for group in range(groups):
        sketch = digest_address(layout, call.table, call.row, head, group) + layout.sketch_at
        ahead = digest_address(layout, call.table, call.row, head, min(group + 1, groups - 1))
        for at in range(layout.sketch_at, layout.digest_bytes, 64):
            prefetch(ahead + at)
        if not group or plans_differ(layout, sketch, planned):
            terms = read_plan(layout, planned := sketch, plan)
            _round_samples(layout, plan, terms, panel, len(scores) * BAND)
        _unpack(layout, sketch, terms, panel)
        _score_pages(layout, terms, panel, call.softcap, scores, group * layout.group_pages)


@inline
def _score_pages(
    layout: Layout, terms: int, panel: _Panel, softcap: float, scores: Array, first: int
) -> None:
    """Multiplies the codes as they are by int8 levels, as decoding's scan does."""
    logits, quads, lanes = panel.logits, terms // 4, len(scores) * BAND
    for quad in range(0, quads, MAX_QUADS):
        codes, levels = panel.codes[quad:], panel.levels[quad:]
        multiply_codes(
            logits, codes, (1, GROUP), levels, min(quads - quad, MAX_QUADS), not quad, lanes
        )
    for lane in range(0, lanes, LANES):
        unit, middle = load(panel.units, lane), load(panel.middles, lane)
        for cell in range(GROUP):
            centred = load(logits, (cell, lane)) - middle
            store(logits, (cell, lane), centred * broadcast(panel.scales, cell))
        offset = _mean_logits(panel, lane)
        if softcap:
            for cell in range(GROUP):
                logit = multiply_add(load(logits, (cell, lane)), unit, offset)
                store(logits, (cell, lane), capped(logit, softcap))
            unit, offset = zeros() + 1, zeros()
        for page in range(layout.group_pages):
            peak, mass = _rough_mass(logits, page * layout.page, layout.page, lane, unit * 2**23)
            score = multiply_add(peak, unit, offset) + log2(mass)
            store(scores, (lane // BAND, first + page, 0), score)


@inline
def _unpack(layout: Layout, sketch: int, terms: int, panel: _Panel) -> None:
    header, words = memory(sketch, np.uint16), memory(sketch + layout.sketch_codes_at, np.int32)
    for at in range(0, layout.width, LANES):
        store(panel.mean, at, from_half(load(header, at)))
    for at in range(0, GROUP, LANES):
        store(panel.scales, at, read_cell_scales(layout, sketch, at))
    for quad in range(terms // 4):
        low = 4 * quad >= layout.coded
        line = load(words, LANES * (quad - low * layout.coded // 4))
        mask = LOW_BITS if low else WHOLE_CODES
        store(panel.codes, (quad, 0), line & mask)
        store(panel.codes, (quad, LANES), (line >> 2) & mask)
        store(panel.codes, (quad, 2 * LANES), (line >> 4) & mask)
        store(panel.codes, (quad, 3 * LANES), (line >> 6) & mask)


@inline
def _mean_logits(panel: _Panel, lane: int) -> Vec:
    q, mean = panel.q, panel.mean
    a = b = c = d = zeros()
    for at in range(0, len(q), 4):
        a = multiply_add(load(q, (at, lane)), broadcast(mean, at), a)
        b = multiply_add(load(q, (at + 1, lane)), broadcast(mean, at + 1), b)
        c = multiply_add(load(q, (at + 2, lane)), broadcast(mean, at + 2), c)
        d = multiply_add(load(q, (at + 3, lane)), broadcast(mean, at + 3), d)
    return (a + b) + (c + d)


@borrowing
def _round_samples(layout: Layout, plan: Plan, terms: int, panel: _Panel, lanes: int) -> None:
    """Fills the levels, units and middles."""
    slopes = panel.slopes[:terms]
    for lane in range(0, lanes, LANES):
        for code in range(layout.coded):
            channel, low = item(plan.channels, code), zeros()
            slope = load(panel.q, (channel, lane)) * broadcast(plan.gains, code)
            if item(plan.twin_gains, code):
                twin = load(panel.q, (channel + CODED_BLOCK, lane))
                low = twin * broadcast(plan.twin_gains, code) * 2 - slope
            store(slopes, (code, 0), slope)
            store(panel.slopes, (layout.coded + code, 0), low)
        rotate_lanes(layout, slopes)
        peak, sums = zeros() + 1e-30, zeros()
        for at in range(0, len(slopes), 2):
            peak = larger(
                larger(absolute(load(slopes, (at, 0))), absolute(load(slopes, (at + 1, 0)))), peak
            )
        per_unit = splat(127, np.float32) / peak
        for quad in range(len(slopes) // 4):
            word, middle = splat(0, np.int32), 1.5 if 4 * quad < layout.coded else 0.5
            for byte in range(4):
                biased = multiply_add(load(slopes, (4 * quad + byte, 0)), per_unit, ROUNDER)
                word = word | (view(biased, np.int32) & 0xFF) << 8 * byte
                sums = multiply_add(biased - ROUNDER, middle, sums)
            store(panel.levels, (quad, lane), word)
        store(panel.units, lane, peak * (1 / 127))
        store(panel.middles, lane, sums)


@inline
def _rough_mass(logits: Array, first: int, cells: int, lane: int, slope: Vec) -> tuple[Vec, Vec]:
    """A page's peak, and its mass over the peak's. `slope` is 2^23 times a logit's unit."""
    peak, mass = splat(LOWEST, np.float32), zeros()
    for cell in range(first, first + cells, 4):
        a, b = load(logits, (cell, lane)), load(logits, (cell + 1, lane))
        c, d = load(logits, (cell + 2, lane)), load(logits, (cell + 3, lane))
        peak = larger(larger(larger(a, b), larger(c, d)), peak)
    for cell in range(first, first + cells, 2):
        a, b = load(logits, (cell, lane)) - peak, load(logits, (cell + 1, lane)) - peak
        mass = mass + (_rough_exp2(a, slope) + _rough_exp2(b, slope))
    return peak, mass


@inline
def _rough_exp2(x: Vec, slope: Vec) -> Vec:
    """Within 3%: a float's bits are nearly a linear function of its logarithm."""
    bits = larger(multiply_add(x, slope, (127 - 0.043) * 2**23), 2**23)
    return view(convert(bits, np.int32), np.float32)


@inline
def _add_shares(scores: Array, raw_scores: Vec, samples: int, weights: Array) -> None:
    """Each sample's softmax over its pages and its raw cells, averaged into `weights`."""
    peak = larger(raw_scores, LOWEST)
    for page in range(len(scores)):
        peak = larger(load(scores, (page, 0)), peak)
    mass = exp2(raw_scores - peak)
    for page in range(len(scores)):
        store(scores, (page, 0), exp2(load(scores, (page, 0)) - peak))
        mass = mass + load(scores, (page, 0))
    share = splat(1 / samples, np.float32) / larger(mass, 1.0)
    for page in range(len(scores)):
        weights[page] += total(load(scores, (page, 0)) * share)
