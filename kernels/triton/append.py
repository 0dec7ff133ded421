import triton
import triton.language as tl
from torch import Tensor

from .. import layout
from ..buffers import StoreBuffers
from .common import FIRST, GROUP, WINDOW, block_width, sealed_groups, tuning, window_row
from .launch import entry
from .seal import seal_group
from .sketch import NO_SKETCH, sketch_group

FULL, MAX_QUERIES = tl.constexpr(layout.FULL), tl.constexpr(layout.MAX_QUERIES)


def append(store: StoreBuffers, k: Tensor, v: Tensor, mask: Tensor | None) -> None:
    batch, heads, tokens, _ = k.shape
    _append[(heads, batch)](
        k,
        v,
        mask,
        store.window,
        store.lengths,
        store.counts,
        store.table,
        store.faults,
        k.stride(),
        v.stride(),
        (0, 0) if mask is None else mask.stride(),
        tokens,
        store.capacity,
        store.counts.shape[1],
        store.table.shape[1],
        store.layout,
        block_width(store.layout),
        **tuning(8, 255, exact=True),
    )


@entry(unaligned=["k", "v", "mask"])
def _append(
    k: tl.tensor,
    v: tl.tensor,
    mask: tl.tensor,
    window: tl.tensor,
    lengths: tl.tensor,
    counts: tl.tensor,
    table: tl.tensor,
    faults: tl.tensor,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    mask_strides: tl.tuple,
    tokens: int,
    capacity: int,
    positions: int,
    groups: int,
    L: tl.constexpr,
    BLOCK_W: tl.constexpr,
) -> None:
    """The row's own length decides whether to seal, so a CUDA graph can replay this."""
    head, row = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    pool = row * tl.num_programs(0) + head
    length = tl.load(lengths + pool)
    if length + tokens > capacity:
        tl.store(faults + pool, FULL)
        return
    counts += row * positions + length
    keys = window + pool * 2 * WINDOW * L.width
    values = keys + WINDOW * L.width

    token = tl.arange(0, MAX_QUERIES)
    real = token < tokens
    if mask is not None:
        real &= tl.load(mask + row * mask_strides[0] + token * mask_strides[1], real, 0) != 0
    before = tl.load(counts)
    after = before + tl.cumsum(real.to(tl.int32), 0)
    tl.store(counts + 1 + token, after, token < tl.where(head == 0, tokens, 0))
    _copy_rows(k, k_strides, row, head, keys, after - 1, real, L, BLOCK_W)
    _copy_rows(v, v_strides, row, head, values, after - 1, real, L, BLOCK_W)
    tl.debug_barrier()
    tl.store(lengths + pool, length + tokens)

    group = sealed_groups(before)
    if sealed_groups(tl.max(after)) > group:
        table += row * groups * 2
        offset = window_row(group * GROUP + FIRST) * L.width
        seal_group(keys + offset, values + offset, table, head, group, L)
        if L.sketch != NO_SKETCH:
            tl.debug_barrier()
            sketch_group(table, head, group, L)


@triton.jit
def _copy_rows(
    source: tl.tensor,
    strides: tl.tuple,
    row: tl.tensor,
    head: tl.tensor,
    window: tl.tensor,
    cell: tl.tensor,
    real: tl.tensor,
    L: tl.constexpr,
    BLOCK_W: tl.constexpr,
) -> None:
    token, channel = tl.arange(0, MAX_QUERIES)[:, None].to(tl.int64), tl.arange(0, BLOCK_W)[None, :]
    inside = real[:, None] & (channel < L.head_dim)
    source += row * strides[0] + head * strides[1]
    rows = tl.load(source + token * strides[2] + channel * strides[3], inside)
    tl.store(window + window_row(cell)[:, None] * L.width + channel, rows, inside)
