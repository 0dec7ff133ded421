"""The sketch scan for tiles: a panel of sampled queries against each group's sketched keys."""

from math import gcd
from typing import NamedTuple

import numpy as np
from numba import prange
from torch import Tensor

from ..buffers import StoreBuffers
from ..layout import GROUP, Layout
from ..rule import MAX_QUADS
from ..tiles import BAND, PANEL, Samples, Tiles
from .cells import digest_address
from .compile import borrowing, helper, inline, threaded_kernel
from .half import from_half
from .panels import (
    ROUNDER,
    multiply_codes,
    take_task,
)
from .simd import (
    LANES,
    Vec,
    absolute,
    broadcast,
    convert,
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
from .vector_math import LOWEST, Array, aligned_zeros, capped, exp2, log2, zeros

_UNLISTED = np.empty((0, 0, 0), np.int32)


class _Call(NamedTuple):
    table: Array
    bounds: Array
    samples: Array
    raw_scores: Array
    listed: Array
    weights: Array
    row: int
    softcap: float


class _Panel(NamedTuple):
    """PANEL samples, of one tile or of several, and the group that they are scanning."""

    q: Array  # [width, PANEL]
    logits: Array  # [GROUP, PANEL]
    codes: Array  # int32 [width / 4, GROUP]: a quad of a cell's codes, in bytes
    steps: Array  # [2, width]: the key that code 0 stands for, and what each further code adds
    levels: Array  # int32 [width / 4, PANEL]: four int8 that follow q * the step
    lines: Array  # [2, PANEL]: the unit and the offset that make a logit of an integer sum


def weigh_tiles(
    buffers: StoreBuffers, tiles: Tiles, samples: Samples, listed: Tensor | None
) -> Tensor:
    layout = buffers.layout
    pages = tiles.pages if listed is None else listed.shape[2] * layout.group_pages
    weights = samples.q.new_zeros(*samples.q.shape[:2], pages)
    call = _Call(
        table=buffers.table.numpy(),
        bounds=tiles.bounds.numpy(),
        samples=samples.q.numpy(),
        raw_scores=samples.raw_scores.contiguous().numpy(),
        listed=_UNLISTED if listed is None else listed.numpy(),
        weights=weights.numpy(),
        row=tiles.row,
        softcap=samples.softcap,
    )
    together = PANEL // gcd(samples.q.shape[2], PANEL)  # tiles whose samples fill whole panels
    _weigh_tiles(layout, call, together, np.zeros(1, np.int64))
    return weights


@threaded_kernel
def _weigh_tiles(threads: int, layout: Layout, call: _Call, together: int, taken: Array) -> None:
    for _ in prange(threads):
        _weigh_share(layout, call, together, taken)


@helper
def _weigh_share(layout: Layout, call: _Call, together: int, taken: Array) -> None:
    heads, tiles, samples, width = call.samples.shape
    panel = _Panel(
        q=aligned_zeros((width, PANEL)),
        logits=aligned_zeros((GROUP, PANEL)),
        codes=aligned_zeros((width // 4, GROUP)).view(np.int32),
        steps=aligned_zeros((2, width)),
        levels=aligned_zeros((width // 4, PANEL)).view(np.int32),
        lines=aligned_zeros((2, PANEL)),
    )
    scores = np.empty((PANEL // BAND, call.weights.shape[2], BAND), np.float32)
    groups = np.empty(call.weights.shape[2] // layout.group_pages, np.int32)
    while True:
        part, head = divmod(take_task(taken), heads)
        if part * together >= tiles:
            return
        last = min((part + 1) * together, tiles) - 1
        for slot in range(len(groups)):
            groups[slot] = call.listed[head, last, slot] if call.listed.size else slot
        scanned = groups[: _stored(layout, call, groups, last)]
        for first in range(part * together * samples, (last + 1) * samples, PANEL):
            lanes = min((last + 1) * samples - first, PANEL)
            for lane in range(lanes):
                tile, sample = divmod(first + lane, samples)
                for channel in range(width):
                    panel.q[channel, lane] = call.samples[head, tile, sample, channel]
            _scan(layout, call, panel, head, scanned, scores[: lanes // BAND])
            for band in range(lanes // BAND):
                tile, sample = divmod(first + band * BAND, samples)
                own = scores[band, : _stored(layout, call, groups, tile) * layout.group_pages]
                raw_scores = load(call.raw_scores, (head, tile, sample))
                _add_shares(own, raw_scores, samples, call.weights[head, tile])


@inline
def _stored(layout: Layout, call: _Call, groups: Array, tile: int) -> int:
    """How many of these ascending groups hold the tile's stored pages."""
    count = len(groups)
    while count and groups[count - 1] * layout.group_pages >= call.bounds[tile, 2]:
        count -= 1
    return count


@borrowing
def _scan(
    layout: Layout, call: _Call, panel: _Panel, head: int, groups: Array, scores: Array
) -> None:
    """Fills scores [bands, pages, BAND] with log2 of the mass of these groups' pages."""
    for slot, group in enumerate(groups):
        sketch = digest_address(layout, call.table, call.row, head, group) + layout.sketch_at
        following = groups[min(slot + 1, len(groups) - 1)]
        ahead = digest_address(layout, call.table, call.row, head, following)
        for at in range(layout.sketch_at, layout.digest_bytes, 64):
            prefetch(ahead + at)
        _score_pages(layout, sketch, panel, call.softcap, scores, slot * layout.group_pages)


@inline
def _score_pages(
    layout: Layout, sketch: int, panel: _Panel, softcap: float, scores: Array, first: int
) -> None:
    """Multiplies the codes as they are by int8 levels, as decoding's scan does."""
    _unpack(layout, sketch, panel)
    lines, logits, quads, lanes = panel.lines, panel.logits, layout.width // 4, len(scores) * BAND
    for lane in range(0, lanes, LANES):
        unit, offset = _round_slopes(panel, lane)
        store(lines, (0, lane), unit)
        store(lines, (1, lane), offset)
    for quad in range(0, quads, MAX_QUADS):
        codes, levels, depth = panel.codes[quad:], panel.levels[quad:], min(quads - quad, MAX_QUADS)
        multiply_codes(logits, codes, (1, GROUP), levels, depth, not quad, lanes)
    for lane in range(0, lanes, LANES):
        unit, offset = load(lines, (0, lane)), load(lines, (1, lane))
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
def _unpack(layout: Layout, sketch: int, panel: _Panel) -> None:
    header, words = memory(sketch, np.uint16), memory(sketch + 4 * layout.width, np.int32)
    for at in range(0, layout.width, LANES):
        deviation = from_half(load(header, layout.width + at))
        store(panel.steps, (0, at), multiply_add(deviation, -1.5, from_half(load(header, at))))
        store(panel.steps, (1, at), deviation)
    for quad in range(len(panel.codes)):
        line = load(words, quad * LANES)
        store(panel.codes, (quad, 0), line & 0x03030303)
        store(panel.codes, (quad, LANES), (line >> 2) & 0x03030303)
        store(panel.codes, (quad, 2 * LANES), (line >> 4) & 0x03030303)
        store(panel.codes, (quad, 3 * LANES), (line >> 6) & 0x03030303)


@inline
def _round_slopes(panel: _Panel, lane: int) -> tuple[Vec, Vec]:
    """Fills the levels. A logit is then the sum of levels * codes, times a unit, plus an offset."""
    q, steps = panel.q, panel.steps
    peak, even, odd = zeros() + 1e-30, zeros(), zeros()
    for at in range(0, len(q), 2):
        a, b = load(q, (at, lane)), load(q, (at + 1, lane))
        even = multiply_add(a, broadcast(steps, (0, at)), even)
        odd = multiply_add(b, broadcast(steps, (0, at + 1)), odd)
        a, b = a * broadcast(steps, (1, at)), b * broadcast(steps, (1, at + 1))
        peak = larger(larger(absolute(a), absolute(b)), peak)
    per_unit = splat(127, np.float32) / peak
    for at in range(0, len(q), 4):
        a, b = _level(panel, at, lane, per_unit), _level(panel, at + 1, lane, per_unit)
        c, d = _level(panel, at + 2, lane, per_unit), _level(panel, at + 3, lane, per_unit)
        low, high = (a & 0xFF) | (b << 8), (c & 0xFF) | (d << 8)
        store(panel.levels, (at >> 2, lane), (low & 0xFFFF) | (high << 16))
    return peak * (1 / 127), even + odd


@inline
def _level(panel: _Panel, channel: int, lane: int, per_unit: Vec) -> Vec:
    """In the lowest byte."""
    slope = load(panel.q, (channel, lane)) * broadcast(panel.steps, (1, channel))
    return view(multiply_add(slope, per_unit, ROUNDER), np.int32)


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
