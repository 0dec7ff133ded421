"""The sketch scan, split along the context so that one sequence fills the card."""

import triton
import triton.language as tl

from .. import layout
from ..buffers import Query, Selection, StoreBuffers
from .common import (
    GROUP,
    WINDOW,
    before_ampere,
    block_width,
    capped,
    digest_address,
    dot_type,
    load_queries,
    pointer,
    power_of_two,
    query_cells,
    read_entry,
    rounded,
    sealed_groups,
    tuning,
)
from .launch import entry
from .masses import add_up_stretch, weigh_window
from .plan import coded_channels, gains, is_flat, rotated, split_mean
from .scan_latent import scan_latent
from .sketch import load_scales

WARPS = tl.constexpr(4)  # and so groups at a time
STRETCH = tl.constexpr(layout.RUN)  # as `stretch_groups` has it
STAGES = tl.constexpr(2)  # of the loop's pipeline
WHOLE_CODES, LOW_BITS = tl.constexpr(layout.WHOLE_CODES), tl.constexpr(layout.LOW_BITS)


def code_type() -> tl.dtype:
    """float16 holds codes and levels exactly too."""
    return tl.float16 if before_ampere() else tl.int8


def scan(store: StoreBuffers, query: Query, selection: Selection) -> None:
    if store.layout.latent:
        return scan_latent(store, query, selection)
    estimate, groups = selection.estimate, store.table.shape[1]
    batch, heads, tokens, members, _ = estimate.scores.shape
    # The usual shapes need so few registers that three programs share a multiprocessor.
    lean = store.layout.width * members <= 512 and store.layout.page >= 16
    lean &= query.q.dtype.itemsize == 2 and not query.softcap
    _scan[(-(-groups // STRETCH.value) + 1, tokens, batch * heads)](
        query.q,
        store.window,
        selection.step.entries,
        store.table,
        estimate.scores,
        estimate.stretch_scores,
        query.q.stride(),
        query.scale * layout.LOG2_E,
        query.softcap * layout.LOG2_E,
        selection.rule.budget,
        groups,
        store.layout,
        heads,
        members,
        bool(query.softcap),
        dot_type(query.q.dtype),
        code_type(),
        power_of_two(members),
        block_width(store.layout),
        **tuning(WARPS.value, 168 if lean else 255),
    )


@entry(unaligned=["q"])
def _scan(
    q: tl.tensor,
    window: tl.tensor,
    entries: tl.tensor,
    table: tl.tensor,
    scores: tl.tensor,
    stretch_scores: tl.tensor,
    q_strides: tl.tuple,
    scale: float,
    softcap: float,
    budget: int,
    groups: int,
    L: tl.constexpr,
    HEADS: tl.constexpr,
    MEMBERS: tl.constexpr,
    CAPPED: tl.constexpr,
    DOT: tl.constexpr,
    CODE: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_W: tl.constexpr,
) -> None:
    """Program 0 weighs the window, and each of the others a stretch of groups."""
    first, token, tokens = (tl.program_id(0) - 1) * STRETCH, tl.program_id(1), tl.num_programs(1)
    asked = tl.program_id(2).to(tl.int64)
    batch, head = asked // HEADS, asked % HEADS
    row, counts = read_entry(entries, batch, tokens)
    cells = query_cells(counts, token)
    sealed = sealed_groups(cells)
    if (cells <= budget) | (first >= sealed):
        return
    q += batch * q_strides[0] + head * MEMBERS * q_strides[1] + token * q_strides[2]
    queries = load_queries(q, q_strides[1], q_strides[3], L, MEMBERS, BLOCK_G, BLOCK_W)
    member, pages = tl.arange(0, BLOCK_G), groups * L.group_pages
    rows = (asked * tokens + token) * MEMBERS + member
    scores += rows * (pages + 1)
    stretch_scores += rows * tl.num_programs(0)
    if first < 0:
        keys = window + (row * HEADS + head) * 2 * WINDOW * L.width
        weight = weigh_window(queries.to(DOT), keys, cells, scale, softcap, L, CAPPED)
        tl.store(scores + pages, weight, member < MEMBERS)
        tl.store(stretch_scores, weight, member < MEMBERS)
        return
    stretch = table + row * groups * 2, head, first, sealed
    done, queries = 0, queries.to(tl.float32) * scale
    while done < STRETCH:  # once, unless the groups were sealed by several sequences
        planner = _sketches(stretch, done, L)
        planned, any_flat = _planned_queries(
            q, q_strides, scale, planner, L, MEMBERS, BLOCK_G, BLOCK_W
        )
        work = queries, planned, stretch, done, softcap, scores
        if any_flat:  # a branch within the loop would spill registers
            done = _weigh_stretch(*work, L, MEMBERS, CAPPED, CODE, FLAT=True)
        else:
            done = _weigh_stretch(*work, L, MEMBERS, CAPPED, CODE, FLAT=False)
    mass = add_up_stretch(scores, member < MEMBERS, first, sealed, L, STRETCH)
    tl.store(stretch_scores + tl.program_id(0), mass, member < MEMBERS)


@triton.jit
def _sketches(stretch: tl.tuple, index: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """Past the end the last group is read again, so that no load needs a mask."""
    table, head, first, sealed = stretch
    return digest_address(table, head, tl.minimum(first + index, sealed - 1), True, L) + L.sketch_at


@triton.jit
def _planned_queries(
    q: tl.tensor,
    strides: tl.tuple,
    scale: float,
    sketch: tl.tensor,
    L: tl.constexpr,
    MEMBERS: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_W: tl.constexpr,
) -> tl.tuple:
    """A sketch's plan; and under it, the rotated queries as whole levels within int8 for the codes
    and for their low bits, what a level of 1 stands for, and the product at the codes' middle.
    Then whether any block is flat."""
    means, channel = pointer(sketch, tl.int16), tl.arange(0, BLOCK_W)
    plan = split_mean(tl.load(means + channel, channel < L.width, 0))[1]
    blocks = tl.reshape(plan, (BLOCK_W // 64, 64))
    coded = coded_channels(blocks)[None, :]
    flat = tl.ravel(tl.broadcast_to(is_flat(blocks), (BLOCK_W // 64, 32)))[None, :]
    slopes = _slopes(q, strides, means, coded, True, L, MEMBERS, BLOCK_G) * scale
    lows, any_flat = tl.zeros_like(slopes), tl.max(flat.to(tl.int32)) != 0
    if any_flat:
        twins = _slopes(q, strides, means, coded + 32, flat, L, MEMBERS, BLOCK_G) * scale
        lows = tl.where(flat, 2 * twins - slopes, 0.0)
    unit = tl.maximum(tl.max(tl.maximum(tl.abs(slopes), tl.abs(lows)), 1), 1e-30) * (1 / 127)
    levels, lows = rounded(slopes * (1 / unit)[:, None]), rounded(lows * (1 / unit)[:, None])
    return (plan, (levels, lows), unit, unit * tl.sum(1.5 * levels + 0.5 * lows, 1)), any_flat


@triton.jit
def _slopes(
    q: tl.tensor,
    strides: tl.tuple,
    means: tl.tensor,
    channel: tl.tensor,
    wanted: tl.tensor,
    L: tl.constexpr,
    MEMBERS: tl.constexpr,
    BLOCK_G: tl.constexpr,
) -> tl.tensor:
    """Those channels of the queries, times their gains and rotated."""
    member, real = tl.arange(0, BLOCK_G)[:, None], wanted & (channel < L.head_dim)
    picked = tl.load(q + member * strides[1] + channel * strides[3], real & (member < MEMBERS), 0.0)
    plan = split_mean(tl.load(means + channel, real, 0))[1]
    return rotated(picked.to(tl.float32) * gains(plan), L)


@triton.jit
def _weigh_stretch(
    queries: tl.tensor,
    planned: tl.tuple,
    stretch: tl.tuple,
    done: tl.tensor,
    softcap: float,
    scores: tl.tensor,
    L: tl.constexpr,
    MEMBERS: tl.constexpr,
    CAPPED: tl.constexpr,
    CODE: tl.constexpr,
    FLAT: tl.constexpr,
) -> tl.tensor:
    """Weighs the groups that have this plan, one to a warp at a time. Returns the first after
    `done` that has another."""
    BLOCK_G: tl.constexpr = queries.shape[0]
    member, channel = tl.arange(0, BLOCK_G), tl.arange(0, queries.shape[1])[None, :]
    plan, levels, unit, middle = planned
    following = tl.full((WARPS,), STRETCH, tl.int32)
    for step in tl.range(STRETCH // WARPS, num_stages=STAGES):
        index = step * WARPS + tl.arange(0, WARPS)
        sketches, group = _sketches(stretch, index, L), stretch[2] + index
        bits = tl.load(pointer(sketches, tl.int16)[:, None] + channel, channel < L.width, 0)
        mean, own_plan = split_mean(bits)
        differs = tl.max(own_plan ^ plan[None, :], 1) != 0
        following = tl.where(differs & (index > done), tl.minimum(following, index), following)
        offset = tl.sum(queries[None] * mean[:, None, :], 2)
        sums = (
            _code_sums(sketches, levels, L, CODE, FLAT) * unit[None, None, :]
            - middle[None, None, :]
        )
        logits = sums * load_scales(sketches, L)[:, :, None] + offset[:, None, :]
        logits = capped(logits, softcap, CAPPED)
        peak = tl.max(logits, 1)
        shares = tl.exp2(logits - peak[:, None, :])
        masses = tl.sum(tl.reshape(shares, (WARPS, L.group_pages, L.page, BLOCK_G)), 2)
        wanted = ((group < stretch[3]) & ~differs)[:, None] & (member[None, :] < MEMBERS)
        page = group[:, None, None] * L.group_pages + tl.arange(0, L.group_pages)[None, :, None]
        logs = peak[:, None, :] + tl.log2(masses)
        tl.store(scores[None, None, :] + page, logs, wanted[:, None, :])
    return tl.min(following)


@triton.jit
def _code_sums(
    sketches: tl.tensor, planned: tl.tuple, L: tl.constexpr, CODE: tl.constexpr, FLAT: tl.constexpr
) -> tl.tensor:
    """[groups, GROUP, heads]. Cells are the tall side of the dot, so few lanes go to padding."""
    levels, lows = planned
    if tl.int8 == CODE:
        packed = _load_codes(sketches, tl.arange(0, levels.shape[1] // 4), L)
        sums = tl.dot(_unpacked(packed, WHOLE_CODES), _for_each_warp(levels.to(tl.int8)))
        if FLAT:
            low_bits = _unpacked(packed, LOW_BITS)
            sums = tl.dot(low_bits, _for_each_warp(lows.to(tl.int8)), sums, out_dtype=tl.int32)
    else:  # 32 codes at a time, which fit the shared memory of an older GPU
        sums = tl.zeros((WARPS, GROUP, levels.shape[0]), tl.float32)
        for part in tl.static_range(levels.shape[1] // 32):
            packed = _load_codes(sketches, 8 * part + tl.arange(0, 8), L)
            codes = _unpacked(packed, WHOLE_CODES).to(tl.float16)
            sums = tl.dot(codes, _for_each_warp(_part(levels, part)), sums)
            if FLAT:
                low_bits = _unpacked(packed, LOW_BITS).to(tl.float16)
                sums = tl.dot(low_bits, _for_each_warp(_part(lows, part)), sums)
    return sums.to(tl.float32)


@triton.jit
def _part(levels: tl.tensor, PART: tl.constexpr) -> tl.tensor:
    parts = tl.reshape(levels, (levels.shape[0], levels.shape[1] // 32, 32))
    wanted = tl.arange(0, parts.shape[1])[None, :, None] == PART
    return tl.sum(tl.where(wanted, parts, 0.0), 1).to(tl.float16)


@triton.jit
def _for_each_warp(levels: tl.tensor) -> tl.tensor:
    """[heads, codes] as the right side of a batched dot."""
    each = tl.broadcast_to(levels[None], (WARPS, levels.shape[0], levels.shape[1]))
    return tl.permute(each, (0, 2, 1))


@triton.jit
def _load_codes(sketches: tl.tensor, quads: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """int32 [groups, 16, quads]."""
    quad, lane = quads[None, None, :], tl.arange(0, 16)[None, :, None]
    words = pointer(sketches + L.sketch_codes_at, tl.int32)[:, None, None] + quad * 16 + lane
    return tl.load(words, quad < L.coded // 4, 0)


@triton.jit
def _unpacked(packed: tl.tensor, MASK: tl.constexpr) -> tl.tensor:
    """int8 [groups, GROUP, 4 * quads]."""
    fours = (packed[:, None, :, :] >> 2 * tl.arange(0, 4)[None, :, None, None]) & MASK
    even = tl.join(fours.to(tl.int8), (fours >> 16).to(tl.int8))
    odd = tl.join((fours >> 8).to(tl.int8), (fours >> 24).to(tl.int8))
    return tl.reshape(tl.join(even, odd), (packed.shape[0], GROUP, 4 * packed.shape[2]))
