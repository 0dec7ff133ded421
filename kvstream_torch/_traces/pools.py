"""A trace regrouped by pool, with each pool's pages renumbered from 0.

Memory then follows the number of lookups, however large the ids are.
"""

from typing import NamedTuple

import numpy as np

from ..kernels.cpu.compile import inline, kernel
from ..kernels.cpu.vector_math import Array
from .trace import Trace

_MAX_LOOKUPS = 2**31 - 1


class Pools(NamedTuple):
    words: Array  # the trace, for k and the weights
    starts: Array  # int64 [calls]: its records, pool after pool
    pages: Array  # int32 [lookups]: their pages, renumbered
    call_bounds: Array  # int64 [pools + 1], into `starts`
    page_bounds: Array  # int64 [pools + 1], into `pages`
    unique: Array  # int64 [pools]


def group_by_pool(trace: Trace) -> Pools:
    words = trace._words
    starts = trace._starts[np.argsort(words[trace._starts], kind="stable")]
    numbers = words[starts]
    firsts = np.flatnonzero(numbers[1:] != numbers[:-1]) + 1
    call_bounds = np.concatenate([[0], firsts, [len(starts)]] if len(starts) else [[0]])
    sizes = np.add.reduceat(words[1:][starts], call_bounds[:-1], dtype=np.int64)
    if sizes.max(initial=0) > _MAX_LOOKUPS:
        raise ValueError(f"a pool has more than {_MAX_LOOKUPS} lookups; replay a shorter trace")
    page_bounds = np.concatenate([[0], sizes.cumsum()])
    pools = Pools(words, starts, np.empty(sizes.sum(), np.int32), call_bounds, page_bounds, sizes)
    _renumber(pools)
    return pools


def widest_call(pools: Pools) -> int:
    return int(pools.words[1:][pools.starts].max(initial=0))


@kernel
def _renumber(pools: Pools) -> None:
    """Fills `pages` and `unique`, through a hash table that grows with the pages seen."""
    for pool in range(len(pools.unique)):
        at, lookups = pools.page_bounds[pool], pools.page_bounds[pool + 1] - pools.page_bounds[pool]
        ids, table, seen = np.empty(lookups, np.int32), np.full(16, -1, np.int32), 0
        for start in pools.starts[pools.call_bounds[pool] : pools.call_bounds[pool + 1]]:
            for page in pools.words[start + 2 : start + 2 + pools.words[start + 1]]:
                if 4 * seen > 3 * len(table):
                    size = min(4 * len(table), lookups * 4 // 3 + 2)
                    table = table[:0].copy()  # free it first
                    table = np.full(size, -1, np.int32)
                    for number in range(seen):
                        table[_probe(table, ids, ids[number])] = number
                place = _probe(table, ids, page)
                if table[place] < 0:
                    table[place], ids[seen] = seen, page
                    seen += 1
                pools.pages[at] = table[place]
                at += 1
        pools.unique[pool] = seen


@inline
def _probe(table: Array, ids: Array, page: int) -> int:
    """Where the page's number is, or where it belongs."""
    mixed = page * 0x9E3779B1 & 0xFFFFFFFF
    place = ((mixed ^ mixed >> 15) * 0x2C1B3C6D & 0xFFFFFFFF) * len(table) >> 32
    while table[place] >= 0 and ids[table[place]] != page:
        place = place + 1 if place + 1 < len(table) else 0
    return place
