"""A tile's running softmax, to which blocks of decoded cells are added. Logits are in base 2."""

from typing import NamedTuple

import numpy as np

from ..tiles import PANEL
from .compile import borrowing, helper, inline
from .panels import ROUNDER, int16_pairs, multiply, multiply_int16, pair_columns, pair_rows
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
    splat,
    square_root,
    store,
    total,
    view,
)
from .vector_math import LOWEST, Array, aligned_zeros, capped, exp2, zeros

BLOCK = 64  # cells: their keys, a panel of queries and its logits fill a first-level cache
# In int16, a query and a key are scaled to this length, so their product fits in int32. So does
# the sum of BLOCK weights below 2^_WEIGHT_BITS times values of up to _VALUE_LEVELS.
_LENGTH, _WEIGHT_BITS, _VALUE_LEVELS = np.float32(32767), 13, 4000
_TINY = np.float32(1e-30)


class TileSoftmax(NamedTuple):
    """One tile and KV head. Lane n of the panels is query head n % G at position n // G."""

    q: Array  # [panels, width, PANEL]
    sums: Array  # [panels, value_dim in whole vectors, PANEL]
    peaks: Array  # [panels, PANEL]
    masses: Array  # [panels, PANEL]
    positions: Array  # int64 [panels, PANEL]: within the tile
    keys: Array  # [BLOCK, width]
    values: Array  # [BLOCK, width]
    cells: Array  # int64 [BLOCK]: those that some query may not see come last, ascending
    boosts: Array  # [BLOCK]: what is added to each cell's logits
    logits: Array  # [BLOCK, PANEL]
    visible: Array  # [cells, queries]; empty for causal attention
    first_cell: np.int64
    scale: float
    softcap: float
    paired: bool  # the factors are bfloat16
    # For blocks in int16. A unit is what an integer 1 stands for.
    q_levels: Array  # [panels, width / 2, PANEL]; empty if there are no such blocks
    q_units: Array  # [panels, PANEL], with the scale
    key_units: Array  # [BLOCK]
    value_units: Array  # [width]
    factors: Array  # [2, PANEL]: for the earlier sums, and for this block's
    products: Array  # [LANES, PANEL]: some channels of this block's sums


@helper
def new_tile_softmax(
    panels: int,
    width: int,
    visible: Array,
    first_cell: int,
    logits: tuple[float, float],
    factors: tuple[bool, bool],
) -> TileSoftmax:
    """`logits` is the scale and the softcap. `factors` says whether they are pairs of bfloat16,
    and whether some blocks will be in int16."""
    return TileSoftmax(
        q=aligned_zeros((panels, width, PANEL)),
        sums=aligned_zeros((panels, width, PANEL)),
        peaks=np.full((panels, PANEL), LOWEST, np.float32),
        masses=aligned_zeros((panels, PANEL)),
        positions=np.zeros((panels, PANEL), np.int64),
        keys=aligned_zeros((BLOCK, width)),
        values=aligned_zeros((BLOCK, width)),
        cells=np.zeros(BLOCK, np.int64),
        boosts=np.zeros(BLOCK, np.float32),
        logits=aligned_zeros((BLOCK, PANEL)),
        visible=visible,
        first_cell=np.int64(first_cell),
        scale=logits[0],
        softcap=logits[1],
        paired=factors[0],
        q_levels=aligned_zeros((panels * factors[1], width // 2, PANEL)),
        q_units=aligned_zeros((panels, PANEL)),
        key_units=np.zeros(BLOCK, np.float32),
        value_units=np.zeros(width, np.float32),
        factors=aligned_zeros((2, PANEL)),
        products=aligned_zeros((LANES, PANEL)),
    )


@borrowing
def prepare_queries(softmax: TileSoftmax) -> None:
    for panel, levels in enumerate(softmax.q_levels):
        q = softmax.q[panel]
        for lane in range(0, PANEL, LANES):
            squares = zeros() + _TINY
            for channel in range(len(q)):
                squares = multiply_add(load(q, (channel, lane)), load(q, (channel, lane)), squares)
            unit = square_root(squares) / _LENGTH
            store(softmax.q_units, (panel, lane), unit * softmax.scale)
            for pair in range(len(levels)):
                low, high = load(q, (2 * pair, lane)), load(q, (2 * pair + 1, lane))
                store(
                    levels, (pair, lane), int16_pairs(low / unit + ROUNDER, high / unit + ROUNDER)
                )
    for panel in range(len(softmax.q) if softmax.paired else 0):
        pair_rows(softmax.q[panel])


@borrowing
def add_block(softmax: TileSoftmax, count: int) -> None:
    """Adds the first `count` cells of the block, and spoils its keys and values."""
    keys, values, logits = softmax.keys, softmax.values, softmax.logits
    width, causal = keys.shape[1], not softmax.visible.size
    keys[count:], values[count:] = 0, 0
    if softmax.paired:
        pair_columns(keys)
        pair_rows(values)
    for panel, positions in enumerate(softmax.positions):
        if causal and softmax.cells[0] > softmax.first_cell + positions[-1]:
            continue
        multiply(logits, keys, (width, 1), softmax.q[panel], width, softmax.paired, True)
        _scale(logits, softmax.scale, softmax.softcap, softmax.boosts)
        if count < BLOCK or not causal or softmax.cells[-1] > softmax.first_cell + positions[0]:
            _hide(softmax, positions, count)
        _weigh(logits, softmax.peaks[panel], softmax.masses[panel], softmax.sums[panel])
        if softmax.paired:
            pair_rows(logits)
        multiply(softmax.sums[panel], values, (1, width), logits, BLOCK, softmax.paired, False)


@inline
def _scale(logits: Array, scale: float, softcap: float, boosts: Array) -> None:
    """logit * 0 keeps a NaN, and makes one of an infinity."""
    for cell in range(BLOCK):
        boost = broadcast(boosts, cell)
        if softcap:
            for lane in range(0, PANEL, LANES):
                logit = load(logits, (cell, lane)) * scale
                store(logits, (cell, lane), multiply_add(logit, 0, capped(logit, softcap)) + boost)
        else:
            for lane in range(0, PANEL, LANES):
                logit = multiply_add(load(logits, (cell, lane)), scale, boost)
                store(logits, (cell, lane), multiply_add(logit, 0, logit))


@inline
def _hide(softmax: TileSoftmax, positions: Array, count: int) -> None:
    for index in range(BLOCK):
        cell, logits = softmax.cells[index], softmax.logits[index]
        if index >= count:
            logits.fill(-np.inf)
        elif softmax.visible.size:
            for lane in range(PANEL):
                logits[lane] = logits[lane] if softmax.visible[cell, positions[lane]] else -np.inf
        else:
            for lane in range(PANEL):
                seen = cell <= softmax.first_cell + positions[lane]
                logits[lane] = logits[lane] if seen else -np.inf


@inline
def _split(x: Vec, shift: int) -> tuple[Vec, Vec]:
    """2^(n + shift) and x - n, for the whole number n nearest to x <= 0. The first is 0 where it
    would not be a normal float32. A NaN stays in the second."""
    x, rounder = larger(splat(-127 - shift, np.float32), x), ROUNDER + np.float32(127 + shift)
    biased = x + rounder
    return view(view(biased, np.int32) << 23, np.float32), x - (biased - rounder)


@inline
def _weigh(logits: Array, peaks: Array, masses: Array, sums: Array) -> None:
    """One step of a running softmax: logits become weights, and the earlier sums shrink."""
    for lane in range(0, PANEL, LANES):
        before = peak = load(peaks, lane)
        for cell in range(0, BLOCK, 2):
            peak = larger(larger(load(logits, (cell, lane)), load(logits, (cell + 1, lane))), peak)
        shrink = exp2(before - peak)
        mass = load(masses, lane) * shrink
        for cell in range(BLOCK):
            power, part = _split(load(logits, (cell, lane)) - peak, 0)
            weight = power * _fraction_exp2(part)
            store(logits, (cell, lane), weight)
            mass = mass + weight
        for channel in range(len(sums)):
            store(sums, (channel, lane), load(sums, (channel, lane)) * shrink)
        store(peaks, lane, peak)
        store(masses, lane, mass)


@borrowing
def add_int16_block(softmax: TileSoftmax) -> None:
    """The same for a full block of finite cells that every query sees. It rounds about as fp16
    factors would."""
    logits, products, width = softmax.logits, softmax.products, softmax.keys.shape[1]
    _round_keys(softmax.keys, softmax.key_units)
    _round_values(softmax.values, softmax.value_units)
    for panel, sums in enumerate(softmax.sums):
        levels = softmax.q_levels[panel]
        multiply_int16(logits, softmax.keys, (width, 1), levels, width // 2, True, PANEL)
        for lane in range(0, PANEL, LANES):
            _weigh_int16(softmax, panel, lane)
        for first in range(0, len(sums), LANES):
            values = softmax.values[0, first:]
            multiply_int16(products, values, (1, width), logits, BLOCK // 2, True, PANEL)
            for lane in range(0, PANEL, LANES):
                shrink, share = load(softmax.factors, (0, lane)), load(softmax.factors, (1, lane))
                for at in range(LANES):
                    new = load(products, (at, lane)) * broadcast(softmax.value_units, first + at)
                    old = load(sums, (first + at, lane))
                    store(sums, (first + at, lane), multiply_add(old, shrink, new * share))


@inline
def _round_keys(keys: Array, units: Array) -> None:
    """Packs each row into its own first half."""
    for cell in range(BLOCK):
        squares = zeros()
        for at in range(0, keys.shape[1], LANES):
            squares = multiply_add(load(keys, (cell, at)), load(keys, (cell, at)), squares)
        units[cell] = np.sqrt(total(squares) + _TINY) / _LENGTH
    for cell in range(BLOCK):
        halves, per_unit = memory(np.int64(keys[cell].ctypes.data), np.int16), 1 / units[cell]
        for at in range(0, keys.shape[1], LANES):
            level = multiply_add(load(keys, (cell, at)), per_unit, ROUNDER)
            store(halves, at, convert(view(level, np.int32), np.int16))


@inline
def _round_values(values: Array, units: Array) -> None:
    """Packs rows 2i and 2i + 1 into row i. Each channel has its own unit."""
    for at in range(0, values.shape[1], LANES):
        peak = zeros() + _TINY
        for cell in range(BLOCK):
            peak = larger(absolute(load(values, (cell, at))), peak)
        store(units, at, peak / _VALUE_LEVELS)
        per_unit = splat(_VALUE_LEVELS, np.float32) / peak
        for pair in range(BLOCK // 2):
            low = multiply_add(load(values, (2 * pair, at)), per_unit, ROUNDER)
            high = multiply_add(load(values, (2 * pair + 1, at)), per_unit, ROUNDER)
            store(values, (pair, at), int16_pairs(low, high))


@inline
def _weigh_int16(softmax: TileSoftmax, panel: int, lane: int) -> None:
    """Integer products become pairs of weights. These are relative to the block's own peak, so a
    light block keeps its digits."""
    logits, unit = softmax.logits, load(softmax.q_units, (panel, lane))
    top, mass = splat(LOWEST, np.float32), zeros()
    if softmax.softcap:
        for cell in range(BLOCK):
            logit = load(logits, (cell, lane)) * broadcast(softmax.key_units, cell) * unit
            logit = capped(logit, softmax.softcap) + broadcast(softmax.boosts, cell)
            store(logits, (cell, lane), logit)
            top = larger(logit, top)
    else:
        for cell in range(0, BLOCK, 2):
            even, odd = _logit(softmax, cell, lane, unit), _logit(softmax, cell + 1, lane, unit)
            top = larger(larger(even, odd), top)
    for pair in range(BLOCK // 2):
        low = _rough_weight(load(logits, (2 * pair, lane)) - top)
        high = _rough_weight(load(logits, (2 * pair + 1, lane)) - top)
        store(logits, (pair, lane), int16_pairs(low + ROUNDER, high + ROUNDER))
        mass = mass + (low + high)
    before = load(softmax.peaks, (panel, lane))
    peak = larger(top, before)
    shrink, share = exp2(before - peak), exp2(top - peak) * 2.0**-_WEIGHT_BITS
    store(softmax.factors, (0, lane), shrink)
    store(softmax.factors, (1, lane), share)
    store(softmax.peaks, (panel, lane), peak)
    store(
        softmax.masses, (panel, lane), load(softmax.masses, (panel, lane)) * shrink + mass * share
    )


@inline
def _logit(softmax: TileSoftmax, cell: int, lane: int, unit: Vec) -> Vec:
    product = load(softmax.logits, (cell, lane)) * broadcast(softmax.key_units, cell)
    logit = multiply_add(product, unit, broadcast(softmax.boosts, cell))
    store(softmax.logits, (cell, lane), logit)
    return logit


@inline
def _rough_weight(x: Vec) -> Vec:
    """2^(x + _WEIGHT_BITS), to 8e-5 of its value."""
    power, part = _split(x, _WEIGHT_BITS)
    series = multiply_add(multiply_add(part, 0.05517167, 0.24261113), part, 0.69326097)
    return power * multiply_add(series, part, 0.99992806)


@inline
def _fraction_exp2(part: Vec) -> Vec:
    """2^part, for |part| <= 1/2. Unlike `exp2`, it keeps a NaN."""
    series = multiply_add(part, 0.00132764719, 0.00967554133)
    series = multiply_add(series, part, 0.0555071327)
    series = multiply_add(series, part, 0.240221197)
    series = multiply_add(series, part, 0.693146967)
    return multiply_add(series, part, 1.00000007)
