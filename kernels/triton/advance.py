import triton.language as tl
from torch import Tensor

from .. import layout
from ..buffers import PositionBuffers, Step
from .common import tuning
from .launch import entry

FULL, MAX_QUERIES = tl.constexpr(layout.FULL), tl.constexpr(layout.MAX_QUERIES)


def advance(positions: PositionBuffers, mask: Tensor | None, step: Step) -> None:
    rows, columns = step.entries.shape
    _advance[(rows,)](
        mask,
        positions.lengths,
        positions.counts,
        positions.limit,
        positions.faults,
        step.entries,
        (0, 0) if mask is None else mask.stride(),
        columns - 2,
        positions.counts.shape[1],
        positions.faults.shape[1],
        **tuning(1),
    )


@entry(unaligned=["mask"])
def _advance(
    mask: tl.tensor,
    lengths: tl.tensor,
    counts: tl.tensor,
    limit: tl.tensor,
    faults: tl.tensor,
    entries: tl.tensor,
    mask_strides: tl.tuple,
    tokens: int,
    positions: int,
    heads: int,
) -> None:
    row, token = tl.program_id(0).to(tl.int64), tl.arange(0, MAX_QUERIES)
    length, entries = tl.load(lengths + row), entries + row * (tokens + 2)
    counts += row * positions + length
    fits = length + tokens <= tl.load(limit)
    added = tl.where(fits, tokens, 0)
    real, before = token < added, tl.load(counts, fits, 0)
    if mask is not None:
        real &= tl.load(mask + row * mask_strides[0] + token * mask_strides[1], real, 0) != 0
    after = before + tl.cumsum(real.to(tl.int32), 0)
    tl.store(counts + 1 + token, after, token < added)
    tl.store(entries, row)
    tl.store(entries + 1, before)
    tl.store(entries + 2 + token, after, token < tokens)
    tl.store(faults + row * heads, FULL, added == 0)
    tl.debug_barrier()
    tl.store(lengths + row, length + added)
