import triton
import triton.language as tl

from .. import layout
from ..buffers import Selection, StoreBuffers
from .common import FIRST, GROUP, LOWEST, marked_heads, query_cells, sealed_groups, tuning
from .radix import among_lowest, kth_lowest, push

HISTORY, COVERAGE_UNIT = tl.constexpr(layout.HISTORY), tl.constexpr(layout.COVERAGE_UNIT)
TOP_RANK = tl.constexpr(2**31 - 1)  # flips a weight's bits, so that heavy pages rank lowest


def select(store: StoreBuffers, selection: Selection) -> None:
    batch, heads, tokens, members, _ = selection.estimate.scores.shape
    block_g = triton.next_power_of_2(members)
    per_page = block_g if selection.choice.visible is None else store.layout.page
    _select[(heads, batch)](
        store.lengths,
        store.counts,
        selection.choice.visible,
        selection.estimate.scores,
        selection.past.history,
        selection.past.coverage,
        selection.estimate.ranks,
        selection.call.weights,
        selection.call.nearness,
        selection.choice.pages,
        selection.choice.counts,
        selection.call.pages,
        selection.call.counts,
        selection.call.sealed_counts,
        selection.rule.stickiness,
        selection.rule.budget,
        tokens,
        store.counts.shape[1],
        selection.past.history.shape[2],
        selection.choice.pages.shape[3],
        selection.call.pages.shape[2],
        store.layout,
        WEIGHED=bool(selection.rule.budget),
        MARKED=marked_heads(selection.choice),
        MEMBERS=members,
        BLOCK_G=block_g,
        BLOCK=min(4096 // per_page, 1024),
        **tuning(8, 255),
    )


@triton.jit(
    do_not_specialize=["budget", "tokens", "positions", "room", "most_chosen", "most_called"]
)
def _select(
    lengths: tl.tensor,
    counts: tl.tensor,
    visible: tl.tensor,
    scores: tl.tensor,
    history: tl.tensor,
    coverage: tl.tensor,
    ranks: tl.tensor,
    weights: tl.tensor,
    nearness: tl.tensor,
    chosen: tl.tensor,
    chosen_counts: tl.tensor,
    called: tl.tensor,
    called_counts: tl.tensor,
    sealed_counts: tl.tensor,
    stickiness: float,
    budget: int,
    tokens: int,
    positions: int,
    room: int,
    most_chosen: int,
    most_called: int,
    L: tl.constexpr,
    WEIGHED: tl.constexpr,
    MARKED: tl.constexpr,
    MEMBERS: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program for each pool. Queries go in turn, since each sticks to the one before."""
    row = tl.program_id(1).to(tl.int64)
    pool = row * tl.num_programs(0) + tl.program_id(0)
    counts += row * positions + tl.load(lengths + pool) - tokens
    history, ranks = history + pool * room, ranks + pool * room
    weights, nearness = weights + pool * room, nearness + pool * room
    sealed = sealed_groups(tl.load(counts + tokens)) * L.group_pages
    covered, queries = tl.load(coverage + 2 * pool), tl.load(coverage + 2 * pool + 1)
    member = tl.arange(0, BLOCK_G)[:, None]
    one, call_bits = tl.full((), 1, tl.int64), tl.zeros((), tl.int64)

    token = 0
    while token < tokens:
        cells, query = query_cells(counts, token), pool * tokens + token
        pages = sealed_groups(cells) * L.group_pages
        bit = tl.where(cells > 0, one << (cells % HISTORY), 0)
        rows = scores + (query * MEMBERS + member) * (room + 1)
        weighed = (cells > budget) & (budget > 0)
        peak, share = tl.zeros((BLOCK_G, 1), tl.float32), tl.zeros((BLOCK_G, 1), tl.float32)
        cut, ties = tl.zeros((), tl.int32), tl.zeros((), tl.int32)
        if WEIGHED:
            if weighed:
                peak, share = _normalisers(rows, pages, room, member < MEMBERS, BLOCK)
                previous = one << ((cells - 1) % HISTORY)
                _rank(rows, peak, share, history, previous, stickiness, ranks, pages, BLOCK)
                quota = (budget - cells + sealed_groups(cells) * GROUP) // L.page
                tl.debug_barrier()
                cut, ties = kth_lowest(ranks, pages, quota, 32, BLOCK)
        cut_weight = tl.maximum((cut ^ TOP_RANK).to(tl.float32, bitcast=True), 1e-30)

        start, taken, left_out = 0, 0, 0.0
        while start < sealed:
            page = start + tl.arange(0, BLOCK)
            exists, take = page < sealed, page < pages
            if visible is not None:
                marked = row * MARKED + tl.program_id(0) % MARKED
                flags = visible + (marked * tokens + token) * (positions - 1) + FIRST
                flags += page[:, None] * L.page + tl.arange(0, L.page)[None, :]
                take &= tl.max(tl.load(flags, take[:, None], 0).to(tl.int32), 1) != 0
            weight = take.to(tl.float32)
            near = weight
            if WEIGHED:
                if weighed:
                    weight = _mass(rows, peak, share, page, pages)
                    take, ties = among_lowest(tl.load(ranks + page, take, 0), take, cut, ties)
                    near = tl.where(take, 1.0, tl.minimum(weight / cut_weight, 1.0))
                    left_out += tl.sum(tl.where(take, 0.0, weight))
            taken = push(chosen + query * most_chosen, taken, page, take)
            earlier = page < tl.where(token > 0, sealed, 0)
            best = tl.maximum(tl.load(weights + page, earlier, 0.0), tl.where(take, weight, 0.0))
            near = tl.maximum(tl.load(nearness + page, earlier, 0.0), near)
            bits = tl.load(history + page, exists, 0)
            tl.debug_barrier()
            tl.store(history + page, tl.where(take, bits | bit, bits & ~bit), exists)
            tl.store(weights + page, best, exists)
            tl.store(nearness + page, near, exists)
            start += BLOCK
        tl.store(chosen_counts + query, taken)
        covered += tl.where(cells > 0, (1 - left_out / MEMBERS) * COVERAGE_UNIT, 0.0).to(tl.int64)
        queries += (cells > 0).to(tl.int64)
        call_bits |= bit
        token += 1
        tl.debug_barrier()

    first, union = 0, 0
    while first < sealed:
        listed = first + tl.arange(0, BLOCK)
        wanted = (tl.load(history + listed, listed < sealed, 0) & call_bits) != 0
        union = push(called + pool * most_called, union, listed, wanted)
        first += BLOCK
    tl.store(called_counts + pool, union)
    tl.store(sealed_counts + pool, sealed)
    tl.store(coverage + 2 * pool, covered)
    tl.store(coverage + 2 * pool + 1, queries)


@triton.jit
def _normalisers(
    rows: tl.tensor, pages: tl.tensor, room: int, real: tl.tensor, BLOCK: tl.constexpr
) -> tl.tuple:
    """Each head's softmax over its pages and the window. A head with a NaN gets a share of 0."""
    peak = tl.load(rows + room, real, 0.0)
    mass = tl.full(peak.shape, 1.0, tl.float32)
    start = 0
    while start < pages:
        page = start + tl.arange(0, BLOCK)[None, :]
        score = tl.load(rows + page, real & (page < pages), LOWEST)
        higher = tl.maximum(peak, tl.max(score, 1, keep_dims=True))
        mass = mass * tl.exp2(peak - higher) + tl.sum(tl.exp2(score - higher), 1, keep_dims=True)
        peak = higher
        start += BLOCK
    return peak, tl.where(real & (mass >= 1), 1 / mass, 0.0)


@triton.jit
def _mass(
    rows: tl.tensor, peak: tl.tensor, share: tl.tensor, page: tl.tensor, pages: tl.tensor
) -> tl.tensor:
    sound = (share > 0) & (page[None, :] < pages)
    score = tl.load(rows + page[None, :], sound, LOWEST)
    return tl.sum(tl.where(sound, tl.exp2(score - peak) * share, 0.0), 0)


@triton.jit
def _rank(
    rows: tl.tensor,
    peak: tl.tensor,
    share: tl.tensor,
    history: tl.tensor,
    previous: tl.tensor,
    stickiness: float,
    ranks: tl.tensor,
    pages: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    start = 0
    while start < pages:
        page = start + tl.arange(0, BLOCK)
        sticks = (tl.load(history + page, page < pages, 0) & previous) != 0
        weight = _mass(rows, peak, share, page, pages) * tl.where(sticks, stickiness, 1.0)
        tl.store(ranks + page, weight.to(tl.int32, bitcast=True) ^ TOP_RANK, page < pages)
        start += BLOCK
