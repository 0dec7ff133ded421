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
from .plan import coded_channels, gains, rotated, split_mean
from .scan_latent import scan_latent
from .sketch import load_scales
from .window_mass import weigh_window

WARPS = tl.constexpr(4)  # and so groups at a time
STRETCH = tl.constexpr(layout.RUN)  # groups to a program
STAGES = tl.constexpr(2)  # of the loop's pipeline


def code_type() -> tl.dtype:
    """float16 holds codes and levels exactly too."""
    return tl.float16 if before_ampere() else tl.int8


def scan(store: StoreBuffers, query: Query, selection: Selection) -> None:
    if store.layout.latent:
        return scan_latent(store, query, selection)
    estimate, groups = selection.estimate, store.table.shape[1]
    batch, heads, tokens, members, _ = estimate.scores.shape
    # The usual shapes need so few registers that four programs share a multiprocessor.
    lean = store.layout.width * members <= 512 and store.layout.page >= 16
    lean &= query.q.dtype.itemsize == 2 and not query.softcap
    _scan[(-(-groups // STRETCH.value) + 1, tokens, batch * heads)](
        query.q,
        store.window,
        selection.step.entries,
        store.table,
        estimate.scores,
        estimate.group_scores,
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
        **tuning(WARPS.value, 128 if lean else 255),
    )


@entry(unaligned=["q"])
def _scan(
    q: tl.tensor,
    window: tl.tensor,
    entries: tl.tensor,
    table: tl.tensor,
    scores: tl.tensor,
    group_scores: tl.tensor,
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
    scores, group_scores = scores + rows * (pages + 1), group_scores + rows * (groups + 1)
    if first < 0:
        keys = window + (row * HEADS + head) * 2 * WINDOW * L.width
        weight = weigh_window(queries.to(DOT), keys, cells, scale, softcap, L, CAPPED)
        tl.store(scores + pages, weight, member < MEMBERS)
        tl.store(group_scores + groups, weight, member < MEMBERS)
        return
    stretch, out = (table + row * groups * 2, head, first, sealed), (scores, group_scores)
    done, queries = 0, queries.to(tl.float32) * scale
    while done < STRETCH:  # once, unless the groups were sealed by several sequences
        planner = _sketches(stretch, done, L)
        planned = _planned_queries(q, q_strides, scale, planner, L, MEMBERS, BLOCK_G, BLOCK_W)
        done = _weigh_stretch(
            queries, planned, stretch, done, softcap, out, L, MEMBERS, CAPPED, CODE
        )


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
    """A sketch's plan; and under it, the rotated queries as whole levels within int8, what a level
    of 1 stands for, and the product that codes of 1.5 would give."""
    means, channel = pointer(sketch, tl.int16), tl.arange(0, BLOCK_W)
    plan = split_mean(tl.load(means + channel, channel < L.width, 0))[1]
    coded = coded_channels(tl.reshape(plan, (BLOCK_W // 64, 64)))[None, :]
    member, real = tl.arange(0, BLOCK_G)[:, None], coded < L.head_dim
    picked = tl.load(q + member * strides[1] + coded * strides[3], real & (member < MEMBERS), 0.0)
    slopes = picked.to(tl.float32) * scale * gains(split_mean(tl.load(means + coded, real, 0))[1])
    slopes = rotated(slopes, L)
    unit = tl.maximum(tl.max(tl.abs(slopes), 1), 1e-30) * (1 / 127)
    levels = rounded(slopes * (1 / unit)[:, None])
    return plan, levels, unit, 1.5 * unit * tl.sum(levels, 1)


@triton.jit
def _weigh_stretch(
    queries: tl.tensor,
    planned: tl.tuple,
    stretch: tl.tuple,
    done: tl.tensor,
    softcap: float,
    out: tl.tuple,
    L: tl.constexpr,
    MEMBERS: tl.constexpr,
    CAPPED: tl.constexpr,
    CODE: tl.constexpr,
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
        sums = _code_sums(sketches, levels, L, CODE) * unit[None, None, :] - middle[None, None, :]
        logits = sums * load_scales(sketches, L)[:, :, None] + offset[:, None, :]
        logits = capped(logits, softcap, CAPPED)
        peak = tl.max(logits, 1)
        shares = tl.exp2(logits - peak[:, None, :])
        masses = tl.sum(tl.reshape(shares, (WARPS, L.group_pages, L.page, BLOCK_G)), 2)
        wanted = ((group < stretch[3]) & ~differs)[:, None] & (member[None, :] < MEMBERS)
        page = group[:, None, None] * L.group_pages + tl.arange(0, L.group_pages)[None, :, None]
        scores = peak[:, None, :] + tl.log2(masses)
        tl.store(out[0][None, None, :] + page, scores, wanted[:, None, :])
        tl.store(out[1][None, :] + group[:, None], peak + tl.log2(tl.sum(masses, 1)), wanted)
    return tl.min(following)


@triton.jit
def _code_sums(
    sketches: tl.tensor, levels: tl.tensor, L: tl.constexpr, CODE: tl.constexpr
) -> tl.tensor:
    """[groups, GROUP, heads]. Cells are the tall side of the dot, so few lanes go to padding."""
    levels = tl.broadcast_to(levels[None], (WARPS, levels.shape[0], levels.shape[1]))
    if tl.int8 == CODE:
        codes = _load_codes(sketches, tl.arange(0, levels.shape[2] // 4), L)
        sums = tl.dot(codes, tl.permute(levels.to(tl.int8), (0, 2, 1))).to(tl.float32)
    else:  # 32 channels at a time, which fit the shared memory of an older GPU
        PARTS: tl.constexpr = levels.shape[2] // 32
        parts = tl.reshape(levels, (WARPS, levels.shape[1], PARTS, 32))
        sums = tl.zeros((WARPS, GROUP, levels.shape[1]), tl.float32)
        for part in tl.static_range(PARTS):
            own = tl.sum(tl.where(tl.arange(0, PARTS)[None, None, :, None] == part, parts, 0.0), 2)
            codes = _load_codes(sketches, 8 * part + tl.arange(0, 8), L).to(tl.float16)
            sums = tl.dot(codes, tl.permute(own.to(tl.float16), (0, 2, 1)), sums)
    return sums


@triton.jit
def _load_codes(sketches: tl.tensor, quads: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """int8 [groups, GROUP, 4 * quads]."""
    quad, lane = quads[None, None, :], tl.arange(0, 16)[None, :, None]
    words = pointer(sketches + L.sketch_codes_at, tl.int32)[:, None, None] + quad * 16 + lane
    packed = tl.load(words, quad < L.coded // 4, 0)
    fours = (packed[:, None, :, :] >> 2 * tl.arange(0, 4)[None, :, None, None]) & 0x03030303
    even = tl.join(fours.to(tl.int8), (fours >> 16).to(tl.int8))
    odd = tl.join((fours >> 8).to(tl.int8), (fours >> 24).to(tl.int8))
    return tl.reshape(tl.join(even, odd), (sketches.shape[0], GROUP, 4 * quads.shape[0]))
