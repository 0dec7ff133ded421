"""The scan's first pass: every group's mass from half of its codes, and the heaviest groups."""

import triton
import triton.language as tl

from .. import layout, rule
from ..buffers import Query, Selection, StoreBuffers
from .common import (
    GROUP,
    WINDOW,
    block_width,
    capped,
    digest_address,
    load_queries,
    power_of_two,
    query_cells,
    read_entry,
    rounded,
    sealed_groups,
    tuning,
)
from .group_logits import STAGES, STRETCH, WARPS, code_type, load_codes, load_halves
from .launch import entry
from .rank import listed_groups, rank
from .window_mass import weigh_window

SAMPLES, BEST_CELLS = tl.constexpr(rule.SAMPLES), tl.constexpr(rule.BEST_CELLS)


def shortlist(store: StoreBuffers, query: Query, selection: Selection) -> None:
    estimate = selection.estimate
    batch, heads, tokens, members, _ = estimate.scores.shape
    groups, quads = store.table.shape[1], rule.first_pass_quads(store.layout.width)
    _estimate[(-(-groups // STRETCH.value) + 1, tokens, batch * heads)](
        query.q,
        store.window,
        selection.step.entries,
        store.table,
        estimate.scores,
        estimate.group_scores,
        query.q.stride(),
        query.scale * layout.LOG2_E,
        query.softcap * layout.LOG2_E,
        selection.rule.shortlist,
        groups,
        store.layout,
        heads,
        members,
        bool(query.softcap),
        code_type(),
        quads,
        power_of_two(members),
        block_width(store.layout),
        max(power_of_two(quads), 8),
        **tuning(WARPS.value, 255),
    )
    rank(store, selection, of_groups=True)


@entry(unaligned=["q"])
def _estimate(
    q: tl.tensor,
    window: tl.tensor,
    entries: tl.tensor,
    table: tl.tensor,
    scores: tl.tensor,
    group_scores: tl.tensor,
    q_strides: tl.tuple,
    scale: float,
    softcap: float,
    shortlist: int,
    groups: int,
    L: tl.constexpr,
    HEADS: tl.constexpr,
    MEMBERS: tl.constexpr,
    CAPPED: tl.constexpr,
    CODE: tl.constexpr,
    QUADS: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_W: tl.constexpr,
    BLOCK_Q: tl.constexpr,
) -> None:
    """Program 0 weighs the window, and each of the others a stretch of groups. A group's rough
    mass is also shared among its pages, where the second pass may replace it."""
    first, token, tokens = (tl.program_id(0) - 1) * STRETCH, tl.program_id(1), tl.num_programs(1)
    asked = tl.program_id(2).to(tl.int64)
    batch, head = asked // HEADS, asked % HEADS
    row, counts = read_entry(entries, batch, tokens)
    cells = query_cells(counts, token)
    sealed = sealed_groups(cells)
    if (listed_groups(shortlist, sealed) == sealed) | (first >= sealed):
        return
    q += batch * q_strides[0] + head * MEMBERS * q_strides[1] + token * q_strides[2]
    queries = load_queries(q, q_strides[1], q_strides[3], L, MEMBERS, BLOCK_G, BLOCK_W)
    queries = queries.to(tl.float32) * scale
    member = tl.arange(0, BLOCK_G)
    rows = (asked * tokens + token) * MEMBERS + member
    scores, group_scores = (
        scores + rows * (groups * L.group_pages + 1),
        group_scores + rows * (groups + 1),
    )
    if first < 0:
        keys = window + (row * HEADS + head) * 2 * WINDOW * L.width
        weight = weigh_window(queries, keys, cells, softcap, L, CAPPED)
        tl.store(group_scores + groups, weight, member < MEMBERS)
        return
    table += row * groups * 2
    sampled = digest_address(table, head, tl.arange(0, SAMPLES) * sealed // SAMPLES, True, L)
    deviations = load_halves(sampled + L.sketch_at + 2 * L.width, tl.arange(0, BLOCK_W), L)
    slopes = queries * tl.sqrt(tl.sum(deviations * deviations, 0))
    quads = _pick_quads(slopes, QUADS, BLOCK_Q)
    channel = tl.reshape(4 * quads[:, None] + tl.arange(0, 4)[None, :], (1, 4 * BLOCK_Q))
    channel = tl.broadcast_to(channel, (BLOCK_G, 4 * BLOCK_Q))
    picked = tl.where(channel < BLOCK_W, tl.gather(slopes, channel % BLOCK_W, 1), 0.0)
    levels = rounded(picked * (127 / tl.maximum(tl.max(tl.abs(picked), 1), 1e-30))[:, None])
    middle, per_length = (
        1.5 * tl.sum(levels, 1),
        tl.rsqrt(tl.maximum(tl.sum(levels * levels, 1), 1)),
    )
    levels = tl.broadcast_to(tl.trans(levels.to(CODE))[None], (WARPS, 4 * BLOCK_Q, BLOCK_G))
    for step in tl.range(STRETCH // WARPS, num_stages=STAGES):
        # Past the end the last group is read again, so that no load needs a mask.
        group = first + step * WARPS + tl.arange(0, WARPS)
        sketches = digest_address(table, head, tl.minimum(group, sealed - 1), True, L) + L.sketch_at
        centre = tl.sum(queries[None] * load_halves(sketches, tl.arange(0, BLOCK_W), L), 2)
        own = queries[None] * load_halves(sketches + 2 * L.width, tl.arange(0, BLOCK_W), L)
        dots = tl.max(tl.dot(load_codes(sketches, quads, L).to(CODE), levels), 1).to(tl.float32)
        standing = tl.maximum(dots - middle[None, :], 0.0) * per_length[None, :]
        best = centre + standing * tl.sqrt(tl.sum(own * own, 2))
        best, centre = capped(best, softcap, CAPPED), capped(centre, softcap, CAPPED)
        rough = best + tl.log2(tl.exp2(centre - best) * (GROUP - BEST_CELLS) + BEST_CELLS)
        wanted = (group[:, None] < sealed) & (member[None, :] < MEMBERS)
        tl.store(group_scores[None, :] + group[:, None], rough, wanted)
        page = group[:, None, None] * L.group_pages + tl.arange(0, L.group_pages)[None, None, :]
        shared = rough - tl.log2(tl.full((), L.group_pages, tl.float32))
        tl.store(scores[None, :, None] + page, shared[:, :, None], wanted[:, :, None])


@triton.jit
def _pick_quads(slopes: tl.tensor, QUADS: tl.constexpr, BLOCK_Q: tl.constexpr) -> tl.tensor:
    """Those in which the logits vary most, and then a number past the last."""
    ALL: tl.constexpr = slopes.shape[1] // 4
    spread = slopes * slopes
    spread = tl.sum(tl.reshape(tl.sum(tl.where(spread > 0, spread, 0.0), 0), (ALL, 4)), 1)
    quad, slot = tl.arange(0, ALL), tl.arange(0, BLOCK_Q)
    ours, theirs = spread[:, None], spread[None, :]
    ahead = (theirs > ours) | ((theirs == ours) & (quad[None, :] < quad[:, None]))
    place = tl.sum(ahead.to(tl.int32), 1)
    quads = tl.sum(tl.where(place[None, :] == slot[:, None], quad[None, :], 0), 1)
    return tl.where(slot < QUADS, quads, ALL)
