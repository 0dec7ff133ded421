"""The sketch scan for tiles: a panel of sampled queries against each group's sketched keys."""

from typing import NamedTuple

import numpy as np
from numba import prange
from torch import Tensor

from ..buffers import StoreBuffers
from ..layout import GROUP, MINMAX, TWO_BIT, Layout
from ..tiles import PANEL, Tiles
from .cells import digest_address
from .compile import helper, inline, threaded_kernel
from .half import from_half
from .panels import multiply, pair_columns, pair_rows, pairs_for, take_task
from .simd import LANES, larger, load, memory, prefetch, splat, store, total
from .sketch import decode_sketch
from .vector_math import LOWEST, Array, aligned_zeros, capped, exp2, log2, zeros


class _Call(NamedTuple):
    table: Array
    bounds: Array
    samples: Array
    raw_scores: Array
    weights: Array
    row: int
    paired: bool
    softcap: float


def weigh_tiles(
    buffers: StoreBuffers, tiles: Tiles, samples: Tensor, raw_scores: Tensor, softcap: float
) -> Tensor:
    if buffers.layout.sketch not in (TWO_BIT, MINMAX):
        raise NotImplementedError(f"the CPU prefill has no selector {buffers.layout.sketch}")
    weights = samples.new_zeros(*samples.shape[:2], tiles.pages)
    tensors = buffers.table, tiles.bounds, samples, raw_scores, weights
    paired = pairs_for(tiles.raw.dtype) and buffers.layout.sketch == TWO_BIT
    call = _Call._make((*(x.contiguous().numpy() for x in tensors), tiles.row, paired, softcap))
    _weigh_tiles(buffers.layout, call, np.zeros(1, np.int64))
    return weights


@threaded_kernel
def _weigh_tiles(threads: int, layout: Layout, call: _Call, taken: Array) -> None:
    for _ in prange(threads):
        _weigh_share(layout, call, taken)


@helper
def _weigh_share(layout: Layout, call: _Call, taken: Array) -> None:
    heads, tiles, samples, width = call.samples.shape
    q, keys = aligned_zeros((width, PANEL)), aligned_zeros((GROUP, width))
    logits = aligned_zeros((GROUP, PANEL))
    while True:
        task = take_task(taken)
        if task >= heads * tiles:
            return
        head, tile = divmod(task, tiles)
        pages = np.int64(call.bounds[tile, 2])
        groups, scores = pages // layout.group_pages, np.empty((pages, PANEL), np.float32)
        for first in range(0, samples, PANEL):
            for lane, channel in np.ndindex(PANEL, width):
                q[channel, lane] = call.samples[head, tile, first + lane, channel]
            if call.paired:
                pair_rows(q)
            for group in range(groups):
                sketch = digest_address(layout, call.table, call.row, head, group)
                ahead = digest_address(
                    layout, call.table, call.row, head, min(group + 1, groups - 1)
                )
                for at in range(layout.sketch_at, layout.digest_bytes, 64):
                    prefetch(ahead + at)
                own = scores[group * layout.group_pages :]
                if layout.sketch == MINMAX:
                    _bound_pages(layout, sketch + layout.sketch_at, q, call.softcap, own)
                    continue
                decode_sketch(layout, sketch + layout.sketch_at, keys)
                if call.paired:
                    pair_columns(keys)
                multiply(logits, keys, (width, 1), q, width, call.paired, True)
                _score_pages(layout, logits, call.softcap, own)
            raw_scores = call.raw_scores[head, tile, first:]
            _add_shares(scores, raw_scores, samples, call.weights[head, tile])


@inline
def _score_pages(layout: Layout, logits: Array, softcap: float, scores: Array) -> None:
    """log2 of the mass of each of a group's pages."""
    for cell in range(GROUP if softcap else 0):
        for lane in range(0, PANEL, LANES):
            store(logits, (cell, lane), capped(load(logits, (cell, lane)), softcap))
    for page in range(layout.group_pages):
        cells = range(page * layout.page, (page + 1) * layout.page)
        for lane in range(0, PANEL, LANES):
            peak, mass = splat(LOWEST, np.float32), zeros()
            for cell in cells:
                peak = larger(load(logits, (cell, lane)), peak)
            for cell in cells:
                mass = mass + exp2(load(logits, (cell, lane)) - peak)
            store(scores, (page, lane), peak + log2(mass))


@inline
def _bound_pages(layout: Layout, sketch: int, q: Array, softcap: float, scores: Array) -> None:
    box, width = memory(sketch, np.uint16), layout.width
    for page in range(layout.group_pages):
        for lane in range(0, PANEL, LANES):
            bound = zeros()
            for channel in range(width):
                low = from_half(box[2 * page * width + channel])
                high = from_half(box[(2 * page + 1) * width + channel])
                factor = load(q, (channel, lane))
                bound = bound + larger(factor * low, factor * high)
            store(scores, (page, lane), capped(bound, softcap))


@inline
def _add_shares(scores: Array, raw_scores: Array, samples: int, weights: Array) -> None:
    """Each sample's softmax over its pages and its raw cells, averaged into `weights`."""
    for lane in range(0, PANEL, LANES):
        peak = larger(load(raw_scores, lane), LOWEST)
        for page in range(len(scores)):
            peak = larger(load(scores, (page, lane)), peak)
        mass = exp2(load(raw_scores, lane) - peak)
        for page in range(len(scores)):
            store(scores, (page, lane), exp2(load(scores, (page, lane)) - peak))
            mass = mass + load(scores, (page, lane))
        share = splat(1 / samples, np.float32) / larger(mass, 1.0)
        for page in range(len(scores)):
            weights[page] += total(load(scores, (page, lane)) * share)
