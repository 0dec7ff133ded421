import triton
import triton.language as tl
from torch import Tensor

from .. import layout
from ..buffers import Step, StoreBuffers
from .common import FIRST, GROUP, WINDOW, block_width, read_entry, sealed_groups, tuning, window_row
from .launch import entry
from .seal import seal_group
from .sketch import NO_SKETCH, sketch_group

MAX_QUERIES = tl.constexpr(layout.MAX_QUERIES)


def append(store: StoreBuffers, step: Step, k: Tensor, v: Tensor) -> None:
    batch, heads, tokens, _ = k.shape
    _append[(heads, batch)](
        k,
        v,
        step.entries,
        store.window,
        store.table,
        k.stride(),
        v.stride(),
        tokens,
        store.table.shape[1],
        store.layout,
        min(block_width(store.layout), 256),
        **tuning(8, 255, exact=True),
    )


@entry(unaligned=["k", "v"])
def _append(
    k: tl.tensor,
    v: tl.tensor,
    entries: tl.tensor,
    window: tl.tensor,
    table: tl.tensor,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    tokens: int,
    groups: int,
    L: tl.constexpr,
    BLOCK_W: tl.constexpr,
) -> None:
    """The row's own length decides whether to seal, so a CUDA graph can replay this."""
    head, batch = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    row, counts = read_entry(entries, batch, tokens)
    keys = window + (row * tl.num_programs(0) + head) * 2 * WINDOW * L.width
    values = keys + WINDOW * L.width

    token = tl.arange(0, MAX_QUERIES)
    cell = tl.load(counts + token, token < tokens, 0)
    real = tl.load(counts + token + 1, token < tokens, 0) > cell
    _copy_rows(k + batch * k_strides[0], k_strides, head, keys, cell, real, L, BLOCK_W)
    _copy_rows(v + batch * v_strides[0], v_strides, head, values, cell, real, L, BLOCK_W)
    tl.debug_barrier()

    group = sealed_groups(tl.load(counts))
    if sealed_groups(tl.load(counts + tokens)) > group:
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
    head: tl.tensor,
    window: tl.tensor,
    cell: tl.tensor,
    real: tl.tensor,
    L: tl.constexpr,
    BLOCK_W: tl.constexpr,
) -> None:
    token = tl.arange(0, MAX_QUERIES)[:, None].to(tl.int64)
    source += head * strides[1] + token * strides[2]
    for start in range(0, L.head_dim, BLOCK_W):
        channel = tl.arange(0, BLOCK_W)[None, :] + start
        inside = real[:, None] & (channel < L.head_dim)
        rows = tl.load(source + channel * strides[3], inside)
        tl.store(window + window_row(cell)[:, None] * L.width + channel, rows, inside)
