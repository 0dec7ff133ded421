"""A thread's running softmax over tiles of LANES cells."""

from typing import NamedTuple

import numpy as np

from .cells import HEAD_BLOCK
from .compile import helper, inline
from .dot import add_values, integer_logits, key_logits
from .quads import add_quads, load_quad
from .simd import (
    LANES,
    Vec,
    absolute,
    at_least,
    convert,
    halves,
    keep_loops_rolled,
    larger,
    largest,
    load,
    rounded,
    store,
    total,
    where,
)
from .vector_math import LOWEST, Array, aligned_zeros, capped, clamp, exp2, first_lanes, zeros

_LARGEST_WORD = 32767


class Softmax(NamedTuple):
    """Heads are padded to whole blocks. In a vector, a block's heads take turns."""

    q: Array  # [heads, width]
    words: Array  # int16, likewise: q in its head's unit, once `round_queries` has run
    units: Array  # [heads]
    weights: Array  # [2 * LANES * HEAD_BLOCK]: a tile's logits, and then their weights
    boosts: Array  # [LANES * HEAD_BLOCK]: log2 of the times that each cell of the tile counts
    sums: Array  # [heads, width]
    masses: Array  # [blocks, LANES]
    peaks: Array  # [blocks, LANES]
    shrink: Array  # [LANES]: what a block's earlier sums are multiplied by


@helper
def new_softmax(members: int, width: int) -> Softmax:
    blocks = -(-members // HEAD_BLOCK)
    heads, tile = blocks * HEAD_BLOCK, LANES * HEAD_BLOCK
    rows, lines = aligned_zeros((3, heads, width)), aligned_zeros((2, blocks, LANES))
    words = rows[2].reshape(2 * heads, width // 2).view(np.int16)[:heads]
    rest = aligned_zeros((3 * tile + LANES + heads,))
    weights, boosts, shrink = rest[: 2 * tile], rest[2 * tile : 3 * tile], rest[3 * tile :]
    return Softmax(
        rows[0], words, shrink[LANES:], weights, boosts, rows[1], lines[0], lines[1], shrink
    )


@helper
def round_queries(softmax: Softmax) -> None:
    q = softmax.q
    for head in range(len(q)):
        peak = faults = zeros()
        for at in range(0, q.shape[1], LANES):
            peak = larger(absolute(load(q, (head, at))), peak)
            faults = faults + load(q, (head, at)) * 0  # a NaN must reach the output
        unit = max(largest(peak), np.float32(1e-30)) / np.float32(_LARGEST_WORD)
        softmax.units[head] = unit + total(faults)
        for at in range(0, q.shape[1], LANES):
            whole = rounded(clamp(load(q, (head, at)) / unit, _LARGEST_WORD))
            store(softmax.words, (head, at), convert(whole, np.int16))


@inline
def restart(softmax: Softmax) -> None:
    keep_loops_rolled()
    boost_all(softmax, 0)
    for head in range(len(softmax.sums)):
        for at in range(0, softmax.sums.shape[1], LANES):
            store(softmax.sums, (head, at), zeros())
    for block in range(len(softmax.peaks)):
        store(softmax.masses, (block, 0), zeros())
        store(softmax.peaks, (block, 0), zeros() + LOWEST)


@inline
def boost_all(softmax: Softmax, boost: float) -> None:
    for at in range(0, LANES * HEAD_BLOCK, LANES):
        store(softmax.boosts, at, zeros() + boost)


@inline
def boost_cell(softmax: Softmax, cell: int, boost: float) -> None:
    store(softmax.boosts, HEAD_BLOCK * cell, add_quads(zeros()) + boost)


@inline
def write_partials(softmax: Softmax, partials: Array) -> None:
    """`partials` is [members, width + 2]."""
    keep_loops_rolled()
    width = softmax.sums.shape[1]
    for member in range(len(partials)):
        block, lane = member >> 2, member & 3
        for at in range(0, width, LANES):
            store(partials, (member, at), load(softmax.sums, (member, at)))
        store(softmax.shrink, 0, add_quads(load(softmax.masses, (block, 0))))
        partials[member, width] = softmax.peaks[block, lane]
        partials[member, width + 1] = softmax.shrink[lane]


@inline
def add_floats(softmax: Softmax, keys: Array, values: Array, count: int, softcap: float) -> None:
    keep_loops_rolled()
    for head in range(0, len(softmax.q) if count else 0, HEAD_BLOCK):
        key_logits(softmax.q, head, keys, None, count, 0, softmax.weights)
        _weigh(softmax, head, count, softcap)
        add_values(softmax.weights, head, values, None, count, 0, softmax.shrink, softmax.sums)


@inline
def add_codes(
    softmax: Softmax,
    keys: Array,
    key_scales: Array,
    values: Array,
    value_scales: Array,
    ahead: int,
    softcap: float,
    integers: bool,
) -> None:
    """A full tile of int8 rows. `integers` multiplies the keys by the rounded queries."""
    keep_loops_rolled()
    weights, shrink = softmax.weights, softmax.shrink
    for head in range(0, len(softmax.q), HEAD_BLOCK):
        if integers:
            units = load_quad(softmax.units, head)
            integer_logits(softmax.words, units, head, keys, key_scales, ahead, weights)
        else:
            key_logits(softmax.q, head, keys, key_scales, LANES, ahead, weights)
        _weigh(softmax, head, LANES, softcap)
        add_values(weights, head, values, value_scales, LANES, ahead, shrink, softmax.sums)


@inline
def _weigh(softmax: Softmax, head: int, count: int, softcap: float) -> None:
    """Turns a block's logits into weights, with no branch on whether a peak has risen."""
    line = head >> 2, 0
    a, b = _logits(softmax, 0, count, softcap), _logits(softmax, 1, count, softcap)
    c, d = _logits(softmax, 2, count, softcap), _logits(softmax, 3, count, softcap)
    top = larger(larger(a, b), larger(c, d))
    top, old = larger(*halves(top, top, 8)), load(softmax.peaks, line)
    peak = larger(larger(*halves(top, top, 4)), old)
    shrink = where(at_least(old, peak), zeros() + 1, exp2(old - peak))
    store(softmax.peaks, line, peak)
    store(softmax.shrink, 0, shrink)
    left = _weights(softmax, 0, a - peak) + _weights(softmax, 1, b - peak)
    right = _weights(softmax, 2, c - peak) + _weights(softmax, 3, d - peak)
    store(softmax.masses, line, load(softmax.masses, line) * shrink + (left + right))


@inline
def _logits(softmax: Softmax, part: int, count: int, softcap: float) -> Vec:
    """Those of four cells."""
    at = part * LANES
    logits = capped(load(softmax.weights, at), softcap) + load(softmax.boosts, at)
    return first_lanes(logits, max(HEAD_BLOCK * count - at, 0))


@inline
def _weights(softmax: Softmax, part: int, below: Vec) -> Vec:
    weights = exp2(below) + load(softmax.weights, part * LANES) * 0  # a NaN must reach the output
    store(softmax.weights, part * LANES, weights)
    return weights
