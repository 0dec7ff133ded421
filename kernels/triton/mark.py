import triton.language as tl
from torch import Tensor

from .. import layout
from ..buffers import PositionBuffers
from .common import tuning
from .launch import entry

BAD_INDEX = tl.constexpr(layout.BAD_INDEX)
BLOCK = tl.constexpr(1024)


def mark(rows: PositionBuffers, indices: Tensor, visible: Tensor) -> None:
    batch, marked_heads, tokens, count = indices.shape
    _mark[(tokens, marked_heads, batch)](
        indices,
        visible,
        rows.lengths,
        rows.counts,
        rows.faults,
        indices.stride(),
        count,
        rows.counts.shape[1],
        rows.faults.shape[1],
        **tuning(8),
    )


@entry(unaligned=["indices"])
def _mark(
    indices: tl.tensor,
    visible: tl.tensor,
    lengths: tl.tensor,
    counts: tl.tensor,
    faults: tl.tensor,
    strides: tl.tuple,
    count: int,
    positions: int,
    HEADS: tl.constexpr,
) -> None:
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    row = tl.program_id(2).to(tl.int64)
    length = tl.load(lengths + row)
    counts += row * positions
    visible += ((row * tl.num_programs(1) + head) * tl.num_programs(0) + token) * (positions - 1)
    indices += row * strides[0] + head * strides[1] + token * strides[2]
    start = 0
    while start < length:
        cell = start + tl.arange(0, 8 * BLOCK)
        tl.store(visible + cell, 0, cell < length)
        start += 8 * BLOCK
    tl.debug_barrier()
    start, strays = 0, 0
    while start < count:
        index = start + tl.arange(0, BLOCK)
        position = tl.load(indices + index * strides[3], index < count, -1)
        inside = (position >= 0) & (position < length)
        strays += tl.sum((~inside & (position != -1)).to(tl.int32))
        named = tl.load(counts + position, inside, 0)
        tl.store(visible + named, 1, tl.load(counts + position + 1, inside, 0) > named)
        start += BLOCK
    tl.store(faults + row * HEADS + head, BAD_INDEX, strays > 0)
