"""A thread's running softmax over tiles of LANES cells."""

from typing import NamedTuple

import numpy as np

from .cells import HEAD_BLOCK
from .compile import helper, inline
from .dot import add_values, key_logits
from .simd import (
    LANES,
    Vec,
    at_least,
    halves,
    item,
    keep_loops_rolled,
    larger,
    load,
    store,
    total,
    where,
)
from .vector_math import LOWEST, Array, aligned_zeros, capped, exp2, first_lanes, zeros


class Softmax(NamedTuple):
    """Heads are padded to whole blocks."""

    q: Array  # [heads, width]
    weights: Array  # [heads, LANES]: a tile's logits, and then their weights
    sums: Array  # [heads, width]
    masses: Array  # [heads, LANES]
    peaks: Array  # [blocks, LANES]: a block's are its first lanes
    shrink: Array  # [LANES]: what a block's earlier sums are multiplied by
    boosts: Array  # [LANES]: log2 of the times that each cell of the tile counts


@helper
def new_softmax(members: int, width: int) -> Softmax:
    blocks = -(-members // HEAD_BLOCK)
    rows, lanes = aligned_zeros((2, blocks * HEAD_BLOCK, width)), (blocks * HEAD_BLOCK, LANES)
    rest = aligned_zeros((3, *lanes))
    peaks, shrink, boosts = rest[2, :blocks], rest[2, blocks], rest[2, blocks + 1]
    return Softmax(rows[0], rest[0], rows[1], rest[1], peaks, shrink, boosts)


@inline
def restart(softmax: Softmax) -> None:
    keep_loops_rolled()
    store(softmax.boosts, 0, zeros())
    for head in range(len(softmax.sums)):
        for at in range(0, softmax.sums.shape[1], LANES):
            store(softmax.sums, (head, at), zeros())
        store(softmax.masses, (head, 0), zeros())
        store(softmax.peaks, (head // HEAD_BLOCK, 0), zeros() + LOWEST)


@inline
def write_partials(softmax: Softmax, partials: Array) -> None:
    """`partials` is [members, width + 2]."""
    keep_loops_rolled()
    width = softmax.sums.shape[1]
    for member in range(len(partials)):
        for at in range(0, width, LANES):
            store(partials, (member, at), load(softmax.sums, (member, at)))
        partials[member, width] = softmax.peaks[divmod(member, HEAD_BLOCK)]
        partials[member, width + 1] = total(load(softmax.masses, (member, 0)))


@inline
def add_tile(
    softmax: Softmax,
    keys: Array,
    key_scales: Array,
    values: Array,
    value_scales: Array,
    count: int,
    softcap: float,
) -> None:
    keep_loops_rolled()
    q, weights, sums, _, _, shrink, _ = softmax
    for head in range(0, len(q) if count else 0, HEAD_BLOCK):
        key_logits(q, head, keys, count, weights, 0, key_scales)
        _weigh(softmax, head, count, softcap)
        add_values(weights, head, values, count, shrink, sums, value_scales)


@inline
def _weigh(softmax: Softmax, head: int, count: int, softcap: float) -> None:
    """Turns a block's logits into weights, with no branch on whether a peak has risen."""
    _, weights, _, masses, peaks, shrink, boosts = softmax
    block = head >> 2
    a = b = c = d = zeros()
    for member in range(head, head + HEAD_BLOCK):
        logits = capped(load(weights, (member, 0)), softcap) + load(boosts, 0)
        a, b, c, d = b, c, d, first_lanes(logits, count)
    top = larger(*halves(larger(*halves(a, b, 8)), larger(*halves(c, d, 8)), 4))
    top = larger(*halves(top, top, 2))
    old = load(peaks, (block, 0))
    peak = larger(larger(*halves(top, top, 1)), old)
    store(peaks, (block, 0), peak)
    store(shrink, 0, where(at_least(old, peak), zeros() + 1, exp2(old - peak)))
    _weigh_head(weights, masses, head, a - item(peaks, (block, 0)), shrink[0])
    _weigh_head(weights, masses, head + 1, b - item(peaks, (block, 1)), shrink[1])
    _weigh_head(weights, masses, head + 2, c - item(peaks, (block, 2)), shrink[2])
    _weigh_head(weights, masses, head + 3, d - item(peaks, (block, 3)), shrink[3])


@inline
def _weigh_head(weights: Array, masses: Array, head: int, below: Vec, shrink: np.float32) -> None:
    row = exp2(below) + load(weights, (head, 0)) * 0  # a NaN must reach the output
    store(weights, (head, 0), row)
    store(masses, (head, 0), load(masses, (head, 0)) * shrink + row)
