"""The sketch scan, split along the context so that one sequence fills the card."""

import triton
import triton.language as tl

from .. import layout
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
from .rank import listed_groups
from .scan_latent import scan_latent
from .shortlist import shortlist
from .window_mass import weigh_window


def scan(store: StoreBuffers, query: Query, selection: Selection) -> None:
    if store.layout.latent:
        return scan_latent(store, query, selection)
    rule, estimate = selection.rule, selection.estimate
    batch, heads, tokens, members, _ = estimate.scores.shape
    groups, listed = store.table.shape[1], estimate.shortlist.shape[3]
    if listed:
        shortlist(store, query, selection)
    most = max(listed, 2 * rule.shortlist) if listed else groups
    _scan[(-(-most // STRETCH.value) + 1, tokens, batch * heads)](
        query.q,
        store.window,
        selection.step.entries,
        store.table,
        estimate.shortlist,
        estimate.scores,
        estimate.group_scores,
        query.q.stride(),
        query.scale * layout.LOG2_E,
        query.softcap * layout.LOG2_E,
        rule.budget,
        rule.shortlist,
        groups,
        listed,
        store.layout,
        heads,
        members,
        bool(query.softcap),
        code_type(),
        power_of_two(members),
        block_width(store.layout),
        **tuning(WARPS.value, 255),
    )


@entry(unaligned=["q"])
def _scan(
    q: tl.tensor,
    window: tl.tensor,
    entries: tl.tensor,
    table: tl.tensor,
    shortlist: tl.tensor,
    scores: tl.tensor,
    group_scores: tl.tensor,
    q_strides: tl.tuple,
    scale: float,
    softcap: float,
    budget: int,
    shortest: int,
    groups: int,
    most_listed: int,
    L: tl.constexpr,
    HEADS: tl.constexpr,
    MEMBERS: tl.constexpr,
    CAPPED: tl.constexpr,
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
    listed = listed_groups(shortest, sealed)
    if (cells <= budget) | (first >= listed):
        return
    q += batch * q_strides[0] + head * MEMBERS * q_strides[1] + token * q_strides[2]
    queries = load_queries(q, q_strides[1], q_strides[3], L, MEMBERS, BLOCK_G, BLOCK_W)
    queries = queries.to(tl.float32) * scale
    member, pages = tl.arange(0, BLOCK_G), groups * L.group_pages
    rows = (asked * tokens + token) * MEMBERS + member
    scores, group_scores = scores + rows * (pages + 1), group_scores + rows * (groups + 1)
    if first < 0:
        keys = window + (row * HEADS + head) * 2 * WINDOW * L.width
        weight = weigh_window(queries, keys, cells, softcap, L, CAPPED)
        tl.store(scores + pages, weight, member < MEMBERS)
        tl.store(group_scores + groups, weight, member < MEMBERS)
        return
    table, shortlist = table + row * groups * 2, shortlist + (asked * tokens + token) * most_listed
    for step in tl.range(STRETCH // WARPS, num_stages=STAGES):
        # Past the end the last group is read again, so that no load needs a mask.
        index = first + step * WARPS + tl.arange(0, WARPS)
        last = tl.minimum(index, listed - 1)
        group = tl.load(shortlist + last, last < tl.where(listed < sealed, listed, 0), last)
        sketches = digest_address(table, head, group, True, L) + L.sketch_at
        logits = capped(_sketched_logits(queries, sketches, L, CODE), softcap, CAPPED)
        peak = tl.max(logits, 1)
        shares = tl.exp2(logits - peak[:, None, :])
        masses = tl.sum(tl.reshape(shares, (WARPS, L.group_pages, L.page, BLOCK_G)), 2)
        weights = peak[:, None, :] + tl.log2(masses)
        wanted = (index[:, None] < listed) & (member[None, :] < MEMBERS)
        tl.store(group_scores[None, :] + group[:, None], peak + tl.log2(tl.sum(masses, 1)), wanted)
        page = group[:, None, None] * L.group_pages + tl.arange(0, L.group_pages)[None, :, None]
        tl.store(scores[None, None, :] + page, weights, wanted[:, None, :])


@triton.jit
def _sketched_logits(
    queries: tl.tensor, sketches: tl.tensor, L: tl.constexpr, CODE: tl.constexpr
) -> tl.tensor:
    """[groups, GROUP, heads]. Cells are the tall side of the dot, so few lanes go to padding."""
    channel = tl.arange(0, queries.shape[1])
    slopes = queries[None] * load_halves(sketches + 2 * L.width, channel, L)
    unit = tl.maximum(tl.max(tl.abs(slopes), 2), 1e-30) * (1 / 127)
    levels = rounded(slopes * (1 / unit)[:, :, None])
    centres = queries[None] * load_halves(sketches, channel, L)
    offset = tl.sum(centres - (1.5 * unit)[:, :, None] * levels, 2)
    if tl.int8 == CODE:
        codes = load_codes(sketches, tl.arange(0, queries.shape[1] // 4), L)
        dots = tl.dot(codes, tl.permute(levels.to(tl.int8), (0, 2, 1))).to(tl.float32)
    else:
        dots = _float16_dots(sketches, levels, L)
    return dots * unit[:, None, :] + offset[:, None, :]


@triton.jit
def _float16_dots(sketches: tl.tensor, levels: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """64 channels at a time, which fit the shared memory of an older GPU."""
    PARTS: tl.constexpr = levels.shape[2] // 64
    parts = tl.reshape(levels, (WARPS, levels.shape[1], PARTS, 64))
    dots = tl.zeros((WARPS, GROUP, levels.shape[1]), tl.float32)
    for part in tl.static_range(PARTS):
        own = tl.sum(tl.where(tl.arange(0, PARTS)[None, None, :, None] == part, parts, 0.0), 2)
        codes = load_codes(sketches, 16 * part + tl.arange(0, 16), L).to(tl.float16)
        dots = tl.dot(codes, tl.permute(own.to(tl.float16), (0, 2, 1)), dots)
    return dots
